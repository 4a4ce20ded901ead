use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::path::lineage;
use crate::{Acl, Error, Path, Revision, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventKind {
    Created,
    Deleted,
    Changed,
    ChildrenChanged,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub kind: EventKind,
    pub path: Path,
    pub revision: Revision,
}

/// An event, and the ACL that says who may hear of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub event: Event,
    pub acl: Acl,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WatchKind {
    /// Once, when the key is created, changed or deleted.
    Value,
    /// Once, when a child or the key itself comes or goes.
    Children,
    /// Each time that either of those would fire.
    Lasting,
    /// Each time that the key or any below it is created, changed or deleted.
    Subtree,
}

impl WatchKind {
    pub const ALL: [Self; 4] = [Self::Value, Self::Children, Self::Lasting, Self::Subtree];

    fn fires_on(self, event: EventKind) -> bool {
        match self {
            Self::Value | Self::Subtree => event != EventKind::ChildrenChanged,
            Self::Children => matches!(event, EventKind::ChildrenChanged | EventKind::Deleted),
            Self::Lasting => true,
        }
    }
}

/// Who watches what. A watcher `W` is a session or a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watches<W> {
    by_path: HashMap<Path, BTreeSet<(WatchKind, W)>>,
    by_watcher: BTreeMap<W, BTreeSet<(Path, WatchKind)>>,
    count: usize,
    bytes: usize,
}

impl<W> Default for Watches<W> {
    fn default() -> Self {
        Self { by_path: HashMap::new(), by_watcher: BTreeMap::new(), count: 0, bytes: 0 }
    }
}

impl<W: Copy + Ord> Watches<W> {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn of(&self, watcher: W) -> impl Iterator<Item = &(Path, WatchKind)> {
        self.by_watcher.get(&watcher).into_iter().flatten()
    }

    pub fn has(&self, watcher: W, path: &str, kind: WatchKind) -> bool {
        self.by_path.get(path).is_some_and(|watches| watches.contains(&(kind, watcher)))
    }

    pub fn add(&mut self, watcher: W, path: Path, kind: WatchKind) -> Result<(), Error> {
        if self.has(watcher, &path, kind) {
            return Ok(());
        }
        if self.count >= limits::WATCHES {
            return Err(Error::Limit(limits::WATCHES, "watches"));
        }
        if self.bytes + path.len() > limits::WATCHED_BYTES {
            return Err(Error::Limit(limits::WATCHED_BYTES, "bytes of watched paths"));
        }
        let own = self.by_watcher.entry(watcher).or_default();
        if own.len() >= limits::WATCHES_EACH {
            return Err(Error::Limit(limits::WATCHES_EACH, "watches of one client"));
        }
        own.insert((path.clone(), kind));
        (self.count, self.bytes) = (self.count + 1, self.bytes + path.len());
        self.by_path.entry(path).or_default().insert((kind, watcher));
        Ok(())
    }

    /// Whether there was such a watch.
    pub fn remove(&mut self, watcher: W, path: &Path, kind: WatchKind) -> bool {
        let Some(watches) = self.by_path.get_mut(path) else { return false };
        if !watches.remove(&(kind, watcher)) {
            return false;
        }
        if watches.is_empty() {
            self.by_path.remove(path);
        }
        if let Some(own) = self.by_watcher.get_mut(&watcher)
            && own.remove(&(path.clone(), kind))
            && own.is_empty()
        {
            self.by_watcher.remove(&watcher);
        }
        (self.count, self.bytes) = (self.count - 1, self.bytes - path.len());
        true
    }

    pub fn forget(&mut self, watcher: W) {
        for (path, kind) in self.by_watcher.remove(&watcher).unwrap_or_default() {
            self.remove(watcher, &path, kind);
        }
    }

    /// Those who hear of `event`, each once. Their one-shot watches are spent.
    pub fn fire(&mut self, event: &Event) -> BTreeSet<W> {
        let mut fired = Vec::new();
        for path in lineage(&event.path).take_while(|_| self.count > 0) {
            let is_own = path.len() == event.path.len();
            fired.extend(self.by_path.get(path).into_iter().flatten().filter(|(kind, _)| {
                kind.fires_on(event.kind) && (is_own || *kind == WatchKind::Subtree)
            }));
        }
        for &(kind, watcher) in &fired {
            if matches!(kind, WatchKind::Value | WatchKind::Children) {
                self.remove(watcher, &event.path, kind);
            }
        }
        fired.into_iter().map(|(_, watcher)| watcher).collect()
    }
}
