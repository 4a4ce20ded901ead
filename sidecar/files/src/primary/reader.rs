//! Compares a file with the hashes of its last version, and collects the blocks that differ.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use understudy_core::{Instant, Term};

use crate::Frozen;
use crate::blocks::{Hash, Layout, Run, SPAN_BYTES};
use crate::change::Content;
use crate::error::Result;
use crate::index::Object;
use crate::report::Copy;
use crate::shared::{Shared, lock};
use crate::source::Source;
use crate::store::Store;
use crate::transfer::Parcel;

/// Changes to one file that are larger than this travel as a parcel instead of in the log.
/// A parcel takes several more syncs, which a reply beside a growing file would have to wait for.
const INLINE_BYTES: usize = 3 << 20;

/// A file gets this long, and this many passes, to hold still before the app is frozen for it.
const PATIENCE: Duration = Duration::from_millis(50);
const FREE_PASSES: u32 = 3;
const MAX_FREEZES: u32 = 3;
/// If freezing does not help either, the primary gives up after this long.
const DESPAIR: Duration = Duration::from_secs(1);

pub(super) struct Reader<'a> {
    pub(super) store: &'a Store,
    pub(super) object: &'a mut Object,
    pub(super) layout: Layout,
    /// The lowest block that has differed.
    pub(super) first_change: Option<u64>,
    pub(super) bytes_read: u64,
    /// `None` if nobody is to hear of the changes.
    term: Option<Term>,
    runs: Vec<Run>,
    /// The sum of the hashes of `runs`.
    hashes: Hash,
    weight: usize,
    parcel: Option<Parcel>,
    buffer: Vec<u8>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        store: &'a Store,
        object: &'a mut Object,
        layout: Layout,
        term: Option<Term>,
    ) -> Self {
        let (runs, buffer) = (Vec::new(), Vec::new());
        Self {
            store,
            object,
            layout,
            first_change: None,
            bytes_read: 0,
            term,
            runs,
            hashes: 0,
            weight: 0,
            parcel: None,
            buffer,
        }
    }

    /// Returns whether any of `blocks` differed.
    pub(super) fn compare(&mut self, source: &mut impl Source, blocks: Range<u64>) -> Result<bool> {
        let mut changed = false;
        for span in self.layout.spans(blocks) {
            let (data, hashes) = source.span(self.layout, span.clone(), &mut self.buffer)?;
            self.bytes_read += data.len() as u64;
            let old = self.store.index.replace_hashes(self.object, span.start, &hashes)?;
            let Some(at) = old.iter().zip(&hashes).position(|(old, new)| old != new) else {
                continue;
            };
            let block = span.start + at as u64;
            (changed, self.first_change) =
                (true, Some(self.first_change.map_or(block, |it| it.min(block))));
            if let Some(term) = self.term {
                let runs = self.layout.differences(span.start, &old, &hashes, data);
                let new = old.iter().zip(&hashes).filter(|(old, new)| old != new).map(|it| *it.1);
                self.hashes = new.fold(self.hashes, Hash::wrapping_add);
                let copy = Copy { done: span.end * self.layout.block_size(), total: source.size() };
                self.load(term, runs, copy);
            }
        }
        Ok(changed)
    }

    /// Compares from `block` to the end of the file, or of its last version if that was longer.
    pub(super) fn compare_from(&mut self, source: &mut impl Source, block: u64) -> Result<bool> {
        let end = self.layout.blocks_in(source.size()).max(self.extent()?);
        self.compare(source, block..end)
    }

    pub(super) fn extent(&self) -> Result<u64> {
        if self.object.held == 0 { Ok(0) } else { self.store.index.extent(self.object.id) }
    }

    /// Whether `blocks` are as they were. Nothing is recorded.
    pub(super) fn matches(&mut self, source: &mut impl Source, blocks: Range<u64>) -> Result<bool> {
        for span in self.layout.spans(blocks) {
            let (_, hashes) = source.span(self.layout, span.clone(), &mut self.buffer)?;
            if hashes != self.store.index.hashes(self.object.id, span)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn load(&mut self, term: Term, runs: Vec<Run>, copy: Copy) {
        let shared = &self.store.shared;
        let weight = runs.iter().map(Run::weight).sum::<usize>();
        shared.metrics.shipped_bytes.inc_by(weight as u64);
        self.weight += weight;
        self.runs.extend(runs);
        if self.weight > if self.parcel.is_some() { SPAN_BYTES } else { INLINE_BYTES } {
            let (root, layout) = (self.object.version.root, self.layout);
            let parcel = self.parcel.get_or_insert_with(|| Parcel::new(shared, root, term, layout));
            parcel.send(shared, std::mem::take(&mut self.runs), std::mem::take(&mut self.hashes));
            self.weight = 0;
            lock(&shared.report).copy = Some(copy);
        }
    }

    /// Returns once the replicas have any parcel on disk.
    pub(super) fn finish(self) -> Content {
        let shared = &self.store.shared;
        shared.metrics.read_bytes.inc_by(self.bytes_read);
        let Some(mut parcel) = self.parcel else { return Content::Inline(self.runs) };
        parcel.send(shared, self.runs, self.hashes);
        Content::Parcel(parcel.seal(shared))
    }
}

/// How hard the primary has tried to catch one file holding still.
pub(super) struct Effort<'a> {
    shared: &'a Shared,
    /// When the first pass had failed.
    since: Option<Instant>,
    passes: u32,
    frozen: Option<(Freeze, u32)>,
    freezes: u32,
}

impl<'a> Effort<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        Self { shared, since: None, passes: 0, frozen: None, freezes: 0 }
    }

    pub(super) fn is_freezing(&self) -> bool {
        self.frozen.is_some()
    }

    /// Lets the app go on, because it was frozen at a bad moment.
    pub(super) fn thaw(&mut self) {
        self.frozen = None;
    }

    /// A pass has failed. Returns whether to make another.
    ///
    /// Writers that wait for held replies soon stop by themselves. Others are frozen, which unlike
    /// a lock cannot make a write fail.
    pub(super) fn persist(&mut self) -> bool {
        let since = *self.since.get_or_insert_with(Instant::now);
        self.passes += 1;
        if let Some((_, at)) = &self.frozen {
            if self.passes < at + FREE_PASSES {
                return true;
            }
            self.frozen = None;
        }
        if self.passes < FREE_PASSES {
            return true;
        }
        let spent = Instant::now() - since;
        if spent > PATIENCE * (self.freezes + 1) && self.freezes < MAX_FREEZES {
            self.frozen = freeze(self.shared).map(|frozen| (frozen, self.passes));
            self.freezes += 1;
            return true;
        }
        std::thread::sleep(Duration::from_micros(200));
        spent < DESPAIR
    }
}

/// The app runs again when the last of these is dropped.
pub(super) type Freeze = Arc<Mutex<Frozen>>;

pub(super) fn freeze(shared: &Shared) -> Option<Freeze> {
    let mut current = lock(&shared.frozen);
    if let Some(frozen) = current.upgrade() {
        return Some(frozen);
    }
    let frozen = Arc::new(Mutex::new(shared.runtime.block_on(shared.app.freeze())?));
    *current = Arc::downgrade(&frozen);
    shared.metrics.freezes.inc();
    Some(frozen)
}
