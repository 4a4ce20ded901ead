//! The second half of publishing: changes what is shown. Each step can be repeated after a crash.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use understudy_sqlite::{COMPANIONS, Transaction, WriteError, read_up_to};

use crate::aside::{Manner, set_aside};
use crate::blocks::Layout;
use crate::change::{Kind, ObjectId};
use crate::directory::{Directory, Status};
use crate::error::Result;
use crate::index::{Name, Object, Stage};
use crate::path::FilePath;
use crate::source::{layout_of, open_regular};
use crate::store::{Garbage, MAX_SYNCED_SINGLY, Store, kept_name, staged_name};
use crate::tree::Root;

/// How long a Hot app's readers may keep a database's new pages waiting, before it is tried later.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);
/// Links are made under this name among the staged files, and then renamed.
const LINK: &[u8] = b"link";

#[derive(Default)]
pub(crate) struct Outcome {
    pub(super) postponed: bool,
    /// Something besides a database's pages has changed.
    pub(super) files_changed: bool,
}

/// A name's place on the disk.
struct Place {
    root: Arc<Root>,
    path: FilePath,
    directory: Option<Directory>,
}

/// Publishes the names that the last checkpoint intended, and makes another.
pub(crate) fn carry_out(store: &mut Store) -> Result<Outcome> {
    let (removals, arrivals): (Vec<_>, Vec<_>) =
        store.index.publishing()?.into_iter().partition(|name| name.object.is_none());
    let mut names_left = HashMap::<_, u32>::new();
    arrivals.iter().for_each(|name| *names_left.entry(name.object).or_default() += 1);
    let (mut outcome, mut touched, mut cached) =
        (Outcome::default(), BTreeSet::new(), None::<Place>);

    for mut name in removals.into_iter().rev().chain(arrivals) {
        let Some(root) = store.tree.owner(&name.path) else { continue };
        let parent = name.path.parent();
        let place = match cached.take().filter(|place| place.path == parent) {
            Some(place) => place,
            None => {
                let directory = root.directory(&parent)?;
                directory.as_ref().map(Directory::unlock).transpose()?;
                touched.insert(parent.clone());
                Place { root, path: parent, directory }
            }
        };
        let Place { root, directory, .. } = cached.insert(place);
        store.shared.metrics.published.inc();
        match (store.index.object(name.object)?, directory) {
            (None, directory) => {
                if let Some(directory) =
                    directory.as_ref().filter(|_| !root.excludes(&name.path, false))
                {
                    remove(store, root, directory, &name.path)?;
                }
                (name.shown, outcome.files_changed) = (None, true);
            }
            // Its directory has been removed behind this member's back, and an audit will tell.
            (Some(_), None) => (name.stage, outcome.postponed) = (Stage::Pending, true),
            (Some(mut object), Some(directory)) => {
                let left = names_left.entry(name.object).and_modify(|left| *left -= 1).or_default();
                if object.version.kind == Kind::Directory {
                    touched.insert(name.path.clone());
                }
                let site = Site { root, directory, name: &name };
                match site.show(store, &mut object, *left == 0, &mut outcome)? {
                    Some(status) => shown(store, directory, &mut name, object, status, *left == 0)?,
                    None => (name.stage, outcome.postponed) = (Stage::Pending, true),
                }
            }
        }
        store.index.put_name(&name)?;
    }

    for path in touched.iter().rev() {
        finish_directory(store, path, touched.len() <= MAX_SYNCED_SINGLY)?;
    }
    if touched.len() > MAX_SYNCED_SINGLY {
        store.tree.sync()?;
    }
    store.checkpoint()?;
    Ok(outcome)
}

/// Records that `name` now shows `object`. Its `last` name in the batch takes the staged file along.
fn shown(
    store: &Store,
    directory: &Directory,
    name: &mut Name,
    mut object: Object,
    status: Status,
    last: bool,
) -> Result {
    let fingerprint = match object.version.layout() {
        Some(Layout::Database { .. }) => {
            directory.fingerprint_with_wal(name.path.name(), &status)?
        }
        _ => status.fingerprint,
    };
    (name.shown, name.stage, name.fingerprint) = (name.object, Stage::Current, fingerprint);
    if last && object.version.layout().is_some() {
        if object.staged && object.base.is_some() {
            store.index.clear_overlay(object.id)?;
        }
        if status.links > 1 {
            store.index.set_fingerprint(object.id, fingerprint)?;
        }
        object.seen = Some((Object::identity(object.version.root, &status), fingerprint));
        (object.base, object.staged) = (Some(object.held), false);
        store.index.put(&object)?;
    }
    Ok(())
}

