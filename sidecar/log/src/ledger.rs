use std::collections::VecDeque;

use crate::entry::batch;
use crate::history::History;
use crate::{Entry, Index};

/// Applied entries stay in memory up to this size, for followers that are a little behind.
const CACHE_BYTES: usize = 256 << 10;
/// Past this size, even unapplied entries leave memory and are read back from disk.
const SPILL_BYTES: usize = 4 << 20;
/// With this much that cannot leave memory yet, appending waits.
const FULL_BYTES: usize = 8 << 20;

/// How far one member's log has come, with its newest entries.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    history: History,
    tail: VecDeque<Entry>,
    tail_bytes: usize,
    durable: Index,
    /// Known to be committed, though perhaps not yet on this member's disk.
    announced: Index,
}

impl Ledger {
    /// A log that is all on disk.
    pub(crate) fn new(history: History, commit: Index) -> Self {
        Self { durable: history.last(), history, announced: commit, ..Self::default() }
    }

    pub(crate) fn history(&self) -> &History {
        &self.history
    }

    pub(crate) fn last(&self) -> Index {
        self.history.last()
    }

    pub(crate) fn durable(&self) -> Index {
        self.durable
    }

    pub(crate) fn commit(&self) -> Index {
        self.announced.min(self.durable)
    }

    pub(crate) fn has_room(&self) -> bool {
        self.tail_bytes < FULL_BYTES
    }

    pub(crate) fn push(&mut self, entry: Entry) {
        self.history.extend(&entry);
        self.tail_bytes += entry.weight();
        self.tail.push_back(entry);
    }

    pub(crate) fn truncate(&mut self, last: Index) {
        while let Some(entry) = self.tail.pop_back_if(|entry| entry.index > last) {
            self.tail_bytes -= entry.weight();
        }
        self.history = self.history.prefix(last);
        self.durable = self.durable.min(last);
        self.announced = self.announced.min(last);
    }

    pub(crate) fn announce(&mut self, commit: Index) {
        self.announced = self.announced.max(commit.min(self.last()));
    }

    /// A batch that ends in `entry` is on disk. It counts unless it was truncated meanwhile.
    pub(crate) fn stored(&mut self, entry: &Entry) {
        if self.history.contains(entry.epoch, entry.index) {
            self.durable = entry.index;
        }
    }

    /// One batch of the entries `from..=to`, or `None` if they have to be read from disk.
    pub(crate) fn recent(&self, from: Index, to: Index) -> Option<Vec<Entry>> {
        let first = self.last() + 1 - self.tail.len() as Index;
        let skipped = (from.checked_sub(first)? as usize).min(self.tail.len());
        Some(batch(self.tail.range(skipped..).take_while(|entry| entry.index <= to).cloned()))
    }

    /// Lets go of old entries. Those past `spillable` stay, so that they count against the room.
    pub(crate) fn trim(&mut self, applied: Index, spillable: Index) {
        while let Some(entry) = self.tail.pop_front_if(|entry| {
            (entry.index <= applied.min(self.durable) && self.tail_bytes > CACHE_BYTES)
                || (entry.index <= spillable && self.tail_bytes > SPILL_BYTES)
        }) {
            self.tail_bytes -= entry.weight();
        }
    }
}
