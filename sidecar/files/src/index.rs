//! What a member knows of its files, in a SQLite database of its own, so that memory does not grow
//! with their number or size.
//!
//! A transaction is always open, and committing it is a checkpoint. After a crash, the log brings
//! back whatever came since.

mod names;
mod objects;

use std::cell::Cell;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, Row};
use serde::{Deserialize, Serialize};
use tracing::warn;

pub(crate) use self::names::{Name, OUTDATED, Stage};
pub(crate) use self::objects::Object;
use crate::Error;
use crate::change::{FORMAT, Lineage, Position};
use crate::error::{Result, if_present};
use crate::path::FilePath;

/// Long lists are worked through in pages of this many rows.
pub(crate) const PAGE: usize = 4096;

const SETTINGS: &str = "
    PRAGMA page_size = 8192; PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 8000000";

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS state(id INTEGER PRIMARY KEY, body);
    CREATE TABLE IF NOT EXISTS objects(id INTEGER PRIMARY KEY, inode, missing, body);
    CREATE INDEX IF NOT EXISTS by_inode ON objects(inode) WHERE inode IS NOT NULL;
    CREATE INDEX IF NOT EXISTS missing ON objects(id) WHERE missing;
    CREATE TABLE IF NOT EXISTS hashes(object, span, body, PRIMARY KEY(object, span)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS overlay(object, span, blocks, PRIMARY KEY(object, span)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS orphans(id INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS names(
        parent, name, object, shown, settled, stage, fingerprint, PRIMARY KEY(parent, name)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS by_object ON names(object) WHERE object IS NOT NULL;
    CREATE INDEX IF NOT EXISTS by_shown ON names(shown) WHERE shown > 0;
    CREATE INDEX IF NOT EXISTS by_stage ON names(stage, parent, name) WHERE stage > 0;
    CREATE INDEX IF NOT EXISTS unsettled ON names(parent, name) WHERE NOT settled";

/// What is stored with the index about the index as a whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct State {
    /// Also written to each volume, so that one which was emptied or swapped is noticed.
    pub(crate) identity: u64,
    pub(crate) roots: Vec<FilePath>,
    /// Empty until the member founds a history or is filled from one.
    pub(crate) lineage: Lineage,
    /// The log entries up to here are accounted for.
    pub(crate) covers: Position,
    /// It has missed a cut, so it needs the primary's list of files.
    pub(crate) adrift: bool,
    /// The member was the last primary that it knows of, so its files are ahead of its index.
    pub(crate) led: Option<Led>,
    /// The reign that it has given up, until what its app wrote then is known to be on disk.
    pub(crate) unsynced: Option<Led>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Led {
    pub(crate) reign: u64,
    /// The node's boot id at the time. After another boot, what the app did not sync may be gone.
    pub(crate) boot: String,
}

pub(crate) struct Index {
    connection: Connection,
    /// How many rows had been changed at the last checkpoint.
    committed: Cell<u64>,
}

impl Index {
    /// A corrupt index is replaced by an empty one, from which the member starts as a new one would.
    pub(crate) fn open(directory: &Path) -> Result<Self> {
        std::fs::create_dir_all(directory)?;
        let mut index =
            Self { connection: Connection::open(path(directory))?, committed: Cell::new(0) };
        match index.prepare() {
            Err(error) if is_corrupt(&error) => index.replace(directory)?,
            other => other?,
        }
        Ok(index)
    }

    fn prepare(&self) -> Result {
        self.connection.set_prepared_statement_cache_capacity(64);
        Ok(self.connection.execute_batch(&format!("{SETTINGS}; BEGIN; {SCHEMA}; COMMIT; BEGIN"))?)
    }

    pub(crate) fn replace(&mut self, directory: &Path) -> Result {
        warn!("replacing a corrupt index of files");
        let path = path(directory);
        self.connection = Connection::open_in_memory()?;
        if_present(std::fs::remove_file(path.with_extension("db-wal")))?;
        if_present(std::fs::remove_file(&path))?;
        self.connection = Connection::open(path)?;
        self.prepare()
    }

    pub(crate) fn has_changed(&self) -> bool {
        self.connection.total_changes() != self.committed.get()
    }

    pub(crate) fn state(&self) -> Result<Option<State>> {
        let body = self.one("SELECT body FROM state", [], |row| row.get::<_, Vec<u8>>(0))?;
        Ok(body.map(|body| postcard::from_bytes(&body)).transpose()?)
    }

    pub(crate) fn commit(&self, state: &State) -> Result {
        self.run("INSERT OR REPLACE INTO state VALUES (1, ?)", [postcard::to_stdvec(state)?])?;
        self.committed.set(self.connection.total_changes());
        Ok(self.connection.execute_batch("COMMIT; BEGIN")?)
    }

    /// Returns to the last checkpoint, as SQLite may already have done after an error.
    pub(crate) fn roll_back(&self) -> Result {
        if !self.connection.is_autocommit() {
            self.connection.execute_batch("ROLLBACK")?;
        }
        Ok(self.connection.execute_batch("BEGIN")?)
    }

    /// Keeps what `attempt` did to the index only if it returns something.
    pub(crate) fn attempt<T>(
        &self,
        attempt: impl FnOnce() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.run("SAVEPOINT attempt", [])?;
        let outcome = attempt();
        if !matches!(outcome, Ok(Some(_))) {
            self.run("ROLLBACK TO attempt", [])?;
        }
        self.run("RELEASE attempt", [])?;
        outcome
    }

    pub(crate) fn clear(&self) -> Result {
        let tables = ["names", "objects", "hashes", "overlay", "orphans"];
        tables.iter().try_for_each(|table| self.run(&format!("DELETE FROM {table}"), []))
    }

    fn run(&self, sql: &str, params: impl Params) -> Result {
        self.connection.prepare_cached(sql)?.execute(params)?;
        Ok(())
    }

    fn one<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.connection.prepare_cached(sql)?.query_row(params, read).optional()?)
    }

    fn all<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self
            .connection
            .prepare_cached(sql)?
            .query_map(params, read)?
            .collect::<rusqlite::Result<_>>()?)
    }
}

pub(crate) fn is_corrupt(error: &Error) -> bool {
    let Error::Index(error) = error else { return false };
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn path(directory: &Path) -> PathBuf {
    directory.join(format!("index-{FORMAT}.db"))
}
