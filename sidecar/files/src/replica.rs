//! A replica's side: applies cuts to what it has staged, and decides when to publish.

mod audit;
mod fill;
mod intend;
mod publish;
mod stage;

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use bytes::Bytes;
use understudy_core::Instant;
use understudy_log::Entry;

use self::fill::Fill;
pub(crate) use self::fill::write_manifest;
pub(crate) use self::intend::{Occasion, publish};
pub(crate) use self::publish::carry_out;
use crate::blocks::{Run, sum};
use crate::change::{Change, Content, Kind, Part, Position, Stamp};
use crate::error::Result;
use crate::index::{Index, Name, Object, Stage};
use crate::path::FilePath;
use crate::records;
use crate::store::Store;
use crate::transfer::{Need, discard_parcels};

/// Local changes are looked into after this long, unless a publication needs to know sooner.
const AUDIT_DELAY: Duration = Duration::from_millis(500);
/// A busy database is published in batches that take about one part in this many of the time.
const DATABASE_SHARE: u32 = 20;
const MAX_DATABASE_LAG: Duration = Duration::from_secs(1);

pub(crate) struct Replica {
    /// The first entries of a cut that has more to come.
    spool: Option<Spool>,
    /// The end of the last cut that the log has delivered, applied or not.
    pub(crate) delivered: Position,
    /// After a crash, staged files may hold blocks from cuts that the index has forgotten. They are
    /// right again once those cuts have been applied again.
    pub(crate) tainted: bool,
    /// Where the primary was when this member connected to it.
    pub(crate) horizon: Option<Position>,
    fill: Fill,
    publish_at: Instant,
    rested_at: Instant,
    audit_at: Instant,
}

struct Spool {
    file: File,
    stamp: Stamp,
    parts: u32,
}

impl Replica {
    pub(crate) fn new(tainted: bool) -> Self {
        Self {
            spool: None,
            delivered: Position::default(),
            tainted,
            horizon: None,
            fill: Fill::default(),
            publish_at: Instant::ZERO,
            rested_at: Instant::ZERO,
            audit_at: Instant::NEVER,
        }
    }

    pub(crate) fn is_between_cuts(&self) -> bool {
        self.spool.is_none()
    }

    pub(crate) fn need(&self, store: &Store) -> Result<Need> {
        Ok(if store.state.adrift || store.state.lineage.head().is_none() {
            Need::Manifest
        } else if store.index.is_complete()? {
            Need::Nothing
        } else {
            Need::Content
        })
    }

    pub(crate) fn next_wake(&self, store: &Store) -> Instant {
        if store.is_sovereign() {
            return Instant::NEVER;
        }
        self.audit_at.min(self.publish_at).min(store.survey.next_wake())
    }

