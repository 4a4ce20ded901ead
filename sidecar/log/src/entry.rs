use bytes::Bytes;
use serde::{Deserialize, Serialize};
use understudy_core::Term;

/// A place in the log. The first entry is 1, so 0 means "before everything".
pub type Index = u64;

/// The most data that one entry carries.
pub const MAX_ENTRY_BYTES: usize = 4 << 20;

/// Entries are written, sent and applied in batches that end once they reach this size.
pub(crate) const BATCH_BYTES: usize = 256 << 10;

/// Which state machine an entry is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    Sessions,
    Files,
}

/// One primary's spell of writing.
///
/// The term alone would not do: a group that starts a new history can repeat a term which an
/// absent member knows with other entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    pub term: Term,
    pub nonce: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub index: Index,
    pub epoch: Epoch,
    /// `None` in the empty entry that opens a term.
    pub lane: Option<Lane>,
    pub data: Bytes,
}

impl Entry {
    /// About what it takes in memory, and more than it takes on disk or on the wire.
    pub(crate) fn weight(&self) -> usize {
        size_of::<Self>() + self.data.len()
    }
}

/// The leading `entries` that make up one batch.
pub(crate) fn batch(entries: impl Iterator<Item = Entry>) -> Vec<Entry> {
    let mut bytes = 0;
    entries
        .take_while(|entry| {
            let fits = bytes < BATCH_BYTES;
            bytes += entry.weight();
            fits
        })
        .collect()
}
