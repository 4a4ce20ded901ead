//! Whether this member may acknowledge entries, and whether it may lead.

use std::collections::BTreeMap;

use understudy_log::{Condition, Index};

use crate::change::Position;

#[derive(Default)]
pub(crate) struct Fitness {
    /// It lacks files that the log names.
    pub(crate) lacking: bool,
    pub(crate) impaired: bool,
    pub(crate) digest: Option<u64>,
    /// What the index covered at its last checkpoint.
    pub(crate) durable: Position,
    /// Entries that may turn out to need content which is not here, until they are applied. Each
    /// maps to the first entry that must not be acknowledged meanwhile.
    pub(crate) doubts: BTreeMap<Index, Index>,
}

impl Fitness {
    pub(crate) fn condition(&self) -> Condition {
        let lacks_from = if self.lacking { Some(1) } else { self.doubts.values().min().copied() };
        Condition { lacks_from, digest: self.digest, impaired: self.impaired }
    }
}
