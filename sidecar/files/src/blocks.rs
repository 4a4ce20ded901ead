//! Content as numbered blocks, each with a hash.
//!
//! A file's digest is the sum of its blocks' hashes, so a change costs only the blocks that it
//! touches. A block of zeros hashes to zero, like a hole or anything past the end.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

pub(crate) type Hash = u128;

/// Blocks are read, compared and sent in spans of at most this many, and this many bytes.
pub(crate) const SPAN_BLOCKS: u64 = 64;
pub(crate) const SPAN_BYTES: usize = 256 << 10;

static ZEROS: [u8; 65536] = [0; 65536];

pub(crate) fn hash(bytes: &[u8], seed: u64) -> Hash {
    XxHash3_128::oneshot_with_seed(seed, bytes)
}

/// A short hash that is never zero.
pub(crate) fn mix(words: &[u64]) -> u64 {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    hash(&bytes, 0) as u64 | 1
}

pub(crate) fn sum(start: Hash, hashes: &[Hash]) -> Hash {
    hashes.iter().fold(start, |sum, hash| sum.wrapping_add(*hash))
}

/// How a file is cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Layout {
    Plain,
    /// A SQLite database with its journal, whose blocks are its pages.
    Database {
        page_size: u32,
    },
}

/// Consecutive blocks within one span. What `data` leaves over is zeros.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) first: u64,
    pub(crate) count: u8,
    pub(crate) data: Bytes,
}

impl Run {
    pub(crate) fn zeros(blocks: Range<u64>) -> Self {
        Self { first: blocks.start, count: (blocks.end - blocks.start) as u8, data: Bytes::new() }
    }

    pub(crate) fn blocks(&self) -> Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    /// About what it takes in a message.
    pub(crate) fn weight(&self) -> usize {
        self.data.len() + 16
    }
}

impl Layout {
    pub(crate) fn is_database(self) -> bool {
        self != Self::Plain
    }

    pub(crate) fn block_size(self) -> u64 {
        match self {
            Self::Plain => 4096,
            Self::Database { page_size } => page_size.into(),
        }
    }

    pub(crate) fn blocks_in(self, size: u64) -> u64 {
        size.div_ceil(self.block_size())
    }

    /// Cuts `blocks` at the borders between spans.
    pub(crate) fn spans(self, mut blocks: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let width = SPAN_BLOCKS.min(SPAN_BYTES as u64 / self.block_size());
        std::iter::from_fn(move || {
            let span = blocks.start..blocks.end.min((blocks.start / width + 1) * width);
            blocks.start = span.end;
            (!span.is_empty()).then_some(span)
        })
    }

    /// The part of `data`, which begins a span, that lies in these of its blocks.
    pub(crate) fn slice(self, data: &[u8], blocks: Range<usize>) -> &[u8] {
        let offset = |block: usize| data.len().min(block * self.block_size() as usize);
        &data[offset(blocks.start)..offset(blocks.end)]
    }

    pub(crate) fn hashes(self, span: Range<u64>, data: &[u8]) -> Vec<Hash> {
        let hash_block = |(at, number): (usize, u64)| {
            let block = self.slice(data, at..at + 1);
            if number > 0 || !self.is_database() {
                return hash_trimmed(block, number);
            }
            let mut page = block.to_vec();
            understudy_sqlite::mask_counters(&mut page);
            hash_trimmed(&page, number)
        };
        span.enumerate().map(hash_block).collect()
    }

    /// The runs that turn a span with the hashes `old` into `data`, which has the hashes `new`.
    pub(crate) fn differences(
        self,
        first: u64,
        old: &[Hash],
        new: &[Hash],
        data: &[u8],
    ) -> Vec<Run> {
        let class =
            |at: &usize| (old.get(*at).copied().unwrap_or(0) != new[*at]).then(|| new[*at] == 0);
        let blocks: Vec<usize> = (0..new.len()).collect();
        let groups = blocks.chunk_by(|a, b| class(a) == class(b));
        let runs = groups.filter_map(|group| {
            let within = group[0]..group[0] + group.len();
            let data = if class(&group[0])? { &[] } else { self.slice(data, within) };
            let (first, count) = (first + group[0] as u64, group.len() as u8);
            Some(Run { first, count, data: Bytes::copy_from_slice(data) })
        });
        runs.collect()
    }

    /// What is left of `run` when `blocks` are taken out.
    pub(crate) fn without(self, run: Run, blocks: &BTreeSet<u64>) -> Vec<Run> {
        if blocks.range(run.blocks()).next().is_none() {
            return vec![run];
        }
        let others = run.blocks().enumerate().filter(|(_, block)| !blocks.contains(block));
        let data = |at| run.data.slice_ref(self.slice(&run.data, at..at + 1));
        others.map(|(at, first)| Run { first, count: 1, data: data(at) }).collect()
    }

    /// Writes `run` at its place, with a hole for its zeros.
    pub(crate) fn write(self, file: &File, run: &Run) -> io::Result<()> {
        let start = run.first * self.block_size();
        file.write_all_at(&run.data, start)?;
        let zeros = start + run.data.len() as u64..run.blocks().end * self.block_size();
        if zeros.is_empty() {
            return Ok(());
        }
        let zeros = zeros.start..zeros.end.min(file.metadata()?.len());
        if zeros.is_empty() {
            return Ok(());
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match fallocate(file, punch, zeros.start, zeros.end - zeros.start) {
            Err(Errno::OPNOTSUPP) => {
                file.write_all_at(&vec![0; (zeros.end - zeros.start) as usize], zeros.start)
            }
            other => Ok(other?),
        }
    }
}

/// Trailing zeros do not count, so a block keeps its hash when the file grows by a hole.
fn hash_trimmed(block: &[u8], number: u64) -> Hash {
    if block == &ZEROS[..block.len()] {
        return 0;
    }
    let length = block.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    hash(&block[..length], number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changed_blocks_are_sent_and_zeros_carry_no_data() {
        let old = [[1; 4096], [2; 4096], [3; 4096], [4; 4096]].concat();
        let new = [&[1; 4096][..], &[9; 4096], &[0; 4096], &[4; 10]].concat();
        let hashes = |data| Layout::Plain.hashes(64..68, data);
        let runs = Layout::Plain.differences(64, &hashes(&old), &hashes(&new), &new);
        let shapes: Vec<_> = runs.iter().map(|run| (run.blocks(), run.data.len())).collect();
        assert_eq!(shapes, [(65..66, 4096), (66..67, 0), (67..68, 10)]);
    }

    #[test]
    fn swapping_two_blocks_changes_the_digest() {
        let digest = |a, b| sum(0, &Layout::Plain.hashes(0..2, &[[a; 4096], [b; 4096]].concat()));
        assert_ne!(digest(1, 2), digest(2, 1));
    }
}
