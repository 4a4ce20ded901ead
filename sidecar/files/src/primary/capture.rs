//! Looks at one path, and records how it differs from the index.

mod file;

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;

use rustix::fs::FileType;
use understudy_core::Instant;

use super::troubles::Trouble;
use super::{EVENTUALLY, Primary, Round};
use crate::Error;
use crate::change::{Change, Content, Kind, ObjectId, Version};
use crate::directory::{Directory, Meta, Status};
use crate::error::Result;
use crate::index::{Name, Object, Stage};
use crate::path::FilePath;
use crate::source::is_companion;
use crate::store::Store;
use crate::survey::{Hint, Hints};
use crate::tree::Root;

pub(super) enum Read {
    /// A `whole` version waits for no delay, and a `partial` one is only the start of the file.
    Version {
        size: u64,
        meta: Meta,
        fingerprint: u64,
        whole: bool,
        partial: bool,
    },
    Deferred(Trouble),
}

/// The paths of one batch that are still to be looked at.
struct Batch<'a> {
    round: &'a mut Round,
    /// New files at known paths come last. By then it is known whether the old file lives on under
    /// another name, or else is a good base for the new one.
    late: VecDeque<(FilePath, Hint)>,
    is_late: bool,
    parent: Option<(FilePath, Rc<Directory>)>,
}

/// A path that is there.
struct Found {
    root: Arc<Root>,
    directory: Rc<Directory>,
    name: Name,
    status: Status,
}

impl Primary {
    pub(super) fn capture_all(
        &mut self,
        store: &mut Store,
        paths: Hints,
        round: &mut Round,
    ) -> Result {
        let mut batch = Batch { round, late: VecDeque::new(), is_late: false, parent: None };
        for (path, hint) in paths {
            self.capture(store, &mut batch, &path, hint)?;
        }
        batch.is_late = true;
        while let Some((path, hint)) = batch.late.pop_front() {
            self.capture(store, &mut batch, &path, hint)?;
        }
        Ok(())
    }

    /// A file that cannot be read keeps its last version.
    fn capture(
        &mut self,
        store: &mut Store,
        batch: &mut Batch<'_>,
        path: &FilePath,
        hint: Hint,
    ) -> Result {
        batch.round.captured.insert(path.clone());
        let mut hint = hint;
        if let Some(mut earlier) = self.deferred.remove(path) {
            earlier.merge(hint);
            hint = earlier;
        }
        match self.examine(store, batch, path, hint) {
            Err(Error::Io(error)) if error.kind() == ErrorKind::PermissionDenied => {
                self.troubles.clear(path);
                self.troubles.note(Trouble::Unreadable, path, error.to_string(), Instant::now());
            }
            Err(Error::Io(error)) => {
                self.troubles.note(Trouble::Failing, path, error.to_string(), Instant::now());
                self.deferred.insert(path.clone(), hint);
                self.cut_by = self.cut_by.min(Instant::now() + EVENTUALLY);
            }
            Ok(()) if !self.deferred.contains_key(path) => {
                if self.troubles.clear(path) {
                    self.await_quiet(store, path);
                }
                self.schedule.shipped(Some(path));
            }
            other => other?,
        }
        Ok(())
    }

