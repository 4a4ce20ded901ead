//! Turns changes into log entries.

use understudy_core::Term;
use understudy_log::{Index, Lane};

use crate::change::{Change, Content, Part, Stamp};
use crate::error::Result;
use crate::store::Store;

/// An entry ends once it is this large, so that it delays the log's other writers but little.
const ENTRY_BYTES: usize = 256 << 10;

pub(crate) struct Outbox {
    pub(super) term: Term,
    /// The entry that ends the last cut.
    pub(crate) last: Index,
    /// The start of the next entry. `None` while a member only takes stock of its own files.
    part: Option<Part>,
    changes: Vec<Change>,
    bytes: usize,
}

impl Outbox {
    pub(crate) fn silent() -> Self {
        Self { term: Term::default(), last: 0, part: None, changes: Vec::new(), bytes: 0 }
    }

    /// Appends the empty cut with which a reign begins.
    pub(crate) fn begin(
        store: &mut Store,
        term: Term,
        reign: u64,
        parent: Option<Stamp>,
    ) -> Result<Self> {
        let stamp = Stamp { reign, cut: 0 };
        let part = Part { stamp, parent, number: 0, last: false, parcels: Vec::new() };
        let mut outbox = Self { term, part: Some(part), ..Self::silent() };
        outbox.end_cut(store)?;
        Ok(outbox)
    }

    pub(super) fn is_silent(&self) -> bool {
        self.part.is_none()
    }

    /// The cut that is under way, if the index already has some of it.
    pub(crate) fn unfinished(&self) -> Option<Stamp> {
        self.part
            .as_ref()
            .filter(|part| part.number > 0 || !self.changes.is_empty())
            .map(|it| it.stamp)
    }

    pub(super) fn push(&mut self, store: &Store, change: Change) -> Result {
        if self.bytes >= ENTRY_BYTES || self.changes.len() == Change::MAX_IN_ENTRY {
            self.append(store, false)?;
        }
        let Some(part) = &mut self.part else { return Ok(()) };
        self.bytes += 100
            + match &change {
                Change::Write { content: Content::Inline(runs), .. } => {
                    runs.iter().map(|run| run.weight()).sum()
                }
                Change::Write { content: Content::Parcel(parcel), .. } => {
                    part.parcels.push(*parcel);
                    0
                }
                Change::Name { path, .. } | Change::Remove(path) | Change::Settle(path) => {
                    path.as_bytes().len()
                }
                Change::SettleRemovals => 0,
            };
        if let Change::Write { version, .. } = &change
            && let crate::change::Kind::Symlink(target) = &version.kind
        {
            self.bytes += target.len();
        }
        self.changes.push(change);
        Ok(())
    }

    pub(super) fn finish(&mut self, store: &mut Store) -> Result {
        if self.unfinished().is_some() { self.end_cut(store) } else { Ok(()) }
    }

    fn end_cut(&mut self, store: &mut Store) -> Result {
        let large = self.append(store, true)?;
        let Some(part) = &mut self.part else { return Ok(()) };
        store.state.lineage.advance(part.stamp);
        store.state.covers = (self.term, self.last);
        store.shared.metrics.cuts.inc();
        (part.parent, part.number) = (Some(part.stamp), 0);
        part.stamp.cut += 1;
        // The log cannot bring a parcel's hashes back after a crash.
        if large { store.checkpoint() } else { Ok(()) }
    }

    /// Returns whether the cut is large enough to have had a parcel.
    fn append(&mut self, store: &Store, last: bool) -> Result<bool> {
        let Some(part) = &mut self.part else { return Ok(false) };
        part.last = last;
        let (entry, shared) = (part.encode(&self.changes, self.bytes)?, &store.shared);
        let index = shared.runtime.block_on(shared.log.append(self.term, Lane::Files, entry))?;
        let large = part.number > 0 || !part.parcels.is_empty();
        (part.number, self.bytes) = (part.number + 1, 0);
        part.parcels.clear();
        self.changes.clear();
        if last {
            self.last = index;
        }
        Ok(large)
    }
}
