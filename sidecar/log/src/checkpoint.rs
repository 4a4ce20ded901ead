//! Keeps the log bounded: has every machine save itself at one index, then drops what precedes it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use crate::disk::{Disk, Manifest, Seal};
use crate::lanes::Cursor;
use crate::shared::{Shared, State, blocking};
use crate::{Index, Lane};

pub(crate) struct Checkpoint {
    pub(crate) segment_bytes: u64,
    pub(crate) snapshot_bytes: u64,
    /// Something on disk is unreadable, and a new snapshot would make it needless.
    pub(crate) wanted: bool,
    /// The size of the segments that the last snapshot left behind.
    leftover_bytes: u64,
    /// The index of the snapshot under way.
    target: Option<Index>,
    parts: BTreeMap<Lane, io::Result<Seal>>,
}

impl Checkpoint {
    pub(crate) fn new(disk: &Disk) -> Self {
        Self {
            segment_bytes: disk.segment_bytes(),
            snapshot_bytes: disk.manifest.bytes(),
            wanted: false,
            leftover_bytes: 0,
            target: None,
            parts: BTreeMap::new(),
        }
    }

    /// The index at which `lane` has to stop and save itself.
    pub(crate) fn due(&self, lane: Lane) -> Option<Index> {
        self.target.filter(|_| !self.parts.contains_key(&lane))
    }

    pub(crate) fn saved(&mut self, lane: Lane, part: io::Result<Seal>) {
        self.parts.insert(lane, part);
    }
}

pub(crate) async fn run(shared: Arc<Shared>) {
    loop {
        shared.until(is_due).await;
        shared.persist("save a snapshot", || take(&shared)).await;
    }
}

fn is_due(State { checkpoint, replica, cursors, .. }: &State) -> bool {
    let limit = replica.settings.compact_after_bytes.max(2 * checkpoint.snapshot_bytes);
    let grown = checkpoint.segment_bytes.saturating_sub(checkpoint.leftover_bytes);
    (checkpoint.wanted || grown > limit) && !cursors.values().any(|it| *it == Cursor::Stale)
}

async fn take(shared: &Shared) -> io::Result<()> {
    let _alone = shared.snapshotting.lock().await;
    if !is_due(&shared.state()) {
        return Ok(());
    }
    let history = shared.update(|state| {
        // No machine is past the commit, not even in the batch that it is now applying.
        state.checkpoint.target = Some(state.replica.commit());
        state.replica.ledger.history().prefix(state.replica.commit())
    });
    shared.until(|state| state.checkpoint.parts.len() == state.cursors.len()).await;
    let parts = shared.update(|state| {
        state.checkpoint.target = None;
        std::mem::take(&mut state.checkpoint.parts)
    });
    let parts: io::Result<_> = parts.into_iter().map(|(lane, part)| Ok((lane, part?))).collect();

    let mut disk = shared.lock_disk().await;
    let fresh = blocking(move || {
        let needless = parts.and_then(|parts| disk.compact(Manifest { history, parts }));
        let (dir, manifest, fresh) =
            (disk.dir.clone(), disk.manifest.clone(), Checkpoint::new(&disk));
        drop(disk);
        // After a failure this frees the space of the parts that were written in vain.
        Disk::sweep(&dir, &manifest, needless.as_deref().unwrap_or_default())?;
        needless.map(|_| fresh)
    })
    .await?;
    shared.update(|state| {
        state.checkpoint = Checkpoint { leftover_bytes: fresh.segment_bytes, ..fresh };
    });
    Ok(())
}
