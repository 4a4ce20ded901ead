//! Looks at one path, and records how it differs from the index.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::FileType;
use understudy_core::Instant;
use understudy_sqlite::COMPANIONS;

use super::database::Place;
use super::plain::{Pattern, SMALL};
use super::reader::Reader;
use super::track::Track;
use super::troubles::Trouble;
use super::{EVENTUALLY, Primary, Round, is_paired};
use crate::Error;
use crate::blocks::Layout;
use crate::change::{Change, Content, Kind, ObjectId, Version};
use crate::directory::{Directory, Meta, Status};
use crate::error::Result;
use crate::index::{Name, Object, Stage};
use crate::path::FilePath;
use crate::shared::lock;
use crate::source::{is_companion, layout_of, open_regular};
use crate::store::Store;
use crate::survey::{Hint, Hints};
use crate::tree::Root;

/// To read more than this for a held reply is worth a word in the status.
const NOTICEABLE: u64 = 16 << 20;
/// The pause between the pieces of an upload.
const TRICKLE: Duration = Duration::from_millis(1);
/// The same while replies are held, each of which would otherwise queue behind a piece.
const COURTESY: Duration = Duration::from_millis(8);
/// A file's own timestamp postpones it only if it is younger than the delay by more than this.
const SLACK: Duration = Duration::from_millis(50);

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

    fn examine_file(
        &mut self,
        store: &mut Store,
        batch: &mut Batch<'_>,
        mut found: Found,
        hint: Hint,
    ) -> Result {
        let path = found.name.path.clone();
        let Some((file, status)) = open_regular(&found.directory, path.name())? else {
            return Ok(());
        };
        found.status = status;
        let layout = layout_of(&file)?;
        let identity = Object::identity(found.root.id, &status);
        let Some(reusable) = find_base(store, &found, identity, layout, batch.is_late)? else {
            batch.late.push_back((path, hint));
            return Ok(());
        };
        let (mut object, before) = reuse_or_create(reusable, &found, Kind::File(layout));
        let mut track = self.tracks.remove(&object.id).unwrap_or_default();
        let closed = hint.open == Some(false);
        // Stores through mmap may move no timestamp, so a file is read again when it is closed.
        let read_anyway = hint.written
            || hint.doubted
            || (closed && (status.size <= SMALL || track.open || track.mapped));
        let silent = hint.scanned && !hint.changed && before.is_some() && !layout.is_database();
        (track.path, track.used) = (path.clone(), Instant::now());
        track.open = hint.open.unwrap_or(track.open);
        track.mapped = !closed && (track.mapped || silent);
        self.postpone_if_young(&found, layout);

        let unchanged = !layout.is_database()
            && !read_anyway
            && object.seen == Some((identity, status.fingerprint));
        let term = Some(self.term()).filter(|_| !self.outbox.is_silent());
        let (mut deferral, pattern) = (None, track.pattern);
        let outcome = if unchanged {
            Some((None, status.fingerprint, false))
        } else {
            let may_defer =
                status.size <= SMALL || layout.is_database() || !is_paired(&store.index, &path)?;
            store.index.attempt(|| {
                let mut reader = Reader::new(store, &mut object, layout, term);
                let read = if layout.is_database() {
                    let place = Place { directory: &found.directory, name: path.name(), file };
                    reader.database(place, &status, hint, &mut track)?
                } else {
                    reader.plain(file, &status, hint, &mut track, may_defer)?
                };
                let (size, meta, fingerprint, whole) = match read {
                    Read::Version { size, meta, fingerprint, whole, partial } => {
                        deferral = partial.then_some(Trouble::Uncovered);
                        (size, meta, fingerprint, whole)
                    }
                    Read::Deferred(trouble) => {
                        deferral = Some(trouble);
                        return Ok(None);
                    }
                };
                if reader.bytes_read > NOTICEABLE && !self.waiters.is_empty() && before.is_some() {
                    self.troubles.note(Trouble::ReadWhole, &path, String::new(), Instant::now());
                }
                let differs = reader.first_change.is_some();
                let content = reader.finish();
                (object.version.size, object.version.meta, object.version.digest) =
                    (size, meta, object.held);
                let written = differs || before.as_ref() != Some(&object.version);
                Ok(Some((written.then_some(content), fingerprint, whole)))
            })?
        };
        lock(&store.shared.report).copy = None;
        if (pattern, track.pattern) == (Pattern::Skimmed, Pattern::InPlace) && !closed {
            self.troubles.note(Trouble::Uncovered, &path, String::new(), Instant::now());
        }
        if deferral.is_none() && track.pattern == Pattern::Skimmed {
            let gained =
                before.as_ref().map_or(0, |it| object.version.size.saturating_sub(it.size));
            self.watch_growth(store, &object, &mut track, gained);
        }

        let databases = &mut store.survey.databases;
        if if layout.is_database() {
            databases.insert(path.clone())
        } else {
            databases.remove(&path)
        } {
            // Its journal has just ceased to be a file in its own right, or become one.
            batch.late.extend(COMPANIONS.map(|suffix| (path.companion(suffix), Hint::default())));
        }
        if let Some(trouble) = deferral {
            self.defer(&path, hint, &mut track, trouble, outcome.is_some());
        }
        if track.open || track.mapped || track.snapshot.is_some() || deferral.is_some() {
            self.remember(object.id, track);
        }
        let Some((written, fingerprint, whole)) = outcome else {
            return self.follow_rename(store, batch, &found, object.id);
        };
        (object.base, object.seen) = (Some(object.held), Some((identity, fingerprint)));
        if before.is_some() && (status.links > 1 || found.name.object != Some(object.id)) {
            self.visit_other_names(store, batch, &found, object.id, written.is_some())?;
        }
        self.record(store, &found, &object, written, fingerprint, whole)
    }

    fn watch_growth(&mut self, store: &Store, object: &Object, track: &mut Track, gained: u64) {
        let now = Instant::now();
        if track.needs_review(object.version.size, now) {
            self.begin_review(object.id);
        }
        let awaited =
            now - self.last_waiter < EVENTUALLY && !store.shared.gate.uploads.are_paced(now);
        if awaited && track.gain(gained, now) {
            self.troubles.note(Trouble::Growing, &track.path, String::new(), now);
        }
    }

    /// A file that is left out of a cut must still get its new name, or losing its old one would
    /// take its last version with it.
    fn follow_rename(
        &mut self,
        store: &Store,
        batch: &mut Batch<'_>,
        found: &Found,
        id: ObjectId,
    ) -> Result {
        let renamed = Some(id).filter(|id| found.name.object != Some(*id));
        let Some(object) = store.index.object(renamed)? else { return Ok(()) };
        self.visit_other_names(store, batch, found, id, false)?;
        self.record(store, found, &object, None, 0, false)
    }

    /// Hard links share the object's delay. Names that no longer lead to it must leave in this cut.
    fn visit_other_names(
        &mut self,
        store: &Store,
        batch: &mut Batch<'_>,
        found: &Found,
        id: ObjectId,
        written: bool,
    ) -> Result {
        for other in store.index.names_of(id)?.into_iter().filter(|it| it.path != found.name.path) {
            let there = found.root.look(&other.path).ok().flatten();
            if there.is_none_or(|(_, status)| status.inode != found.status.inode) {
                batch.late.push_back((other.path, Hint::default()));
            } else if written {
                self.schedule.changed(&other.path, found.root.delays, Instant::now());
                self.schedule.shipped(Some(&other.path));
            }
        }
        Ok(())
    }

    /// The rule is checked again after the wait, because stores through mmap make no event.
    fn postpone_if_young(&mut self, found: &Found, layout: Layout) {
        let (path, delays) = (&found.name.path, found.root.delays);
        let young = found.status.age().is_some_and(|age| age + SLACK < delays.retrieval);
        if young
            && !layout.is_database()
            && self.quiet.contains(path)
            && self.schedule.get(path).is_none()
        {
            self.schedule.changed(path, delays, Instant::now());
        }
    }

    fn defer(
        &mut self,
        path: &FilePath,
        hint: Hint,
        track: &mut Track,
        trouble: Trouble,
        in_part: bool,
    ) {
        let now = Instant::now();
        self.deferred.insert(path.clone(), Hint { thorough: false, ..hint });
        if trouble != Trouble::Uncovered || !self.waiters.is_empty() {
            self.troubles.note(trouble, path, String::new(), now);
        }
        if in_part {
            self.schedule.shipped(Some(path));
        }
        if in_part && now - self.last_waiter < EVENTUALLY {
            track.next_piece = now + COURTESY;
        }
        if track.next_piece > now {
            self.cut_by = self.cut_by.min(track.next_piece);
        } else if in_part || trouble == Trouble::RestlessDatabase {
            self.cut_by = self.cut_by.min(now + TRICKLE);
        }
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

/// The object that a file is a new version of, if any. The outer `None` means that it is too early
/// in the batch to tell.
fn find_base(
    store: &Store,
    found: &Found,
    identity: u64,
    layout: Layout,
    is_late: bool,
) -> Result<Option<Option<Object>>> {
    let fits =
        |it: &Object| it.version.kind == Kind::File(layout) && it.version.root == found.root.id;
    let current = store.index.object(found.name.object)?;
    let same = match &current {
        Some(object) if object.seen.is_some_and(|seen| seen.0 == identity) => current.clone(),
        _ => store.index.object_seen_as(identity)?,
    };
    match (same, current.filter(fits)) {
        (Some(same), _) if fits(&same) => Ok(Some(Some(same))),
        (Some(same), _) => store.index.put(&Object { seen: None, ..same }).map(|()| Some(None)),
        (None, Some(_)) if !is_late => Ok(None),
        (None, Some(current)) if store.index.names_of(current.id)?.len() == 1 => {
            Ok(Some(Some(current)))
        }
        (None, _) => Ok(Some(None)),
    }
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
