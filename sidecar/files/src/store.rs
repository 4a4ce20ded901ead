//! One member's files and what it knows of them, whichever its role.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::sync::Arc;

use crate::change::ObjectId;
use crate::error::Result;
use crate::index::{Index, Object, State};
use crate::shared::Shared;
use crate::survey::Survey;
use crate::tree::{HOME, Root, RootId, Tree};
use crate::watcher::Watcher;

/// Past this many files, it is quicker to sync their whole volume than each of them.
pub(crate) const MAX_SYNCED_SINGLY: usize = 32;

const VOLUME_MARK: &[u8] = b"index";

pub(crate) struct Store {
    pub(crate) shared: Arc<Shared>,
    pub(crate) tree: Arc<Tree>,
    pub(crate) index: Index,
    pub(crate) state: State,
    pub(crate) survey: Survey,
    /// The index has turned out to be corrupt.
    pub(crate) is_corrupt: bool,
    /// Staged files that were written since the last checkpoint.
    unsynced: BTreeSet<(RootId, ObjectId)>,
    /// Files that the last checkpoint may still need, and the next will not.
    garbage: Vec<(RootId, Garbage)>,
}

pub(crate) enum Garbage {
    Staged(Vec<u8>),
    Parcel(Vec<u8>),
}

/// The name of an object's staged file.
pub(crate) fn staged_name(id: ObjectId) -> Vec<u8> {
    id.to_string().into()
}

/// The name, among the staged files, of a link to the object's base. It outlasts the base's path.
pub(crate) fn kept_name(id: ObjectId) -> Vec<u8> {
    format!("{id}.kept").into()
}

impl Store {
    pub(crate) fn open(shared: Arc<Shared>, watcher: Watcher) -> Result<Self> {
        let index = Index::open(&shared.directory)?;
        let state = index
            .state()?
            .unwrap_or_else(|| State { identity: rand::random(), ..State::default() });
        let (tree, survey) = (shared.tree.load_full(), Survey::new(watcher));
        Ok(Self {
            shared,
            tree,
            index,
            state,
            survey,
            is_corrupt: false,
            unsynced: BTreeSet::new(),
            garbage: Vec::new(),
        })
    }

    /// Brings the index into line with the paths that are now replicated.
    pub(crate) fn adopt_tree(&mut self) -> Result {
        self.tree = self.shared.tree.load_full();
        for former in std::mem::take(&mut self.state.roots) {
            if self.tree.containing(&former).is_none() {
                self.index.forget_below(&former)?;
                self.survey.unwatched.retain(|path| path.within(&former).is_none());
            } else if let Some(root) = self.tree.containing(&former)
                && !self.bears_mark(&root)?
            {
                // An emptied volume must never pass for one from which the app deleted everything.
                self.state.led = None;
            }
        }
        self.state.roots = self.tree.roots.iter().map(|root| root.path.clone()).collect();
        self.sweep()?;
        self.checkpoint()?;
        for root in &self.tree.roots {
            if !self.bears_mark(root)? {
                let home = root.volume.make([HOME.as_bytes()])?;
                let mut mark = home.create(VOLUME_MARK)?;
                mark.write_all(&self.state.identity.to_le_bytes())?;
                mark.sync_all().and_then(|()| home.sync())?;
            }
        }
        self.survey.rescan_all(&self.tree);
        Ok(())
    }

    fn bears_mark(&self, root: &Root) -> Result<bool> {
        let mut mark = Vec::new();
        if let Some(mut file) = root.volume.make([HOME.as_bytes()])?.read(VOLUME_MARK)? {
            file.read_to_end(&mut mark)?;
        }
        Ok(mark == self.state.identity.to_le_bytes())
    }

    /// Its files are the truth that its index follows, and not the other way round.
    pub(crate) fn is_sovereign(&self) -> bool {
        self.state.led.is_some() || self.state.lineage.head().is_none()
    }

    pub(crate) fn wrote(&mut self, object: &Object) {
        if self.unsynced.len() <= MAX_SYNCED_SINGLY {
            self.unsynced.insert((object.version.root, object.id));
        }
    }

    pub(crate) fn discard(&mut self, root: RootId, garbage: Garbage) {
        self.garbage.push((root, garbage));
    }

    /// Drops the objects that have no name left.
    pub(crate) fn sweep(&mut self) -> Result<Vec<ObjectId>> {
        let (replica, mut dropped) = (!self.is_sovereign(), Vec::new());
        self.index.sweep(|object| {
            dropped.push(object.id);
            if replica && object.version.layout().is_some() {
                let names = [staged_name(object.id), kept_name(object.id)];
                self.garbage.extend(names.map(|name| (object.version.root, Garbage::Staged(name))));
            }
        })?;
        Ok(dropped)
    }

    /// Makes the index durable, and first the staged files that it speaks of.
    pub(crate) fn checkpoint(&mut self) -> Result {
        if self.unsynced.len() > MAX_SYNCED_SINGLY {
            self.tree.sync()?;
        } else {
            for root in &self.tree.roots {
                let ids: Vec<_> = self.unsynced.iter().filter(|(id, _)| *id == root.id).collect();
                for (_, id) in &ids {
                    root.staged
                        .read(&staged_name(*id))?
                        .map(|file| file.sync_data())
                        .transpose()?;
                }
                if !ids.is_empty() {
                    root.staged.sync()?;
                }
            }
        }
        self.unsynced.clear();
        self.index.commit(&self.state)?;
        self.shared.update_fitness(|fitness| fitness.durable = self.state.covers);
        for (root, garbage) in std::mem::take(&mut self.garbage) {
            match (self.tree.root(root), garbage) {
                (Ok(root), Garbage::Staged(name)) => root.staged.unlink(&name)?,
                (Ok(root), Garbage::Parcel(name)) => root.parcels.unlink(&name)?,
                (Err(_), _) => {}
            }
        }
        Ok(())
    }

    /// Ends `State::unsynced`, which can take too long to wait for.
    pub(crate) fn sync_in_background(&self) {
        let (shared, tree) = (self.shared.clone(), self.tree.clone());
        let reign = self.state.unsynced.as_ref().map(|led| led.reign);
        std::thread::spawn(move || {
            if tree.sync().is_ok() {
                shared.send(move |engine| {
                    // It may have led, and resigned, once more meanwhile.
                    engine.store.state.unsynced.take_if(|led| Some(led.reign) == reign);
                });
            }
        });
    }

    /// Returns to the last checkpoint, as a restart would.
    pub(crate) fn roll_back(&mut self) -> Result {
        if std::mem::take(&mut self.is_corrupt) {
            self.index.replace(&self.shared.directory)?;
            self.state.lineage = Default::default();
        }
        self.index.roll_back()?;
        self.state = self.index.state()?.unwrap_or_else(|| self.state.clone());
        self.unsynced.clear();
        self.garbage.clear();
        Ok(())
    }

    /// Removes the staged files that the index does not know. Returns whether it knows any.
    pub(crate) fn clear_strays(&self) -> Result<bool> {
        let mut any = false;
        for root in &self.tree.roots {
            for name in root.staged.names()? {
                let text = String::from_utf8_lossy(&name);
                let (id, kept) =
                    text.strip_suffix(".kept").map_or((&*text, false), |id| (id, true));
                let object = self.index.object(i64::from_str_radix(id, 16).ok().map(ObjectId))?;
                if object
                    .is_some_and(|object| if kept { object.base.is_some() } else { object.staged })
                {
                    any |= !kept;
                } else {
                    root.staged.unlink(&name)?;
                }
            }
        }
        Ok(any)
    }
}
