//! Parcels on a replica's disk.
//!
//! A parcel is a sparse file with each block at its place, so that it can become a staged file
//! without a copy, and a list of the blocks' hashes. The list gets its name once both are durable.

use std::fs::File;
use std::io::{self, BufWriter};
use std::sync::Arc;

use tokio::task::{JoinHandle, spawn_blocking};
use understudy_core::Term;

use crate::blocks::{Hash, Layout, Run, sum};
use crate::change::ParcelId;
use crate::error::Result;
use crate::records;
use crate::store::{Garbage, Store};
use crate::tree::Root;

/// The disk is kept busy while a parcel arrives, so that little is left to sync at its end.
const SYNC_EVERY: usize = 16 << 20;

const DATA: &str = "data";
const PARTIAL: &str = "partial";
const SEALED: &str = "sealed";

fn name(id: ParcelId, part: &str) -> Vec<u8> {
    format!("{}-{:x}.{part}", id.term, id.nonce).into()
}

pub(super) struct Arriving {
    pub(super) id: ParcelId,
    root: Arc<Root>,
    data: Arc<File>,
    spans: BufWriter<File>,
    sum: Hash,
    unsynced: usize,
    syncing: Option<JoinHandle<io::Result<()>>>,
}

impl Arriving {
    pub(super) fn new(root: Arc<Root>, id: ParcelId) -> Result<Self> {
        let data = Arc::new(root.parcels.create(&name(id, DATA))?);
        let spans = BufWriter::new(root.parcels.create(&name(id, PARTIAL))?);
        Ok(Self { id, root, data, spans, sum: 0, unsynced: 0, syncing: None })
    }

    pub(super) async fn write(&mut self, layout: Layout, runs: &[Run]) -> Result {
        for run in runs {
            let hashes = layout.hashes(run.blocks(), &run.data);
            layout.write(&self.data, run)?;
            records::append(&mut self.spans, &(run.first, &hashes))?;
            (self.sum, self.unsynced) = (sum(self.sum, &hashes), self.unsynced + run.data.len());
        }
        let idle = self.syncing.as_ref().is_none_or(JoinHandle::is_finished);
        if self.unsynced >= if idle { SYNC_EVERY } else { 8 * SYNC_EVERY } {
            self.await_sync().await?;
            let data = self.data.clone();
            (self.unsynced, self.syncing) = (0, Some(spawn_blocking(move || data.sync_data())));
        }
        Ok(())
    }

    async fn await_sync(&mut self) -> io::Result<()> {
        match self.syncing.take() {
            Some(syncing) => syncing.await?,
            None => Ok(()),
        }
    }

    pub(super) async fn seal(mut self, expected: Hash) -> Result {
        if self.sum != expected {
            return Err(io::Error::other("a parcel does not match its hash").into());
        }
        self.await_sync().await?;
        self.data.sync_data()?;
        self.spans.into_inner().map_err(io::Error::from)?.sync_data()?;
        let parcels = &self.root.parcels;
        parcels.rename(&name(self.id, PARTIAL), parcels, &name(self.id, SEALED))?;
        Ok(parcels.sync()?)
    }

    /// The primary has given it up, and no entry will name it.
    pub(super) fn abandon(self) -> io::Result<()> {
        [DATA, PARTIAL].iter().try_for_each(|part| self.root.parcels.unlink(&name(self.id, part)))
    }
}

pub(crate) struct Arrived<Spans> {
    pub(crate) name: Vec<u8>,
    pub(crate) data: File,
    /// The first block and the hashes of each run, or `None` if the parcel broke off.
    pub(crate) spans: Option<Spans>,
}

type Span = Result<(u64, Vec<Hash>)>;

pub(crate) fn open_parcel(
    root: &Root,
    id: ParcelId,
) -> Result<Option<Arrived<impl Iterator<Item = Span> + use<>>>> {
    let Some(data) = root.parcels.read(&name(id, DATA))? else { return Ok(None) };
    let spans = root.parcels.read(&name(id, SEALED))?.map(records::read_on);
    Ok(Some(Arrived { name: name(id, DATA), data, spans }))
}

impl ParcelId {
    pub(crate) fn has_arrived(self, root: &Root) -> bool {
        root.parcels.status(&name(self, SEALED)).is_ok_and(|status| status.is_some())
    }
}

pub(crate) fn discard_parcels(store: &mut Store, ids: &[ParcelId]) {
    for id in ids {
        for part in [DATA, PARTIAL, SEALED] {
            store.discard(id.root, Garbage::Parcel(name(*id, part)));
        }
    }
}

/// Those of earlier terms that no entry has named never will be.
pub(crate) fn discard_parcels_before(store: &mut Store, term: Term) -> Result {
    for root in store.tree.clone().roots.iter() {
        for name in root.parcels.names()? {
            let sent_in =
                String::from_utf8_lossy(&name).split('-').next().and_then(|it| it.parse().ok());
            if sent_in.map(Term) < Some(term) {
                store.discard(root.id, Garbage::Parcel(name));
            }
        }
    }
    Ok(())
}
