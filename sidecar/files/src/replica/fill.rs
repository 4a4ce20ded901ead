//! Fills a member that is new, has missed cuts, or has lost a file.
//!
//! It adopts the primary's list of files, and then fetches the blocks that it lacks while it goes
//! on applying cuts. The primary reads those from files that may be changing, so an object counts
//! as there only when its blocks add up to the digest that the log names.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufWriter, Seek};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use understudy_core::Instant;

use super::stage::{self, open_base};
use super::{Occasion, Replica, audit, intend};
use crate::blocks::Run;
use crate::change::{Content, Lineage, ObjectId, Position, Version};
use crate::error::Result;
use crate::index::{Index, Name, Object, Stage};
use crate::path::FilePath;
use crate::report::Copy;
use crate::shared::lock;
use crate::store::Store;
use crate::transfer::Want;
use crate::{Error, records};

/// One request asks for at most this many objects, and this many blocks.
const BATCH_OBJECTS: u32 = 1024;
const BATCH_BLOCKS: u64 = 16_384;

#[derive(Serialize, Deserialize)]
struct Listed {
    path: FilePath,
    id: ObjectId,
    version: Version,
    settled: bool,
}

#[derive(Default)]
pub(super) struct Fill {
    /// The object and block at which the next request starts.
    cursor: Option<(ObjectId, u64)>,
    /// For each object of the request under way, the blocks that cuts have brought since. What the
    /// primary read of those may be older.
    fresh: HashMap<ObjectId, BTreeSet<u64>>,
    progress: Copy,
}

impl Fill {
    pub(super) fn fresh_blocks(&mut self, id: ObjectId) -> Option<&mut BTreeSet<u64>> {
        self.fresh.get_mut(&id)
    }
}

/// The primary's list of files, as of its last cut.
pub(crate) fn write_manifest(store: &Store) -> Result<File> {
    let mut out = BufWriter::new(tempfile::tempfile_in(&store.shared.directory)?);
    records::append(&mut out, &(&store.state.lineage, store.state.covers))?;
    store.index.each(Index::names_after, |Name { path, object, settled, .. }| {
        let Some(Object { id, version, .. }) = store.index.object(object)? else { return Ok(()) };
        records::append(&mut out, &Listed { path, id, version, settled })
    })?;
    let mut file = out.into_inner().map_err(std::io::Error::from)?;
    file.rewind()?;
    Ok(file)
}

impl Replica {
    pub(crate) fn adopt(&mut self, store: &mut Store, mut manifest: File) -> Result {
        manifest.rewind()?;
        let (lineage, covers): (Lineage, Position) = records::read_one(&mut manifest)?;
        // A member that has something which the primary never had must not lose it.
        let diverged = store.state.lineage.head().is_none_or(|head| !lineage.includes(head));
        self.resign(store)?;
        self.audit(store)?;
        self.verify_staged(store)?;
        if diverged {
            intend::publish(store, Occasion::Promotion)?;
        }

        store.index.unname_all()?;
        for listed in records::read_on(manifest) {
            adopt_name(store, listed?)?;
        }
        store.index.retire_unnamed()?;
        (store.state.lineage, store.state.covers, store.state.adrift) = (lineage, covers, false);
        if diverged {
            set_aside_differences(store)?;
        }
        store.sweep()?;
        store.checkpoint()?;
        (self.spool, self.fill, self.publish_at) = (None, Fill::default(), Instant::ZERO);
        Ok(())
    }

    /// Ends any doubt about the staged files by hashing them.
    pub(crate) fn verify_staged(&mut self, store: &mut Store) -> Result {
        if self.tainted {
            // One sync for all is quicker than one for each.
            store.tree.sync()?;
            each_pending(store, |store, name| match store.index.object(name.object)? {
                Some(mut object) if object.staged => {
                    let base = open_base(store, &object)?;
                    stage::verify(store, &mut object, base)
                }
                _ => Ok(()),
            })?;
            self.tainted = false;
        }
        Ok(())
    }

    /// Empty when every missing object has been asked for once.
    pub(crate) fn next_wants(&mut self, store: &mut Store) -> Result<Vec<Want>> {
        if self.fill.cursor.is_none() {
            // What was fetched before a crash is not in the log, so applying that cannot mend it.
            self.verify_staged(store)?;
            self.fill.progress = Copy { done: 0, total: missing_bytes(&store.index)? };
        }
        let (mut wants, mut budget) = (Vec::new(), BATCH_BLOCKS);
        let (from, resumed_at) = self.fill.cursor.take().unwrap_or((ObjectId(0), 0));
        self.fill.fresh.clear();
        for object in store.index.missing_from(from, BATCH_OBJECTS)? {
            let (id, name) = (object.id, store.index.names_of(object.id)?.pop());
            let (Some(layout), Some(Name { path, .. })) = (object.version.layout(), name) else {
                continue;
            };
            let end = layout.blocks_in(object.version.size);
            let first = if id == from { resumed_at.min(end) } else { 0 };
            let blocks = first..end.min(first + budget);
            let mut have = Vec::new();
            for span in layout.spans(first..blocks.end.min(store.index.extent(id)?)) {
                have.extend(store.index.hashes(id, span)?);
            }
            // A long path weighs on the request as the hashes of some blocks do.
            budget = budget.saturating_sub(blocks.end - first + path.as_bytes().len() as u64 / 16);
            self.fill.cursor =
                Some(if blocks.end < end { (id, blocks.end) } else { (ObjectId(id.0 + 1), 0) });
            self.fill.progress.done += object
                .version
                .size
                .min(blocks.end * layout.block_size())
                .saturating_sub(first * layout.block_size());
            self.fill.fresh.insert(id, BTreeSet::new());
            wants.push(Want { id, path, layout, blocks, have });
            if budget == 0 {
                break;
            }
        }
        lock(&store.shared.report).copy = self.fill.cursor.map(|_| self.fill.progress);
        Ok(wants)
    }

