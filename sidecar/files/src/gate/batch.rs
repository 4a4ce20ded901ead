//! Lets replies that wait at the same time share one cut and its commit.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{self, BoxFuture};
use tokio::sync::oneshot;
use understudy_core::Term;

use super::confirm;
use crate::Error;
use crate::error::Result;
use crate::shared::{Shared, lock};

/// A batch that has had to wait for its turn stays open for up to so many steps more, for as long
/// as each brings this many replies.
const STEP: Duration = Duration::from_millis(1);
const MAX_STEPS: u32 = 3;
const BRISK: u64 = 4;
/// Lingering has paid if it brought this many in all.
const WORTHWHILE: u64 = 12;
/// At most this many batches go by before lingering is tried again.
const MAX_SKIPS: u32 = 63;

type Batch = future::Shared<BoxFuture<'static, std::result::Result<(), Arc<Error>>>>;

#[derive(Default)]
pub(crate) struct Batches {
    /// The batch that has yet to ask for its cut, and so can take more replies.
    open: Mutex<Option<(Term, Batch)>>,
    /// Held by one batch at a time, until its commit.
    turn: tokio::sync::Mutex<Habit>,
}

/// With few clients, lingering only delays them. So each time that it does not pay, it gets rarer.
#[derive(Default)]
struct Habit {
    skips: u32,
    skipped: u32,
}

impl Habit {
    fn lingers(&mut self) -> bool {
        self.skipped += 1;
        self.skipped > self.skips
    }

    fn learn(&mut self, paid: bool) {
        *self =
            Self { skips: if paid { 0 } else { MAX_SKIPS.min(2 * self.skips + 1) }, skipped: 0 };
    }
}

impl Batches {
    pub(crate) fn are_idle(&self) -> bool {
        self.turn.try_lock().is_ok()
    }
}

pub(super) fn join(shared: &Arc<Shared>, term: Term) -> Batch {
    let mut open = lock(&shared.gate.batches.open);
    open.take_if(|(opened_in, _)| *opened_in != term);
    let start = || {
        // In a task of its own, or a reply whose client reads nothing could keep the turn.
        let task = tokio::spawn(commit(shared.clone(), term));
        let outcome = task.map(|it| it.unwrap_or_else(|_| Err(Error::closing())).map_err(Arc::new));
        (term, outcome.boxed().shared())
    };
    open.get_or_insert_with(start).1.clone()
}

async fn commit(shared: Arc<Shared>, term: Term) -> Result {
    let (batches, held) = (&shared.gate.batches, &shared.metrics.held_replies);
    let crowded = !batches.are_idle();
    let mut habit = batches.turn.lock().await;
    if crowded && habit.lingers() {
        let start = held.get();
        for _ in 0..MAX_STEPS {
            let before = held.get();
            tokio::time::sleep(STEP).await;
            if held.get() - before < BRISK {
                break;
            }
        }
        habit.learn(held.get() - start >= WORTHWHILE);
    }
    // A reply that comes after this may follow changes that the cut misses.
    *lock(&batches.open) = None;
    let (reply, captured) = oneshot::channel();
    shared.send(move |engine| engine.hold(term, reply));
    confirm(&shared, term, captured.await.map_err(|_| Error::Deposed)??).await
}