/// Gives a directory back the mode and time that changing its entries took from it.
pub(super) fn finish_directory(store: &Store, path: &FilePath, sync: bool) -> Result {
    let Some(root) = store.tree.containing(path) else { return Ok(()) };
    let name = store.index.name(path)?;
    if let Some(object) =
        store.index.object(name.shown)?.filter(|it| it.version.kind == Kind::Directory)
        && let Some((parent, status)) =
            root.look(path)?.filter(|it| it.1.kind == FileType::Directory)
    {
        parent.set_meta(path.name(), &status, object.version.meta)?;
        let fingerprint = parent.status(path.name())?.map_or(0, |status| status.fingerprint);
        store.index.set_fingerprint(object.id, fingerprint)?;
    }
    if sync && let Some(directory) = root.directory(path)? {
        directory.sync()?;
    }
    Ok(())
}

/// Removes what is at `path`. What a directory still holds is not replicated, and is set aside.
fn remove(store: &Store, root: &Root, directory: &Directory, path: &FilePath) -> Result {
    match directory.status(path.name())? {
        Some(status) if status.kind == FileType::Directory => {
            match fs::unlinkat(directory, path.name(), AtFlags::REMOVEDIR) {
                Err(Errno::NOTEMPTY) => Ok(set_aside(root, directory, path, Manner::Move)?),
                other => Ok(other?),
            }
        }
        _ => {
            remove_journals(store, directory, path)?;
            Ok(directory.unlink(path.name())?)
        }
    }
}

/// A journal that is left beside another database would corrupt it.
fn remove_journals(store: &Store, directory: &Directory, path: &FilePath) -> Result {
    for journal in COMPANIONS.map(|suffix| path.companion(suffix)) {
        let is_file =
            directory.status(journal.name())?.is_some_and(|it| it.kind == FileType::RegularFile);
        if is_file && store.index.name(&journal)?.object.is_none() {
            directory.unlink(journal.name())?;
        }
    }
    Ok(())
}

struct Site<'a> {
    root: &'a Root,
    directory: &'a Directory,
    name: &'a Name,
}

