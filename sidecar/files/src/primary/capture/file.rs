//! Captures a regular file: finds its last version, has it read, and heeds how the reading went.

use std::time::Duration;

use understudy_core::Instant;
use understudy_sqlite::COMPANIONS;

use super::{Batch, Found, Read, reuse_or_create};
use crate::blocks::Layout;
use crate::change::{Kind, ObjectId};
use crate::error::Result;
use crate::index::Object;
use crate::path::FilePath;
use crate::primary::database::Place;
use crate::primary::plain::{Pattern, SMALL};
use crate::primary::reader::Reader;
use crate::primary::track::Track;
use crate::primary::troubles::Trouble;
use crate::primary::{Primary, is_paired};
use crate::shared::lock;
use crate::source::{layout_of, open_regular};
use crate::store::Store;
use crate::survey::Hint;

/// To read more than this for a held reply is worth a word in the status.
const NOTICEABLE: u64 = 16 << 20;
/// The pause between the pieces of an upload.
const TRICKLE: Duration = Duration::from_millis(1);
/// The same while replies are held, each of which would otherwise queue behind a piece.
const COURTESY: Duration = Duration::from_millis(8);
/// A file's own timestamp postpones it only if it is younger than the delay by more than this.
const SLACK: Duration = Duration::from_millis(50);

impl Primary {
    pub(super) fn examine_file(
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
        let awaited = self.holds_replies(now) && !store.shared.gate.uploads.are_paced(now);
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
        if in_part && self.holds_replies(now) {
            track.next_piece = now + COURTESY;
        }
        if track.next_piece > now {
            self.cut_by = self.cut_by.min(track.next_piece);
        } else if in_part || trouble == Trouble::RestlessDatabase {
            self.cut_by = self.cut_by.min(now + TRICKLE);
        }
    }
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
