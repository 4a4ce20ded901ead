use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedMutexGuard, watch};
use tracing::warn;
use understudy_core::{Backoff, Instant, Mandate, Problem, Progress};
use understudy_peer::Network;

use crate::bell::Bell;
use crate::checkpoint::Checkpoint;
use crate::disk::{Disk, aside};
use crate::lanes::Cursor;
use crate::writer::WRITE;
use crate::{Entry, Index, Lane, Machine, Replica, Role};

pub(crate) type Machines = Arc<BTreeMap<Lane, Arc<dyn Machine>>>;

const DISK_RETRY: Backoff = Backoff::doubling(Duration::from_millis(20), Duration::from_secs(1));

/// All that the log's tasks decide by.
pub(crate) struct State {
    pub(crate) replica: Replica,
    pub(crate) cursors: BTreeMap<Lane, Cursor>,
    pub(crate) checkpoint: Checkpoint,
    /// On a follower, the questions that have yet to be sent.
    pub(crate) questions: Vec<(Lane, Bytes)>,
    /// Each step that keeps failing on this member's disk, and why.
    pub(crate) failures: BTreeMap<&'static str, String>,
    /// The log was set aside in favour of the present primary's.
    pub(crate) diverged: bool,
    /// The election has not been woken for the latest holdings.
    pub(crate) untold: bool,
}

impl State {
    pub(crate) fn is_jammed(&self) -> bool {
        self.failures.contains_key(WRITE) && self.replica.ledger.durable() < self.replica.last()
    }

    /// How far every machine has come.
    pub(crate) fn applied(&self) -> Index {
        self.cursors.values().map(Cursor::applied).fold(self.replica.commit(), Index::min)
    }
}

/// What the log's tasks share. Each waits for a condition of the state, acts, and updates it.
pub(crate) struct Shared {
    pub(crate) root: PathBuf,
    pub(crate) network: Network,
    pub(crate) mandate: Mandate,
    pub(crate) disk: Arc<tokio::sync::Mutex<Disk>>,
    /// Held while a snapshot is taken or received.
    pub(crate) snapshotting: tokio::sync::Mutex<()>,
    pub(crate) progress: watch::Sender<Progress>,
    pub(crate) problems: watch::Sender<Vec<Problem>>,
    pub(crate) role: watch::Sender<Role>,
    state: Mutex<State>,
    bell: Bell,
}

impl Shared {
    pub(crate) fn new(
        root: PathBuf,
        network: Network,
        mandate: Mandate,
        disk: Disk,
        replica: Replica,
    ) -> Self {
        let state = State {
            replica,
            cursors: BTreeMap::new(),
            checkpoint: Checkpoint::new(&disk),
            questions: Vec::new(),
            failures: BTreeMap::new(),
            diverged: false,
            untold: false,
        };
        Self {
            root,
            network,
            mandate,
            disk: Arc::new(disk.into()),
            snapshotting: Default::default(),
            progress: Default::default(),
            problems: Default::default(),
            role: Default::default(),
            state: state.into(),
            bell: Bell::new(),
        }
    }

    /// For reading, and for changes that concern no other task.
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change, draws its consequences and tells everyone.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        let role = state.replica.role();
        let leads = matches!(role, Role::Primary { .. });
        let mandated = matches!(role, Role::Primary { term, .. } if self.mandate.holds(term));
        state.replica.disk_failing = !state.failures.is_empty();
        state.replica.settle(Instant::now(), mandated);

        let applied = state.applied();
        let ledger = &mut state.replica.ledger;
        ledger.trim(applied, if leads { ledger.commit() } else { ledger.durable() });

        self.publish_progress(&mut state, role);
        publish(&self.role, role);
        publish(&self.problems, self.describe_problems(&state));
        drop(state);
        self.bell.ring();
        result
    }

    /// Resolves with the first `Some` that `check` returns. Safe to cancel.
    pub(crate) async fn wait<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.bell.rung();
            if let Some(found) = check(&mut self.state()) {
                return found;
            }
            changed.await;
        }
    }

    pub(crate) async fn until(&self, mut condition: impl FnMut(&State) -> bool) {
        self.wait(|state| condition(state).then_some(())).await;
    }

    pub(crate) async fn lock_disk(&self) -> OwnedMutexGuard<Disk> {
        self.disk.clone().lock_owned().await
    }

    /// One batch of the entries `from..=to`, from memory or else from disk.
    pub(crate) async fn read(&self, from: Index, to: Index) -> io::Result<Vec<Entry>> {
        let durable = {
            let state = self.state();
            match state.replica.recent(from, to) {
                Some(entries) => return Ok(entries),
                None => state.replica.ledger.durable(),
            }
        };
        let disk = self.lock_disk().await;
        blocking(move || disk.read(from, to.min(durable))).await
    }

    /// Repeats `attempt` until it succeeds. Meanwhile this member is impaired.
    pub(crate) async fn persist<T, F>(
        &self,
        step: &'static str,
        mut attempt: impl FnMut() -> F,
    ) -> T
    where
        F: Future<Output = io::Result<T>>,
    {
        let mut retry = 0u32;
        loop {
            match attempt().await {
                Ok(done) if retry == 0 => return done,
                Ok(done) => {
                    self.update(|state| state.failures.remove(step));
                    return done;
                }
                Err(error) => self.note_failure(step, &error),
            }
            tokio::time::sleep(DISK_RETRY.delay(retry)).await;
            retry = retry.saturating_add(1);
        }
    }

    pub(crate) fn note_failure(&self, step: &'static str, error: &io::Error) {
        if self.update(|state| state.failures.insert(step, error.to_string())).is_none() {
            warn!(%error, "cannot {step}");
        }
    }

    /// Holdings change with every entry but matter only in a ballot, so while there is a primary
    /// they are kept current without waking the election's thread.
    fn publish_progress(&self, state: &mut State, role: Role) {
        let next = state.replica.progress();
        self.progress.send_if_modified(|last| {
            let notable = |it: &Progress| (it.term, it.impaired, it.holdings.log.0);
            let urgent = notable(last) != notable(&next) || last.followers != next.followers;
            state.untold |= *last != next;
            *last = next;
            (urgent || role == Role::Adrift) && std::mem::take(&mut state.untold)
        });
    }

    fn describe_problems(&self, state: &State) -> Vec<Problem> {
        let problem = |reason: &str, message| Problem { reason: reason.into(), message };
        let mut problems = Vec::new();
        for (step, error) in &state.failures {
            let root = self.root.display();
            let message = format!("cannot {step} in {root}: {error}; free or mend that volume");
            problems.push(problem("LogDiskFailing", message));
        }
        if state.replica.damaged {
            let message = format!(
                "the log was corrupt and is being fetched from the primary; a copy is in {}. \
                 If no other member has the data, promote this one with --force",
                aside::dir(&self.root).display()
            );
            problems.push(problem("LogDamaged", message));
        }
        if state.diverged {
            let message = format!(
                "the log held changes that the primary lacks, and was moved to {}",
                aside::dir(&self.root).display()
            );
            problems.push(problem("LogSetAside", message));
        }
        problems
    }
}

fn publish<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|current| std::mem::replace(current, value) != *current);
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
