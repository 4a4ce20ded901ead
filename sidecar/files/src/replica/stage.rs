//! Writes arriving blocks to an object's staged file.
//!
//! Every write here can be repeated, and none touches a file that is shown. So after a crash the
//! log's entries can simply be applied again.

use std::collections::BTreeSet;
use std::fs::File;
use std::num::NonZero;
use std::ops::Range;

use rustix::fs::{Advice, Mode, OFlags, fadvise, fchmod, futimens};
use understudy_sqlite::read_up_to;

use crate::blocks::{Hash, Layout, Run};
use crate::change::{Content, ParcelId, Version};
use crate::directory::{Meta, timestamps};
use crate::error::Result;
use crate::index::Object;
use crate::source::{self, Plain, Source};
use crate::store::{Store, kept_name, staged_name};
use crate::transfer::{discard_parcels, open_parcel};

/// The disk starts on each this much of a long copy, so that little is left to sync at its end.
const WRITE_BEHIND: u64 = 4 << 20;
/// It starts at once on a run this large. Synced all together, they would hold up the log's syncs.
const BULK: usize = 64 << 10;

/// Applies a new version. `fresh` collects the blocks that it brings.
pub(super) fn write(
    store: &mut Store,
    object: &mut Object,
    version: Version,
    content: Content,
    mut fresh: Option<&mut BTreeSet<u64>>,
) -> Result {
    let unstored = object.base.is_none() && !object.staged;
    let reshaped = unstored || object.is_missing() || object.version.size != version.size;
    object.version = version;
    let Some(layout) = object.version.layout() else { return Ok(()) };
    match content {
        Content::Inline(runs) if runs.is_empty() && (object.is_missing() || !reshaped) => Ok(()),
        Content::Inline(runs) => {
            fresh.iter_mut().for_each(|fresh| fresh.extend(runs.iter().flat_map(Run::blocks)));
            put(store, object, layout, &runs)
        }
        Content::Parcel(parcel) => unpack(store, object, layout, parcel, fresh),
    }
}

/// Stages `runs`, and gives the file its version's size.
pub(super) fn put(store: &mut Store, object: &mut Object, layout: Layout, runs: &[Run]) -> Result {
    let (was_empty, is_new) = (object.held == 0, !object.staged && object.base.is_none());
    let file = open(store, object)?;
    for run in runs {
        put_run(store, object, layout, &file, run)?;
        if run.data.len() >= BULK {
            start_writing(&file, run.first * layout.block_size(), run.data.len() as u64)?;
        }
    }
    let end = layout.blocks_in(object.version.size);
    if !was_empty || runs.iter().any(|run| run.blocks().end > end) {
        for span in layout.spans(end..store.index.extent(object.id)?) {
            put_run(store, object, layout, &file, &Run::zeros(span))?;
        }
    }
    if file.metadata()?.len() != object.version.size {
        file.set_len(object.version.size)?;
    }
    // Publishing would see to these too, but at the cost of finding the file again.
    let Meta { mode, modified, .. } = object.version.meta;
    if is_new && mode & 0o7600 == 0o600 {
        let _ = fchmod(&file, Mode::from_raw_mode(mode.into()));
        let _ = futimens(&file, &timestamps(modified));
    }
    Ok(())
}

fn put_run(store: &Store, object: &mut Object, layout: Layout, file: &File, run: &Run) -> Result {
    layout.write(file, run)?;
    store.index.replace_hashes(object, run.first, &layout.hashes(run.blocks(), &run.data))?;
    if object.base.is_some() { store.index.add_overlay(object.id, run.blocks()) } else { Ok(()) }
}

fn open(store: &mut Store, object: &mut Object) -> Result<File> {
    let (root, name) = (store.tree.root(object.version.root)?, staged_name(object.id));
    store.wrote(object);
    if !std::mem::replace(&mut object.staged, true) {
        return Ok(root.staged.create(&name)?);
    }
    Ok(root.staged.open_file(&name, OFlags::RDWR)?.ok_or(rustix::io::Errno::NOENT)?)
}

/// If the parcel has not arrived whole, the object ends up missing, and the rest is fetched.
fn unpack(
    store: &mut Store,
    object: &mut Object,
    layout: Layout,
    id: ParcelId,
    mut fresh: Option<&mut BTreeSet<u64>>,
) -> Result {
    let root = store.tree.root(id.root)?;
    discard_parcels(store, &[id]);
    let Some(parcel) = open_parcel(&root, id)? else { return Ok(()) };
    let merged = object.staged;
    if !merged && (parcel.spans.is_some() || object.base.is_none()) {
        root.parcels.link(&parcel.name, &root.staged, &staged_name(object.id))?;
        object.staged = true;
    }
    let Some(spans) = parcel.spans else {
        return if !merged && object.staged { verify(store, object, None) } else { Ok(()) };
    };
    let file = open(store, object)?;
    for span in spans {
        let (first, hashes) = span?;
        let blocks = first..first + hashes.len() as u64;
        fresh.iter_mut().for_each(|fresh| fresh.extend(blocks.clone()));
        if merged {
            let mut data = vec![0; hashes.len() * layout.block_size() as usize];
            let any = hashes.iter().any(|hash| *hash != 0);
            let length = if any {
                read_up_to(&parcel.data, &mut data, first * layout.block_size())?
            } else {
                0
            };
            data.truncate(length);
            put_run(
                store,
                object,
                layout,
                &file,
                &Run { data: data.into(), ..Run::zeros(blocks) },
            )?;
        } else {
            store.index.replace_hashes(object, first, &hashes)?;
            if object.base.is_some() {
                store.index.add_overlay(object.id, blocks)?;
            }
        }
    }
    put(store, object, layout, &[])
}

