//! Writes entries to disk. All that arrive during one sync share the next.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::disk::Mark;
use crate::shared::{Shared, State, blocking};

/// How long the mark may trail when no batch comes to carry it.
const MARK_DELAY: Duration = Duration::from_millis(20);
pub(crate) const WRITE: &str = "write the log";

pub(crate) async fn run(shared: Arc<Shared>) {
    let has_batch = |state: &State| state.replica.ledger.durable() < state.replica.last();
    let mut marked = shared.lock_disk().await.mark;
    loop {
        shared.until(|state| has_batch(state) || mark(state) != marked).await;
        tokio::select! {
            biased;
            () = shared.until(has_batch) => {}
            () = sleep(MARK_DELAY) => {}
        }
        marked = shared.persist(WRITE, || write(&shared)).await;
    }
}

fn mark(state: &State) -> Mark {
    if state.replica.damaged { Mark::Damaged } else { Mark::Committed(state.replica.commit()) }
}

async fn write(shared: &Shared) -> io::Result<Mark> {
    // Held to the end, so that no snapshot replaces the log between choosing and counting a batch.
    let mut disk = shared.lock_disk().await;
    let (batch, mark) = {
        let state = shared.state();
        (state.replica.unstored(), mark(&state))
    };
    let last = batch.last().cloned();
    let disk = blocking(move || {
        disk.write(&batch)?;
        disk.set_mark(mark)?;
        Ok(disk)
    })
    .await?;
    if let Some(last) = last {
        shared.update(|state| {
            state.replica.stored(&last);
            state.checkpoint.segment_bytes = disk.segment_bytes();
        });
    }
    Ok(mark)
}