    fn examine(
        &mut self,
        store: &mut Store,
        batch: &mut Batch<'_>,
        path: &FilePath,
        hint: Hint,
    ) -> Result {
        let Some(root) = store.tree.owner(path) else { return Ok(()) };
        let parent = path.parent();
        if batch.parent.as_ref().is_none_or(|(cached, _)| *cached != parent) {
            let directory = root.directory(&parent)?;
            if directory.is_some() && parent != root.path && !is_directory(store, &parent)? {
                self.capture(store, batch, &parent, Hint::default())?;
                if !is_directory(store, &parent)? {
                    return Ok(());
                }
            }
            batch.parent = directory.map(|directory| (parent, Rc::new(directory)));
        }
        let name = store.index.name(path)?;
        let Some(directory) = batch.parent.as_ref().map(|(_, it)| it.clone()) else {
            return self.remove(store, batch, name);
        };
        let Some(status) = directory.status(path.name())? else {
            if name.object.is_some() {
                directory.await_renames();
            }
            return self.remove(store, batch, name);
        };
        let excluded = root.excludes(path, status.kind == FileType::Directory);
        if excluded || !status.is_replicable() || is_companion(&directory, path)? {
            return self.remove(store, batch, name);
        }

        let found = Found { root, directory, name, status };
        let kind = match status.kind {
            // Replicas must not be given a mode that would lock them out.
            FileType::Directory if status.meta.mode & 0o500 != 0o500 => {
                found.directory.descend([path.name(), b"."]).map(|_| Kind::Directory)?
            }
            FileType::Directory => Kind::Directory,
            FileType::Symlink => match found.directory.link_target(path.name())? {
                Some(target) => Kind::Symlink(target),
                None => return Ok(()),
            },
            _ => return self.examine_file(store, batch, found, hint),
        };
        let current = store.index.object(found.name.object)?;
        let reusable = current.filter(|it| {
            it.version.kind == kind && (kind == Kind::Directory || it.version.meta == status.meta)
        });
        let (mut object, before) = reuse_or_create(reusable, &found, kind);
        object.version.meta = status.meta;
        let written =
            (before.as_ref() != Some(&object.version)).then_some(Content::Inline(Vec::new()));
        self.record(store, &found, &object, written, status.fingerprint, false)
    }

    fn remove(&mut self, store: &Store, batch: &mut Batch<'_>, mut name: Name) -> Result {
        batch.round.absent.insert(name.path.clone());
        if name.object.is_none() {
            return Ok(());
        }
        store.index.forget_below(&name.path)?;
        name.shown = None;
        store.index.repoint(&mut name, None)?;
        self.await_quiet(store, &name.path);
        self.outbox.push(store, Change::Remove(name.path))
    }

    /// Puts the object and its name into the index, and what has changed of them into the cut.
    fn record(
        &mut self,
        store: &Store,
        found: &Found,
        object: &Object,
        written: Option<Content>,
        fingerprint: u64,
        whole: bool,
    ) -> Result {
        let (id, path, index) = (object.id, &found.name.path, &store.index);
        let aged = || found.status.age().is_some_and(|age| age >= found.root.delays.retrieval);
        let settled = whole || (self.outbox.is_silent() && aged());
        let named = found.name.object == Some(id);
        if written.is_some() || !named || fingerprint == 0 {
            self.await_quiet(store, path);
        }
        index.put(object)?;
        if let Some(content) = written {
            index.mark_names(id, Stage::Current, settled)?;
            let version = object.version.clone();
            self.outbox.push(store, Change::Write { id, version, content, settled })?;
        }
        if named || found.status.links > 1 {
            index.set_fingerprint(id, fingerprint)?;
        }
        if !named {
            if found.name.object.is_some() && object.version.kind != Kind::Directory {
                index.forget_below(path)?;
            }
            let mut name = Name { shown: Some(id), settled, fingerprint, ..found.name.clone() };
            index.repoint(&mut name, Some(id))?;
            self.outbox.push(store, Change::Name { path: name.path, id, settled })?;
        }
        Ok(())
    }

    /// Makes sure that `path` will be settled, though no event may have told of its change.
    fn await_quiet(&mut self, store: &Store, path: &FilePath) {
        if self.schedule.get(path).is_none()
            && !self.quiet.contains(path)
            && let Some(root) = store.tree.owner(path)
        {
            self.schedule.changed(path, root.delays, Instant::now());
        }
    }
}

fn is_directory(store: &Store, path: &FilePath) -> Result<bool> {
    let object = store.index.object(store.index.name(path)?.object)?;
    Ok(object.is_some_and(|object| object.version.kind == Kind::Directory))
}

/// Also returns the version that the object had, if it is not new.
fn reuse_or_create(
    reusable: Option<Object>,
    found: &Found,
    kind: Kind,
) -> (Object, Option<Version>) {
    let before = reusable.as_ref().map(|object| object.version.clone());
    let version =
        Version { root: found.root.id, kind, meta: found.status.meta, size: 0, digest: 0 };
    (reusable.unwrap_or_else(|| Object::new(ObjectId::next(), version)), before)
}