/// The file that holds the object's base: the one that is shown, or else the one that was kept.
pub(super) fn open_base(store: &Store, object: &Object) -> Result<Option<Box<dyn Source + Send>>> {
    let (Some(layout), Some(_)) = (object.version.layout(), object.base) else { return Ok(None) };
    let root = store.tree.root(object.version.root)?;
    for name in store.index.showing(object.id)? {
        if let Some(parent) = root.directory(&name.path.parent())?
            && let Some(base) = source::open(&parent, name.path.name(), layout)?
        {
            return Ok(Some(base));
        }
    }
    Ok(source::open(&root.staged, &kept_name(object.id), layout)?)
}

/// Like [`rehash`], from the disk. After a failed sync, the page cache has what the disk has not.
pub(super) fn verify(
    store: &mut Store,
    object: &mut Object,
    base: Option<Box<dyn Source + Send>>,
) -> Result {
    let file = open(store, object)?;
    file.sync_data()?;
    fadvise(&file, 0, None, Advice::DontNeed)?;
    rehash(store, object, base)
}

/// Completes the staged file with the blocks of `base`, and hashes it all afresh. If it is not what
/// the index said, the object is missing from then on.
pub(super) fn rehash(
    store: &mut Store,
    object: &mut Object,
    mut base: Option<Box<dyn Source + Send>>,
) -> Result {
    let Some(layout) = object.version.layout() else { return Ok(()) };
    let file = open(store, object)?;
    file.set_len(object.version.size)?;
    let mut staged = Plain::open(file, layout)?;
    let mut overlay = store.index.overlay(object.id)?.peekable();
    let mut buffer = Vec::new();
    let end = layout.blocks_in(object.version.size);
    if base.is_some() {
        // Reading ahead would fill the page cache with the zeros of the holes.
        fadvise(&staged.file, 0, None, Advice::Random)?;
    }

    for span in layout.spans(0..end.max(store.index.extent(object.id)?)) {
        let hashes = match base.as_mut().filter(|_| span.start < end) {
            Some(base) => {
                let own = std::iter::from_fn(|| overlay.next_if(|block| *block < span.end));
                merge(layout, span.clone(), base.as_mut(), &mut staged, own, &mut buffer)?
            }
            None => staged.span(layout, span.clone(), &mut buffer)?.1,
        };
        store.index.replace_hashes(object, span.start, &hashes)?;
    }
    (object.base, object.seen) = (None, None);
    store.index.clear_overlay(object.id)?;
    store.index.outdate(object.id)?;
    store.index.put(object)
}

/// Fills one span of `staged` from `base`, around its `own` blocks. Returns the span's hashes.
fn merge(
    layout: Layout,
    span: Range<u64>,
    base: &mut dyn Source,
    staged: &mut Plain,
    own: impl Iterator<Item = u64>,
    buffer: &mut Vec<u8>,
) -> Result<Vec<Hash>> {
    let offset = |block: u64| ((block - span.start) * layout.block_size()) as usize;
    let mut filled = base.data(layout, span.clone(), buffer)?.len();
    for block in own {
        buffer[filled..filled.max(offset(block + 1))].fill(0);
        filled = filled.max(offset(block + 1));
        let slot = &mut buffer[offset(block)..offset(block + 1)];
        let length = staged.fill(block, slot)?;
        slot[length..].fill(0);
    }
    let room = staged.size - span.start * layout.block_size();
    let data = &buffer[..filled.min(room as usize)];
    let hashes = layout.hashes(span.clone(), data);
    // Whatever the file has there is replaced, so no hash of it may seem to be right already.
    let unknown = Vec::from_iter(hashes.iter().map(|hash| !hash));
    for run in layout.differences(span.start, &unknown, &hashes, data) {
        layout.write(&staged.file, &run)?;
    }
    let written = span.end * layout.block_size();
    if written.is_multiple_of(WRITE_BEHIND) {
        start_writing(&staged.file, written - WRITE_BEHIND, WRITE_BEHIND)?;
    }
    Ok(hashes)
}

/// Hands dirty pages to the disk, and leaves them in the cache.
fn start_writing(file: &File, offset: u64, length: u64) -> Result {
    Ok(fadvise(file, offset, NonZero::new(length), Advice::DontNeed)?)
}
