//! Checks that a file which was taken for a log has really only grown.
//!
//! Replies wait for this thread, so it reads a slice at a time between cuts. It records no change:
//! a file that differs is left to be read whole.

use std::time::Duration;

use understudy_core::Instant;

use super::plain::Pattern;
use super::reader::Reader;
use super::track::Track;
use super::{EVENTUALLY, Primary};
use crate::Delays;
use crate::blocks::Layout;
use crate::change::ObjectId;
use crate::directory::Status;
use crate::error::Result;
use crate::index::Object;
use crate::path::FilePath;
use crate::source::{Plain, open_regular};
use crate::store::Store;

const SLICE_BLOCKS: u64 = 256;
/// The pause between two slices, while replies are being held.
const COURTESY: Duration = Duration::from_millis(3);
/// A busy file is reviewed this often, or at this rate if that is rarer.
const EVERY: Duration = Duration::from_secs(30);
const BYTES_PER_SECOND: u64 = 16 << 20;

pub(super) struct Review {
    id: ObjectId,
    /// The blocks that are left. Those that the file gains meanwhile are for the next review.
    blocks: Option<std::ops::Range<u64>>,
    /// The file's at the start, if any change from then on would alter it.
    fingerprint: Option<u64>,
}

impl Track {
    pub(super) fn needs_review(&self, size: u64, now: Instant) -> bool {
        let interval = Duration::from_secs(size / BYTES_PER_SECOND).max(EVERY);
        self.pattern == Pattern::Skimmed && now >= self.verified + interval
    }
}

impl Primary {
    pub(super) fn begin_review(&mut self, id: ObjectId) {
        if self.reviews.iter().all(|review| review.id != id) {
            self.reviews.push_back(Review { id, blocks: None, fingerprint: None });
        }
    }

    /// Puts off settling a quiet log until it has been reviewed, and returns whether it has done so.
    pub(super) fn awaits_review(
        &mut self,
        store: &Store,
        path: &FilePath,
        now: Instant,
    ) -> Result<bool> {
        if self.tracks.is_empty() {
            return Ok(false);
        }
        let (unread, deferred) = (self.dirty.contains_key(path), self.deferred.contains_key(path));
        let Some(id) = store.index.name(path)?.object else { return Ok(false) };
        let Some(track) = self.tracks.get(&id).filter(|it| it.open && !it.suspect && !deferred)
        else {
            return Ok(false);
        };
        match track.pattern {
            Pattern::Appending if unread => {}
            Pattern::Skimmed => self.begin_review(id),
            _ => return Ok(false),
        }
        if unread {
            self.cut_by = now;
        }
        self.schedule.changed(path, Delays { retrieval: COURTESY, max: EVENTUALLY }, now);
        self.schedule.shipped(Some(path));
        Ok(true)
    }

    pub(super) fn next_review(&self) -> Instant {
        if self.reviews.is_empty() { Instant::NEVER } else { self.review_at }
    }

    /// Reads one slice of one file, if that is due.
    pub(super) fn review(&mut self, store: &Store, now: Instant) -> Result {
        let Some(mut review) = self.reviews.pop_front_if(|_| now >= self.review_at) else {
            return Ok(());
        };
        self.review_at = if self.holds_replies(now) { now + COURTESY } else { now };
        let track = self.tracks.get_mut(&review.id).filter(|it| it.pattern == Pattern::Skimmed);
        let (Some(track), Some(mut object)) = (track, store.index.object(Some(review.id))?) else {
            return Ok(());
        };
        // Reading it whole meets any error again, and knows what to do about it.
        let Ok(Some(status)) = review.advance(store, &mut object, &track.path) else {
            track.suspect = true;
            self.dirty.entry(track.path.clone()).or_default().thorough = true;
            self.cut_by = now;
            return Ok(());
        };
        if review.blocks.as_ref().is_some_and(|blocks| !blocks.is_empty()) {
            self.reviews.push_back(review);
            return Ok(());
        }
        track.verified = now;
        let still = review.fingerprint == Some(status.fingerprint);
        let known = (track.fingerprint, object.version.size, object.version.meta);
        if still && known == (status.fingerprint, status.size, status.meta) {
            track.pattern = Pattern::Appending;
            object.seen = object.seen.map(|(identity, _)| (identity, status.fingerprint));
            store.index.put(&object)?;
        } else if still {
            // It has changed since it was last read, perhaps with no event to say so.
            self.dirty.entry(track.path.clone()).or_default();
        }
        Ok(())
    }
}

impl Review {
    /// Returns the file's status after the next slice, unless that is not as it was shipped.
    fn advance(
        &mut self,
        store: &Store,
        object: &mut Object,
        path: &FilePath,
    ) -> Result<Option<Status>> {
        let root = store.tree.root(object.version.root)?;
        let Some(parent) = root.directory(&path.parent())? else { return Ok(None) };
        let Some((file, status)) = open_regular(&parent, path.name())? else { return Ok(None) };
        if object.seen.is_none_or(|seen| seen.0 != Object::identity(root.id, &status)) {
            return Ok(None);
        }
        let blocks = self.blocks.get_or_insert_with(|| {
            self.fingerprint = status.has_aged().then_some(status.fingerprint);
            0..Layout::Plain.blocks_in(object.version.size)
        });
        let slice = blocks.start..blocks.end.min(blocks.start + SLICE_BLOCKS);
        blocks.start = slice.end;
        let mut source = Plain::new(file, &status, Layout::Plain);
        source.size = object.version.size;
        let intact = Reader::new(store, object, Layout::Plain, None).matches(&mut source, slice)?;
        Ok(intact.then(|| Status::of(&source.file)).transpose()?)
    }
}