    pub(crate) fn fetched(
        &mut self,
        store: &mut Store,
        blocks: Vec<(ObjectId, Vec<Run>)>,
    ) -> Result {
        for (id, runs) in blocks {
            let object = store.index.object(Some(id))?.filter(Object::is_missing);
            let (Some(mut object), Some(fresh)) = (object, self.fill.fresh.get(&id)) else {
                continue;
            };
            let Some(layout) = object.version.layout() else { continue };
            store
                .shared
                .metrics
                .fetched_bytes
                .inc_by(runs.iter().map(|run| run.weight() as u64).sum());
            let runs: Vec<_> =
                runs.into_iter().flat_map(|run| layout.without(run, fresh)).collect();
            stage::put(store, &mut object, layout, &runs)?;
            store.index.put(&object)?;
            self.publish_at = Instant::ZERO;
        }
        Ok(())
    }

    /// The member is about to acknowledge entries again, so all that it fetched must be durable.
    pub(crate) fn filled(&mut self, store: &mut Store) -> Result {
        self.fill = Fill::default();
        lock(&store.shared.report).copy = None;
        store.checkpoint()
    }
}

fn adopt_name(store: &mut Store, Listed { path, id, version, settled }: Listed) -> Result {
    store.tree.owner(&path).ok_or(Error::UnknownPath)?;
    let mut name = store.index.name(&path)?;
    let mut known = store.index.object(Some(id))?;
    // Another history knows the same file by another id.
    if known.is_none()
        && let Some(shown) = store.index.object(name.shown)?
        && (&shown.version.kind, shown.version.root, shown.staged)
            == (&version.kind, version.root, false)
        && store.index.names_of(shown.id)?.is_empty()
        && store.index.showing(shown.id)?.len() == 1
    {
        store.index.rekey(shown.id, id)?;
        (name.shown, known) = (Some(id), Some(Object { id, ..shown }));
    }
    let unchanged =
        known.as_ref().is_some_and(|it| it.version == version && !it.staged && !it.is_missing());
    if !unchanged {
        let mut object = known.unwrap_or_else(|| Object::new(id, version.clone()));
        stage::write(store, &mut object, version, Content::Inline(Vec::new()), None)?;
        store.index.put(&object)?;
    }
    // A mode or time that was pending before leaves no other trace.
    let current = unchanged && name.shown == Some(id) && name.stage == Stage::Current;
    let stage = if current { Stage::Current } else { Stage::Pending };
    store.index.put_name(&Name { object: Some(id), settled, stage, ..name })
}

fn set_aside_differences(store: &mut Store) -> Result {
    each_pending(store, |store, name| {
        let (Some(root), Some(_)) = (store.tree.owner(&name.path), name.shown) else {
            return Ok(());
        };
        let survives = match store.index.object(name.shown)? {
            Some(it) => !it.is_missing() && !it.staged && !store.index.names_of(it.id)?.is_empty(),
            None => false,
        };
        let is_file = root.look(&name.path)?.is_some_and(|(_, it)| it.kind != FileType::Directory);
        if is_file && !survives { audit::give_up(store, &root, name) } else { Ok(()) }
    })
}

fn each_pending(store: &mut Store, mut visit: impl FnMut(&mut Store, Name) -> Result) -> Result {
    let mut names = store.index.pending_after(&FilePath::default())?;
    while let Some(last) = names.last().map(|name| name.path.clone()) {
        for name in names {
            let name = store.index.name(&name.path)?;
            visit(store, name)?;
        }
        names = store.index.pending_after(&last)?;
    }
    Ok(())
}

fn missing_bytes(index: &Index) -> Result<u64> {
    let (mut from, mut bytes) = (ObjectId(0), 0);
    loop {
        let objects = index.missing_from(from, BATCH_OBJECTS)?;
        let Some(last) = objects.last() else { return Ok(bytes) };
        from = ObjectId(last.id.0 + 1);
        bytes += objects.iter().map(|object| object.version.size).sum::<u64>();
    }
}
