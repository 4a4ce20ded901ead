//! Reads a SQLite database in a state that was committed.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::Duration;

use understudy_core::Instant;
use understudy_sqlite::{Continuity, JOURNAL, Snapshot, WAL};

use super::capture::Read;
use super::reader::{Effort, Reader};
use super::track::Track;
use super::troubles::Trouble;
use crate::directory::{Directory, Status};
use crate::error::Result;
use crate::index::Object;
use crate::path::companion;
use crate::source::snapshot;
use crate::survey::Hint;

/// During a pass over a whole database, its WAL is followed after each this many bytes, so that a
/// reset is not missed.
const STRIDE: u64 = 1 << 20;
/// Catching up with the WAL takes two rounds, unless it is reset again and again.
const MAX_CATCH_UPS: u32 = 16;
/// A database that is locked and has no journal counts as committed once it has rested this long.
const LOCKED_STILLNESS: Duration = Duration::from_millis(100);

/// Where a database is.
pub(super) struct Place<'a> {
    pub(super) directory: &'a Directory,
    pub(super) name: &'a [u8],
    pub(super) file: File,
}

impl Place<'_> {
    fn wal(&self) -> Result<Option<File>> {
        Ok(self.directory.read(&companion(self.name, WAL))?)
    }
}

impl Reader<'_> {
    pub(super) fn database(
        &mut self,
        place: Place<'_>,
        status: &Status,
        hint: Hint,
        track: &mut Track,
    ) -> Result<Read> {
        // Taken first, so that it differs after any commit that this reading misses. A busy WAL is
        // not asked for its times: Linux would then give its next write an exact one, and the app's
        // next sync would have the inode to write as well.
        let aged = status.has_aged() && !(track.followed && hint.changed);
        let fingerprint =
            if aged { place.directory.fingerprint_with_wal(place.name, status)? } else { 0 };
        let seen = self.object.seen.filter(|_| !hint.doubted);
        let identity = Object::identity(self.object.version.root, status);
        let followed = track.snapshot.take().filter(|_| seen.is_some_and(|it| it.0 == identity));

        let was_followed = followed.is_some();
        let mut current = match followed {
            Some(snapshot) => self.catch_up(&place, snapshot, BTreeSet::new())?,
            // There was no WAL last time, and nothing has been checkpointed since.
            None if seen == Some((identity, status.fingerprint)) && !hint.written => {
                let snapshot = self.open(&place)?;
                let changed = snapshot.pages_in_wal();
                if Status::of(&place.file)?.fingerprint != status.fingerprint {
                    None
                } else if snapshot.follows_wal() {
                    self.catch_up(&place, snapshot, changed)?
                } else {
                    Some(snapshot)
                }
            }
            None => None,
        };
        track.followed = was_followed && current.is_some();
        if current.is_none() {
            current = self.every_page(&place)?;
        }
        let Some(mut snapshot) = current else {
            return Ok(Read::Deferred(Trouble::RestlessDatabase));
        };
        // Removing a journal commits, and leaves the main file's fingerprint as it was.
        let fingerprint = if snapshot.has_journal() { 0 } else { fingerprint };
        let size = snapshot.size();
        let whole = snapshot.follows_wal() || snapshot.is_whole()?;
        track.snapshot = Some(snapshot).filter(Snapshot::follows_wal);
        Ok(Read::Version { size, meta: status.meta, fingerprint, whole, partial: false })
    }

    fn open(&self, place: &Place<'_>) -> Result<Snapshot> {
        Ok(snapshot(place.directory, place.name, place.file.try_clone()?, self.layout)?)
    }

    /// Reads the pages that the WAL has changed, those in `changed` included. `None` if it has lost
    /// track of the WAL.
    fn catch_up(
        &mut self,
        place: &Place<'_>,
        mut snapshot: Snapshot,
        mut changed: BTreeSet<u64>,
    ) -> Result<Option<Snapshot>> {
        for _ in 0..MAX_CATCH_UPS {
            if snapshot.refresh(place.wal()?, &mut changed)? == Continuity::Broken {
                break;
            }
            let pages = Vec::from_iter(std::mem::take(&mut changed));
            for run in pages.chunk_by(|page, next| page + 1 == *next) {
                self.compare(&mut snapshot, run[0]..run[0] + run.len() as u64)?;
            }
            if !snapshot.is_exposed() {
                let end = self.layout.blocks_in(snapshot.size());
                self.compare_from(&mut snapshot, end)?;
                return Ok(Some(snapshot));
            }
        }
        Ok(None)
    }

    fn every_page(&mut self, place: &Place<'_>) -> Result<Option<Snapshot>> {
        let mut effort = Effort::new(&self.store.shared);
        let mut previous = None;
        loop {
            let before = Status::of(&place.file)?;
            let aged = before.has_aged();
            let mut snapshot = self.open(place)?;
            if snapshot.follows_wal() {
                if let Some(changed) = self.pass_beside_wal(place, &mut snapshot)?
                    && let Some(snapshot) = self.catch_up(place, snapshot, changed)?
                {
                    return Ok(Some(snapshot));
                }
                previous = None;
            } else {
                // With no journal on disk, the main file is all that there is of a commit under way.
                let unjournaled = snapshot.is_locked_for_writing()?
                    && place.directory.status(&companion(place.name, JOURNAL))?.is_none()
                    && place.wal()?.is_none();
                if unjournaled {
                    // A transaction that waited for more of an upload would seem to have ended.
                    self.store.shared.gate.uploads.release(Instant::now());
                }
                let changed = self.compare_from(&mut snapshot, 0)?;
                let still = aged && Status::of(&place.file)?.fingerprint == before.fingerprint;
                let agreed = previous.replace(snapshot.size()) == Some(snapshot.size()) && !changed;
                if (still || agreed) && !snapshot.is_overtaken() {
                    // In exclusive locking mode the lock is never released, so stillness must do.
                    let rested = before.age().is_none_or(|age| age > LOCKED_STILLNESS);
                    if !unjournaled || (still && rested && !effort.is_freezing()) {
                        return Ok(Some(snapshot));
                    }
                    effort.thaw();
                }
            }
            if !effort.persist() {
                return Ok(None);
            }
        }
    }

    /// Returns the pages that changed during the pass, or `None` if it has lost track of the WAL.
    fn pass_beside_wal(
        &mut self,
        place: &Place<'_>,
        snapshot: &mut Snapshot,
    ) -> Result<Option<BTreeSet<u64>>> {
        let end = self.layout.blocks_in(snapshot.size());
        let stride = STRIDE / self.layout.block_size();
        let mut changed = BTreeSet::new();
        for first in (0..end).step_by(stride as usize) {
            self.compare(snapshot, first..end.min(first + stride))?;
            if snapshot.refresh(place.wal()?, &mut changed)? == Continuity::Broken {
                return Ok(None);
            }
        }
        Ok(Some(changed))
    }
}
