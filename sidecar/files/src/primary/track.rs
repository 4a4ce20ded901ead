//! What the primary keeps in memory between cuts, of the few files that are in use.

use std::time::Duration;

use understudy_core::Instant;
use understudy_sqlite::Snapshot;

use super::Primary;
use super::plain::{LARGE, Pattern};
use crate::blocks::Layout;
use crate::change::{Kind, ObjectId};
use crate::error::Result;
use crate::path::FilePath;
use crate::store::Store;
use crate::survey::Hint;

/// A followed database takes two descriptors. One that has no track is read whole.
const MAX_TRACKS: usize = 384;
/// To gain this much in a second, while replies wait for it, is worth a word in the status.
const FAST: u64 = 32 << 20;

/// What the primary remembers of a database, or of a file that is open for writing.
#[derive(Default)]
pub(super) struct Track {
    pub(super) path: FilePath,
    pub(super) open: bool,
    /// It has changed with no event to say so, as through mmap.
    pub(super) mapped: bool,
    pub(super) pattern: Pattern,
    /// As of the last reading, even one that proved nothing.
    pub(super) fingerprint: u64,
    /// When it was last read whole, or reviewed.
    pub(super) verified: Instant,
    /// A review has found it different, and it has not been read whole since.
    pub(super) suspect: bool,
    /// What it has gained while replies waited, in the second that ends then.
    gained: (u64, Instant),
    pub(super) restless_until: Instant,
    /// No more of an upload is sent before then.
    pub(super) next_piece: Instant,
    pub(super) snapshot: Option<Snapshot>,
    /// The last reading needed only what the WAL had gained.
    pub(super) followed: bool,
    pub(super) used: Instant,
}

impl Track {
    pub(super) fn follows(&self, path: &FilePath) -> bool {
        self.followed && self.path == *path
    }

    /// Counts `bytes` that replies have waited for. Returns whether the file now grows fast.
    pub(super) fn gain(&mut self, bytes: u64, now: Instant) -> bool {
        if now >= self.gained.1 {
            self.gained = (0, now + Duration::from_secs(1));
        }
        self.gained.0 += bytes;
        self.gained.0 > FAST
    }
}

impl Primary {
    pub(super) fn remember(&mut self, id: ObjectId, track: Track) {
        if self.tracks.len() >= MAX_TRACKS
            && let Some((&oldest, _)) = self.tracks.iter().min_by_key(|(_, track)| track.used)
        {
            self.tracks.remove(&oldest);
        }
        self.tracks.insert(id, track);
    }

    /// Closes the databases that were deleted.
    pub(super) fn forget_dropped(&mut self, store: &mut Store, dropped: &[ObjectId]) {
        for track in dropped.iter().filter_map(|id| self.tracks.remove(id)) {
            store.survey.databases.remove(&track.path);
        }
    }

    /// Stores to a mapped page that is already dirty move no timestamp, so only reading finds them.
    pub(crate) fn recheck_open_files(&mut self, store: &mut Store) -> Result {
        for (id, track) in self.tracks.iter().filter(|(_, track)| track.open || track.mapped) {
            let version = store.index.object(Some(*id))?.map(|object| object.version);
            if version.is_some_and(|it| it.kind == Kind::File(Layout::Plain) && it.size <= LARGE) {
                store.survey.note(track.path.clone(), Hint { written: true, ..Hint::default() });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_grows_fast_by_what_it_gains_in_one_second_and_not_in_all() {
        let is_ever_fast = |bytes| {
            let (mut track, at) = (Track::default(), |tenth| Duration::from_millis(100) * tenth);
            (0..100).any(|tenth| track.gain(bytes, Instant::ZERO + at(tenth)))
        };
        assert_eq!([FAST / 11, FAST / 9].map(is_ever_fast), [false, true]);
    }
}
