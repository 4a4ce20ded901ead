use crate::{BadPath, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    BadPath(#[from] BadPath),
    #[error("the root and the keys in /zookeeper belong to the server")]
    Reserved,
    #[error("there is no such key")]
    NoKey,
    #[error("the key exists already")]
    Exists,
    #[error("the key has changed since that revision")]
    Changed,
    #[error("the key has children; delete them first")]
    NotEmpty,
    #[error("an ephemeral key cannot have children")]
    EphemeralParent,
    #[error("the key's ACL does not permit this")]
    Forbidden,
    #[error("the ACL is empty, too long or names an unknown identity")]
    BadAcl,
    #[error("the session has expired or never existed; open a new one")]
    Expired,
    #[error("the session was resumed on another connection")]
    Moved,
    #[error("the session has no such watch")]
    NoWatch,
    #[error("the session neither holds nor awaits that lock")]
    NotQueued,
    #[error("a value holds at most {} bytes", limits::VALUE_BYTES)]
    ValueTooLarge,
    #[error("a transaction holds at most {} operations", limits::OPERATIONS)]
    TooManyOperations,
    #[error("the limit of {0} {1} is reached; remove some")]
    Limit(usize, &'static str),
}

/// Why a command changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error}")]
pub struct Failure {
    /// Which operation of a transaction failed.
    pub operation: usize,
    pub error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { operation: 0, error }
    }
}
