//! Sessions, a tree of keys, watches and locks, with ZooKeeper's data model and ordering.
//!
//! Every member applies the same [`Command`]s to its own [`Store`]. Nothing here does IO, reads a
//! clock or draws a random number.

mod acl;
mod applying;
mod command;
mod error;
mod expiry;
pub mod limits;
mod lock;
mod node;
mod notices;
mod outbox;
mod path;
mod session;
mod snapshot;
mod store;
mod transaction;
mod tree;
mod watch;

pub use acl::{Acl, Grant, Identity, Permission};
pub use command::{Caller, Command, Create, Expect, Op, Outcome, Proposal, Reply, Written};
pub use error::{Error, Failure};
pub use expiry::Expiry;
pub use lock::{Place, lock_path};
pub use node::{Lifetime, Node, Stat};
pub use notices::Notice;
pub use outbox::Outbox;
pub use path::{BadPath, Path};
pub use session::{Secret, Session, SessionId};
pub use store::{Effect, Stamp, Store};
pub use watch::{Change, Event, EventKind, WatchKind, Watches};

/// Numbers every command, in order: ZooKeeper's zxid.
///
/// The term is in the upper half, so revisions rise even if a promotion by force loses commands.
pub type Revision = u64;
