use std::io;

use understudy_log::{Deposed, Refused};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the index of files: {0}")]
    Index(#[from] rusqlite::Error),
    #[error("cannot write a database: {0}")]
    Database(#[from] understudy_sqlite::WriteError),
    #[error("unreadable record: {0}")]
    Record(#[from] postcard::Error),
    #[error("{0}")]
    Config(String),
    #[error("the primary replicates a path that this member does not; restart this pod")]
    UnknownPath,
    #[error("this member is not the primary")]
    Deposed,
    #[error("this member lacks some of the group's files")]
    Incomplete,
    #[error("{0} could not be read in one piece; the group's FilesCurrent condition says why")]
    Unread(String),
    #[error("file replication has stopped: {0}")]
    Stopped(String),
}

impl Error {
    pub(crate) fn closing() -> Self {
        Self::Stopped("the sidecar is shutting down".into())
    }

    /// Whether this member's storage has failed, so that its index can no longer be trusted.
    pub(crate) fn is_fault(&self) -> bool {
        !matches!(self, Self::Deposed | Self::Incomplete | Self::Unread(_) | Self::Stopped(_))
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl From<Deposed> for Error {
    fn from(_: Deposed) -> Self {
        Self::Deposed
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Deposed => Self::Deposed,
            other => Self::Stopped(other.to_string()),
        }
    }
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

/// Turns "no such file" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
