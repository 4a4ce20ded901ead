//! Reads a plain file in a state that it really had.
//!
//! inotify does not say where a file was written, so in general all of it is read. Only large
//! files that are still open get cheaper treatment.

use std::fs::File;
use std::time::Duration;

use understudy_core::Instant;

use super::capture::Read;
use super::reader::{Effort, Reader};
use super::track::Track;
use super::troubles::Trouble;
use crate::directory::{Status, TICK};
use crate::error::Result;
use crate::source::Plain;
use crate::survey::Hint;

/// A file up to this size is always read whole.
pub(super) const SMALL: u64 = 1 << 20;
/// An open file that has grown by more than this is an upload that could not be paced. Replies do
/// not wait for it.
const UPLOAD: u64 = 16 << 20;
/// Each cut takes this much of it.
const PIECE: u64 = 512 << 10;
/// Nor do they wait for an open file above this size that is written in place.
pub(super) const LARGE: u64 = 64 << 20;
/// A file that would not hold still is left alone for this long.
const RESPITE: Duration = Duration::from_secs(30);

/// How a file has been written since the app opened it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Pattern {
    #[default]
    Unknown,
    Appending,
    /// The same, and taken on trust since it was last read whole or reviewed.
    Skimmed,
    InPlace,
}

impl Reader<'_> {
    /// `may_defer` is false for a file that must be shipped together with its journal.
    pub(super) fn plain(
        &mut self,
        file: File,
        status: &Status,
        hint: Hint,
        track: &mut Track,
        may_defer: bool,
    ) -> Result<Read> {
        let (shipped, now) = (self.object.version.size, Instant::now());
        let mut source = Plain::new(file, status, self.layout);
        if may_defer && !hint.thorough && now < track.restless_until {
            return Ok(Read::Deferred(Trouble::Restless));
        }
        if may_defer && !hint.thorough && track.open && status.size > SMALL {
            let appending =
                matches!(track.pattern, Pattern::Appending | Pattern::Skimmed) && !track.suspect;
            let upload = status.size > shipped + UPLOAD && track.pattern != Pattern::InPlace;
            let in_place = track.pattern == Pattern::InPlace && status.size > LARGE;
            if in_place || (upload && now < track.next_piece) {
                return Ok(Read::Deferred(Trouble::Uncovered));
            }
            let grown = status.size > shipped || status.fingerprint == track.fingerprint;
            if (upload || appending) && grown && self.ends_are_intact(&mut source, shipped)? {
                source.size = if upload { shipped + PIECE } else { status.size };
                self.compare_from(&mut source, shipped / self.layout.block_size())?;
                track.fingerprint = status.fingerprint;
                if appending {
                    track.pattern = Pattern::Skimmed;
                }
                let (size, meta) = (source.size, status.meta);
                return Ok(Read::Version {
                    size,
                    meta,
                    fingerprint: 0,
                    whole: false,
                    partial: upload,
                });
            }
        }

        let read = self.whole(&mut source)?;
        match &read {
            Read::Version { size, .. } => {
                let last_block = shipped / self.layout.block_size();
                if *size < shipped || self.first_change.is_some_and(|block| block < last_block) {
                    track.pattern = Pattern::InPlace;
                } else if track.pattern == Pattern::Skimmed
                    || (*size > shipped && last_block > 0 && track.pattern == Pattern::Unknown)
                {
                    track.pattern = Pattern::Appending;
                }
                (track.verified, track.fingerprint) = (now, status.fingerprint);
                track.suspect = false;
            }
            Read::Deferred(_) => track.restless_until = Instant::now() + RESPITE,
        }
        Ok(read)
    }

    /// Whether the first and last blocks of the shipped version are still the same. Stores that
    /// write in place nearly all keep a header or a trailer there.
    fn ends_are_intact(&mut self, source: &mut Plain, shipped: u64) -> Result<bool> {
        let end = self.layout.blocks_in(shipped);
        source.size = shipped;
        Ok(self.matches(source, 0..end.min(4))?
            && self.matches(source, end.saturating_sub(2)..end)?)
    }

    /// Reads until the file's timestamps prove that it held still, or two passes agree. Growth does
    /// not count against them: then the file had just that content when it had that size.
    fn whole(&mut self, source: &mut Plain) -> Result<Read> {
        let mut effort = Effort::new(&self.store.shared);
        if source.size > LARGE && !Status::of(&source.file)?.has_aged() {
            // This is quicker than the second pass that it saves.
            std::thread::sleep(TICK);
        }
        let mut previous = None;
        loop {
            let before = Status::of(&source.file)?;
            let aged = before.has_aged();
            source.size = previous.unwrap_or(before.size);
            let changed = self.compare_from(source, 0)?;
            let after = Status::of(&source.file)?;
            let still =
                aged && source.size == before.size && after.fingerprint == before.fingerprint;
            if still || (previous.is_some() && !changed && after.size >= source.size) {
                let fingerprint = if still { before.fingerprint } else { 0 };
                let (size, meta) = (source.size, before.meta);
                return Ok(Read::Version { size, meta, fingerprint, whole: false, partial: false });
            }
            if !effort.persist() {
                return Ok(Read::Deferred(Trouble::Restless));
            }
            let size = Status::of(&source.file)?.size;
            if size != source.size {
                let from = size.min(std::mem::replace(&mut source.size, size));
                self.compare_from(source, from / self.layout.block_size())?;
            }
            previous = Some(size);
        }
    }
}
