//! A lock is a queue of ephemeral sequential keys under `/locks/<name>`, whose oldest holds it.
//!
//! They are named as kazoo names its own, so that its `Lock` on the same path contends with ours.

use crate::path::parent;
use crate::tree::Tree;
use crate::{BadPath, Create, Lifetime, Path, Revision, SessionId};

const LOCKS: &str = "/locks/";
const MARKER: &str = "__lock__";

pub fn lock_path(name: &str) -> Result<Path, BadPath> {
    Path::new(&format!("{LOCKS}{name}"))
}

/// Where a session stands in a lock's queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub key: Path,
    /// The revision that created `key`. The queue is served in order, so holders' tokens rise.
    pub token: Revision,
    /// The key just before it. With none, the session holds the lock.
    pub behind: Option<Path>,
}

pub(crate) fn ticket(session: SessionId, lock: &Path) -> Create {
    Create {
        lifetime: Lifetime::Ephemeral(session),
        sequential: true,
        parents: Some(Lifetime::Container),
        ..Create::new(format!("{lock}/{session}{MARKER}"), "")
    }
}

/// The path of the lock in whose queue `key` stands, if it is such a key.
pub(crate) fn lock_of(key: &Path) -> Option<&str> {
    parent(key).filter(|_| key.name().contains(MARKER))
}

pub(crate) fn place(tree: &Tree, session: SessionId, lock: &str) -> Option<Place> {
    let queue = tree.get(lock).ok()?.children.iter().filter(|key| lock_of(key).is_some());
    let queue = queue.filter_map(|key| Some((key, tree.get(key).ok()?.stat)));
    // Keys that one transaction created are told apart by their names.
    let own = queue.clone().filter(|(_, stat)| stat.owner() == Some(session));
    let (token, key) = own.map(|(key, stat)| (stat.created, key)).min()?;
    let ahead = queue.map(|(key, stat)| (stat.created, key)).filter(|it| *it < (token, key));
    Some(Place { key: key.clone(), token, behind: ahead.max().map(|(_, key)| key.clone()) })
}