impl Site<'_> {
    /// Returns what is then there, or `None` if that has to wait.
    fn show(
        &self,
        store: &mut Store,
        object: &mut Object,
        last: bool,
        outcome: &mut Outcome,
    ) -> Result<Option<Status>> {
        let (staged, leaf) = (&self.root.staged, self.name.path.name());
        let was_shown = self.name.shown == self.name.object;
        let mut patched_database = false;
        match &object.version.kind {
            Kind::Directory => {
                if self.directory.status(leaf)?.is_none_or(|it| it.kind != FileType::Directory) {
                    remove(store, self.root, self.directory, &self.name.path)?;
                    fs::mkdirat(self.directory, leaf, Mode::RWXU)?;
                }
            }
            Kind::Symlink(target) => {
                staged.unlink(LINK)?;
                fs::symlinkat(&target[..], staged, LINK)?;
                self.install(store, LINK, object)?;
            }
            Kind::File(_) if was_shown && !object.staged => {}
            &Kind::File(layout)
                if (object.staged && object.base.is_some())
                    || self.is_open_database(store, object, last)? =>
            {
                if !self.patch(store, object, layout)? {
                    return Ok(None);
                }
                patched_database = was_shown && layout.is_database();
                store.discard(self.root.id, Garbage::Staged(staged_name(object.id)));
            }
            Kind::File(_) => {
                let source =
                    if object.staged { staged_name(object.id) } else { kept_name(object.id) };
                // If it is gone, this was done before a crash.
                if last || staged.status(&source)?.is_none() {
                    self.install(store, &source, object)?;
                } else {
                    staged.link(&source, staged, LINK)?;
                    self.install(store, LINK, object)?;
                }
            }
        }
        outcome.files_changed |= !patched_database;
        if last
            && object.version.layout().is_some()
            && (object.base.is_some() || self.name.shown.is_some())
        {
            self.drop_kept(object.id)?;
        }
        let Some(status) = self.directory.status(leaf)? else { return Ok(None) };
        if status.meta == object.version.meta || status.kind == FileType::Directory {
            return Ok(Some(status));
        }
        self.directory.set_meta(leaf, &status, object.version.meta)?;
        Ok(self.directory.status(leaf)?)
    }

    fn drop_kept(&self, id: ObjectId) -> Result {
        Ok(self.root.staged.unlink(&kept_name(id))?)
    }

    /// Renames a staged file into place.
    fn install(&self, store: &Store, source: &[u8], object: &Object) -> Result {
        let (staged, path) = (&self.root.staged, &self.name.path);
        let Some(status) = staged.status(source)? else { return Ok(()) };
        staged.set_meta(source, &status, object.version.meta)?;
        if self.name.shown.is_some() || object.version.layout().is_some_and(Layout::is_database) {
            remove_journals(store, self.directory, path)?;
        }
        match staged.rename(source, self.directory, path.name()) {
            Err(error) if error.kind() == std::io::ErrorKind::IsADirectory => {
                remove(store, self.root, self.directory, path)?;
                staged.rename(source, self.directory, path.name())?;
            }
            other => other?,
        }
        // Renaming one link of a file over another does nothing.
        if status.links > 1 {
            staged.unlink(source)?;
        }
        Ok(())
    }

    /// Whether a Hot app may have a database open here, which a rename would leave behind.
    fn is_open_database(&self, store: &Store, object: &Object, last: bool) -> Result<bool> {
        let layout =
            object.version.layout().filter(|it| it.is_database() && store.tree.hot && last);
        let Some(layout) = layout.filter(|_| object.staged && object.version.size > 0) else {
            return Ok(false);
        };
        let Some((file, status)) = open_regular(self.directory, self.name.path.name())? else {
            return Ok(false);
        };
        let unpublished =
            self.root.staged.status(&staged_name(object.id))?.is_some_and(|it| it.links == 1);
        Ok(unpublished && status.links == 1 && layout_of(&file)? == layout)
    }

    /// Writes the staged blocks into the file that is shown. Returns false if it is locked.
    fn patch(&self, store: &Store, object: &Object, layout: Layout) -> Result<bool> {
        let staged = self.root.staged.read(&staged_name(object.id))?.ok_or(Errno::NOENT)?;
        if layout.is_database() {
            let patched = Transaction::begin(&self.root.real_path(&self.name.path), LOCK_PATIENCE)
                .map_err(Into::into)
                .and_then(|mut transaction| {
                    each_block(store, object, layout, &staged, |page, data| {
                        Ok(transaction.write(page, data)?)
                    })?;
                    Ok(transaction.commit(object.version.size)?)
                });
            match patched {
                Err(crate::Error::Database(WriteError::Busy)) => return Ok(false),
                // It is not a working database on the primary either, so no reader can be misled.
                Err(crate::Error::Database(WriteError::Refused(_))) => {}
                other => return other.map(|()| true),
            }
            remove_journals(store, self.directory, &self.name.path)?;
        }
        let Some(file) = self.directory.open_file(self.name.path.name(), OFlags::WRONLY)? else {
            return Ok(false);
        };
        each_block(store, object, layout, &staged, |block, data| {
            Ok(file.write_all_at(data, block * layout.block_size())?)
        })?;
        file.set_len(object.version.size)?;
        file.sync_all()?;
        Ok(true)
    }
}

/// Visits the blocks that the staged file has.
fn each_block(
    store: &Store,
    object: &Object,
    layout: Layout,
    staged: &File,
    mut visit: impl FnMut(u64, &[u8]) -> Result,
) -> Result {
    let end = layout.blocks_in(object.version.size);
    let everything = 0..if object.base.is_none() { end } else { 0 };
    let mut data = vec![0; layout.block_size() as usize];
    for block in store.index.overlay(object.id)?.take_while(|block| *block < end).chain(everything)
    {
        let length = read_up_to(staged, &mut data, block * layout.block_size())?;
        data[length..].fill(0);
        visit(block, &data)?;
    }
    Ok(())
}

/// Moves a database's WAL into its main file, which is about to be known by another name. If that
/// fails, hashing finds out.
pub(super) fn checkpoint_database(root: &Root, path: &FilePath, object: &Object) {
    if object.version.layout().is_some_and(Layout::is_database) {
        let _ = Transaction::begin(&root.real_path(path), LOCK_PATIENCE)
            .and_then(Transaction::checkpoint);
    }
}
