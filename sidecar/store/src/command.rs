//! What goes into the log. Its format is positional: add variants at the end, and change none.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Acl, Failure, Identity, Lifetime, Path, Place, Revision, Secret, SessionId, Stat, WatchKind,
};

/// Commands from one process, numbered so that sending them again does no harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    /// Random, and new at each start. `None` for the primary's own decisions, never sent again.
    pub origin: Option<u64>,
    pub first_serial: u64,
    pub commands: Vec<Command>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Open {
        session: SessionId,
        secret: Secret,
        timeout: Duration,
        client: String,
        member: String,
    },
    /// Attaches the session to a new connection, and so cuts off the one before.
    Resume {
        session: SessionId,
        secret: Secret,
        timeout: Duration,
        member: String,
    },
    /// Ends the session, with its keys, locks and watches.
    Close(SessionId),
    /// All of the operations or none.
    Write(Caller, Vec<Op>),
    Watch(SessionId, Path, WatchKind),
    Unwatch(SessionId, Path),
    /// Joins the lock's queue, unless the session is in it.
    Lock(SessionId, Path),
    /// With a token, a late copy of this cannot release the lock that the session took since.
    Unlock(SessionId, Path, Option<Revision>),
    /// Leaves the lock's queue, unless the session has come to hold the lock.
    StopWaiting(SessionId, Path),
    /// Deletes those of these containers and keys with a TTL that have lapsed.
    Reap(Vec<Path>),
}

/// On whose behalf a write is made. The default is anybody.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    /// A session, and the revision at which the caller's connection took it up.
    pub connection: Option<(SessionId, Revision)>,
    pub identities: Vec<Identity>,
}

/// The paths are as the client sent them: which error a bad one gets depends on the keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    Create(Create),
    Set {
        path: String,
        value: Option<Bytes>,
        expect: Expect,
    },
    /// Sets the value, or creates the key if nothing is expected of it. It fails if the key exists
    /// without the lifetime that was asked for.
    Put(Create, Expect),
    Delete {
        path: String,
        expect: Expect,
    },
    Check {
        path: String,
        expect: Expect,
    },
    SetAcl {
        path: String,
        acl: Acl,
        expect: Expect,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Create {
    pub path: String,
    pub value: Option<Bytes>,
    pub acl: Acl,
    pub lifetime: Lifetime,
    /// Adds ten digits to the path, which rise with each child of the parent.
    pub sequential: bool,
    /// Creates missing parents, with this lifetime.
    pub parents: Option<Lifetime>,
}

impl Create {
    /// A lasting key that anyone may use, whose parent must exist.
    pub fn new(path: impl Into<String>, value: impl Into<Bytes>) -> Self {
        Self { path: path.into(), value: Some(value.into()), ..Self::default() }
    }
}

/// The state that a key must be in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expect {
    #[default]
    Any,
    /// Differs from `Any` only for [`Op::Put`].
    Present,
    Version(i32),
    /// Unlike a version, this tells a key from an earlier one of the same name.
    Modified(Revision),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub revision: Revision,
    pub result: Result<Reply, Failure>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    /// One for each operation.
    Written(Vec<Written>),
    Queued(Place),
}

impl Reply {
    pub fn into_written(self) -> Vec<Written> {
        if let Self::Written(written) = self { written } else { Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Written {
    pub path: Path,
    pub stat: Stat,
    pub created: bool,
}
