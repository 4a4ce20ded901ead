//! Holds the primary's replies until the changes made before them are committed.
//!
//! The kernel queues an inotify event before the call that caused it returns. So when a reply has
//! been read from the app, each change before it is in that queue, with the engine, or in the log.

mod batch;
mod pace;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use futures::FutureExt;
use understudy_core::{Barrier, Commit, Term};
use understudy_log::Index;

use self::batch::Batches;
use self::pace::Uploads;
use crate::error::Result;
use crate::shared::Shared;

#[derive(Default)]
pub(crate) struct Gate {
    queue: Option<Arc<OwnedFd>>,
    led_in: AtomicU64,
    /// The term in which the engine has nothing left to capture, or zero.
    idle_in: AtomicU64,
    /// The entry that ends the last cut.
    appended: AtomicU64,
    /// The last such entry that is known to be committed.
    confirmed: AtomicU64,
    /// A reply has been held since the engine last asked.
    wanted: AtomicBool,
    pub(crate) batches: Batches,
    pub(crate) uploads: Uploads,
}

impl Gate {
    pub(crate) fn new(queue: Option<Arc<OwnedFd>>) -> Self {
        Self { queue, ..Self::default() }
    }

    /// The engine calls this before it takes events from the queue.
    pub(crate) fn close(&self) {
        self.idle_in.store(0, SeqCst);
    }

    pub(crate) fn open(&self, term: Term, appended: Index) {
        self.appended.store(appended, SeqCst);
        self.idle_in.store(term.0, SeqCst);
    }

    /// Whether this process has led the files in `term`.
    pub(crate) fn is_own(&self, term: Term) -> bool {
        self.led_in.load(SeqCst) == term.0
    }

    pub(crate) fn begin_term(&self, term: Term) {
        self.led_in.store(term.0, SeqCst);
        self.confirmed.store(0, SeqCst);
    }

    pub(crate) fn take_demand(&self) -> bool {
        self.wanted.swap(false, SeqCst)
    }

    /// The entry that holds the last change, if every change is in the log. It looks in the order in
    /// which a change travels, so that none slips past.
    fn last_entry(&self, term: Term) -> Option<Index> {
        let quiet = rustix::io::ioctl_fionread(self.queue.as_ref()?) == Ok(0);
        (quiet && self.idle_in.load(SeqCst) == term.0).then(|| self.appended.load(SeqCst))
    }
}

pub(crate) struct Replies(pub(crate) Arc<Shared>);

impl Barrier for Replies {
    fn pending(&self, term: Term) -> Option<Commit> {
        let commit = commit_so_far(&self.0, term)?;
        self.0.gate.wanted.store(true, SeqCst);
        self.0.metrics.held_replies.inc();
        Some(commit)
    }

    fn pace(&self, term: Term, bytes: usize) -> Option<Commit> {
        let turn = pace::admit(&self.0, term, bytes)?;
        Some(Box::pin(async { Ok(turn.await?) }))
    }
}

fn commit_so_far(shared: &Arc<Shared>, term: Term) -> Option<Commit> {
    let last = shared.gate.last_entry(term);
    if last.is_some_and(|last| last <= shared.gate.confirmed.load(SeqCst)) {
        return None;
    }
    let shared = shared.clone();
    Some(match last {
        Some(last) => Box::pin(async move { Ok(confirm(&shared, term, last).await?) }),
        None => Box::pin(batch::join(&shared, term).map(|outcome| Ok(outcome?))),
    })
}

pub(crate) async fn confirm(shared: &Shared, term: Term, entry: Index) -> Result {
    if entry > shared.gate.confirmed.load(SeqCst) {
        shared.log.committed(term, entry).await?;
        shared.gate.confirmed.fetch_max(entry, SeqCst);
    }
    Ok(())
}
