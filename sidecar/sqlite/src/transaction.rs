use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, params};

/// SQLite's locks lie at this offset, and it never uses the page that holds them.
const LOCK_OFFSET: u64 = 1 << 30;

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("another connection keeps the database locked")]
    Busy,
    /// SQLite will not write to this file: it is corrupt, read-only, or not a database.
    #[error("SQLite refuses the database: {0}")]
    Refused(rusqlite::Error),
    #[error(transparent)]
    Failed(rusqlite::Error),
}

impl From<rusqlite::Error> for WriteError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::FileLockingProtocolFailed) => Self::Busy,
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::OutOfMemory) => {
                Self::Failed(error)
            }
            _ => Self::Refused(error),
        }
    }
}

/// Replaces pages of a database, all at once and durably, or not at all if it is dropped.
///
/// While it lasts, this process must not close any other descriptor of the database: that would
/// release its locks.
pub struct Transaction {
    connection: Connection,
    page_size: u64,
    /// How many pages the database has now.
    pages: u64,
}

impl Transaction {
    /// Waits for other connections for at most `patience`.
    pub fn begin(path: &Path, patience: Duration) -> Result<Self, WriteError> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE
            | OpenFlags::SQLITE_OPEN_NO_MUTEX
            | OpenFlags::SQLITE_OPEN_NOFOLLOW;
        let connection = Connection::open_with_flags(path, flags)?;
        connection.busy_timeout(patience)?;
        // A writable schema is one that need not parse: it may use the app's own extensions.
        connection.execute_batch(
            "PRAGMA writable_schema = ON; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;
             BEGIN EXCLUSIVE",
        )?;
        let ask = |name| connection.pragma_query_value(None, name, |row| row.get::<_, u32>(0));
        let (page_size, pages) = (ask("page_size")?.into(), ask("page_count")?.into());
        Ok(Self { connection, page_size, pages })
    }

    /// Replaces one page, counted from zero.
    pub fn write(&mut self, page: u64, data: &[u8]) -> Result<(), WriteError> {
        self.pages = self.pages.max(page + 1);
        if page * self.page_size == LOCK_OFFSET {
            return Ok(());
        }
        self.insert(page, Some(data))
    }

    /// Commits with the database `size` bytes long.
    pub fn commit(mut self, size: u64) -> Result<(), WriteError> {
        let pages = size / self.page_size;
        if pages < self.pages {
            self.insert(pages, None)?;
        } else if pages > self.pages {
            self.write(pages - 1, &vec![0; self.page_size as usize])?;
        }
        self.checkpoint()
    }

    /// Commits, and brings the main file up to date as far as other connections allow.
    pub fn checkpoint(self) -> Result<(), WriteError> {
        self.connection.execute_batch("COMMIT")?;
        Ok(self.connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()))?)
    }

    /// No data cuts the database off before `page`.
    fn insert(&self, page: u64, data: Option<&[u8]>) -> Result<(), WriteError> {
        let mut insert = self
            .connection
            .prepare_cached("INSERT INTO sqlite_dbpage(pgno, data) VALUES (?, ?)")?;
        insert.execute(params![page as i64 + 1, data])?;
        Ok(())
    }
}