    pub(crate) fn step(&mut self, store: &mut Store) -> Result {
        if store.is_sovereign() {
            return Ok(());
        }
        let now = Instant::now();
        store.survey.drain(&store.tree)?;
        store.survey.patrol(&store.tree, &store.index, now)?;
        if !store.survey.found.is_empty() {
            self.audit_at = self.audit_at.min(now + AUDIT_DELAY);
        }
        if self.tainted && self.horizon.is_some_and(|horizon| store.state.covers >= horizon) {
            (self.tainted, self.publish_at) = (false, now);
        }
        if now >= self.audit_at.min(self.publish_at) || store.survey.is_behind() {
            self.audit(store)?;
        }
        if now >= self.publish_at {
            self.publish_at = Instant::NEVER;
            // While anything is missing, the old files are at least consistent with each other.
            if !self.tainted && self.need(store)? == Need::Nothing {
                let postponed = intend::publish(store, Occasion::Due)?;
                let done = Instant::now();
                self.rested_at = done + ((done - now) * DATABASE_SHARE).min(MAX_DATABASE_LAG);
                if postponed {
                    self.publish_at = self.rested_at;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn audit(&mut self, store: &mut Store) -> Result {
        self.audit_at = Instant::NEVER;
        if audit::finish(store)? {
            self.publish_at = Instant::ZERO;
        }
        Ok(())
    }

    /// Another member has led since this one did, so from now on its files follow its index.
    fn resign(&mut self, store: &mut Store) -> Result {
        if let Some(led) = store.state.led.take() {
            // The app need not have synced what this member now answers for.
            store.state.unsynced = Some(led);
            store.sync_in_background();
            self.audit(store)?;
        }
        Ok(())
    }

    pub(crate) fn apply(&mut self, store: &mut Store, entry: &Entry) -> Result {
        let (part, changes) = Part::decode(&entry.data)?;
        let position = (entry.epoch.term, entry.index);
        if part.last {
            self.delivered = position;
        }
        if position <= store.state.covers || store.state.lineage.includes(part.stamp) {
            discard_parcels(store, &part.parcels);
            return Ok(());
        }
        let own = store.state.led.as_ref().is_some_and(|led| led.reign == part.stamp.reign);
        if !own {
            self.resign(store)?;
        }
        let spool = self.spool.take().filter(|spool| spool.stamp == part.stamp);
        let follows = part.parent.is_some()
            && part.parent == store.state.lineage.head()
            && part.number == spool.as_ref().map_or(0, |spool| spool.parts);
        if !follows || store.state.adrift {
            discard_parcels(store, &part.parcels);
            return self.drift(store);
        }
        if !part.last {
            let file = spool
                .map_or_else(|| tempfile::tempfile_in(&store.shared.directory), |it| Ok(it.file));
            let mut spool = Spool { file: file?, stamp: part.stamp, parts: part.number + 1 };
            records::append_encoded(&mut spool.file, changes)?;
            self.spool = Some(spool);
            return if own { Ok(()) } else { stage_new_files(store, changes) };
        }

        let earlier = spool.map(|spool| records::read(spool.file)).transpose()?;
        for changes in earlier.into_iter().flatten().chain([Change::decode_all(changes)]) {
            let changes: Vec<Change> = changes?;
            changes.into_iter().try_for_each(|change| self.change(store, change, own))?;
        }
        store.sweep()?;
        store.state.lineage.advance(part.stamp);
        store.state.covers = position;
        if part.stamp.cut == 0 {
            crate::transfer::discard_parcels_before(store, entry.epoch.term)?;
            store.checkpoint()?;
        }
        Ok(())
    }

    /// The primary has replaced this member's log, so cuts are missing from it.
    pub(crate) fn supersede(&mut self, store: &mut Store) -> Result {
        self.resign(store)?;
        self.drift(store)
    }

    fn drift(&mut self, store: &mut Store) -> Result {
        self.spool = None;
        if std::mem::replace(&mut store.state.adrift, true) { Ok(()) } else { store.checkpoint() }
    }

    /// The changes of its `own` reign are already on a former primary's disk, so they only bring its
    /// index up to date.
    fn change(&mut self, store: &mut Store, change: Change, own: bool) -> Result {
        let stage = if own { Stage::Current } else { Stage::Pending };
        match change {
            Change::Write { id, version, content, settled } => {
                let known = store.index.object(Some(id))?;
                let is_new = known.is_none();
                let mut object = known.unwrap_or_else(|| Object::new(id, version.clone()));
                let was_missing = object.is_missing();
                let staged_early = object.staged
                    && object.version == version
                    && !(was_missing || self.tainted)
                    && matches!(content, Content::Inline(_));
                if own {
                    object.version = version;
                    recall(store, &mut object, content)?;
                } else if !staged_early {
                    stage::write(store, &mut object, version, content, self.fill.fresh_blocks(id))?;
                }
                if own || !staged_early {
                    store.index.put(&object)?;
                }
                if !is_new {
                    store.index.mark_names(id, stage, settled)?;
                }
                if settled || was_missing {
                    self.publish_at = self.publish_at.min(self.rested_at);
                }
            }
            Change::Name { path, id, settled } => {
                store.tree.owner(&path).ok_or(crate::Error::UnknownPath)?;
                let mut name = Name { settled, stage, ..store.index.name(&path)? };
                if name.object.is_some()
                    && store
                        .index
                        .object(Some(id))?
                        .is_some_and(|it| it.version.kind != Kind::Directory)
                {
                    clear_below(&store.index, &path, own)?;
                }
                if own {
                    (name.shown, name.fingerprint) = (Some(id), 0);
                }
                store.index.repoint(&mut name, Some(id))?;
                if settled {
                    self.publish_at = self.publish_at.min(self.rested_at);
                }
            }
            Change::Remove(path) => {
                let mut name = Name { settled: false, stage, ..store.index.name(&path)? };
                name.shown.take_if(|_| own);
                clear_below(&store.index, &path, own)?;
                store.index.repoint(&mut name, None)?;
            }
            Change::Settle(path) => {
                store.index.settle(&path)?;
                store.index.settle_removals_below(&path)?;
                self.publish_at = Instant::ZERO;
            }
            Change::SettleRemovals => {
                store.index.settle_removals_below(&FilePath::default())?;
                self.publish_at = Instant::ZERO;
            }
        }
        Ok(())
    }

    /// The log is about to drop its entries, so an unfinished cut goes into its snapshot.
    pub(crate) fn save(&mut self, store: &Store) -> Result<impl Read + Send + use<>> {
        let unfinished = self.spool.as_ref().map(|spool| (spool.stamp, spool.parts));
        let mut head = Vec::new();
        records::append(&mut head, &(self.delivered.max(store.state.covers), unfinished))?;
        // A descriptor of its own, so that the spool's position stays at the end.
        let reopen = |spool: &Spool| File::open(crate::directory::handle_path(&spool.file));
        let rest: Box<dyn Read + Send> = match &self.spool {
            Some(spool) => Box::new(reopen(spool)?),
            None => Box::new(io::empty()),
        };
        Ok(io::Cursor::new(Bytes::from(head)).chain(rest))
    }

    /// `saved` is a copy of what this member once saved.
    pub(crate) fn restore(&mut self, store: &mut Store, mut saved: File) -> Result {
        saved.rewind()?;
        let (delivered, unfinished): (Position, Option<(Stamp, u32)>) =
            records::read_one(&mut saved)?;
        self.delivered = delivered;
        if delivered > store.state.covers {
            return self.drift(store);
        }
        if let Some((stamp, parts)) = unfinished {
            let mut file = tempfile::tempfile_in(&store.shared.directory)?;
            io::copy(&mut saved, &mut file).and_then(|_| file.flush())?;
            self.spool = Some(Spool { file, stamp, parts });
        }
        Ok(())
    }
}

/// Does the slowest part of a long cut while the primary is still reading the rest. Until the cut
/// ends these files have no names, so they change nothing, and are swept away if it never does.
fn stage_new_files(store: &mut Store, changes: &[u8]) -> Result {
    for change in Change::decode_all(changes)? {
        let Change::Write { id, version, content: Content::Inline(runs), .. } = change else {
            continue;
        };
        let Some(layout) = version.layout() else { continue };
        let add = |digest, run: &Run| sum(digest, &layout.hashes(run.blocks(), &run.data));
        // Otherwise it is an edit, perhaps of a file that this cut has brought as a parcel.
        let is_whole = runs.iter().fold(0, add) == version.digest;
        if is_whole && store.index.object(Some(id))?.is_none() {
            let mut object = Object::new(id, version.clone());
            stage::write(store, &mut object, version, Content::Inline(runs), None)?;
            store.index.put(&object)?;
            store.index.orphan(id)?;
        }
    }
    Ok(())
}

fn clear_below(index: &Index, path: &FilePath, own: bool) -> Result {
    if own { index.forget_below(path) } else { index.retire_below(path) }
}

/// Records the hashes of what a former primary shipped after its last checkpoint.
fn recall(store: &mut Store, object: &mut Object, content: Content) -> Result {
    if let (Some(layout), Content::Inline(runs)) = (object.version.layout(), content) {
        for run in runs {
            store.index.replace_hashes(
                object,
                run.first,
                &layout.hashes(run.blocks(), &run.data),
            )?;
        }
    }
    // With a parcel, the hashes are lost and nobody can build on this member's last cut.
    store.state.adrift |= object.is_missing();
    (object.version.digest, object.base) = (object.held, Some(object.held));
    object.seen = object.seen.map(|(identity, _)| (identity, 0));
    store.index.set_fingerprint(object.id, 0)
}
