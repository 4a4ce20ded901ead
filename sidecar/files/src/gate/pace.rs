//! Keeps uploads in step with the replicas.
//!
//! A reply waits for all that was written before it, an upload's bytes too. So an upload may get
//! only a little ahead, and it makes way for replies. None of its bytes need go unprotected.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::task::JoinHandle;
use understudy_core::{Instant, Term};

use super::commit_so_far;
use crate::shared::Shared;

/// How far all uploads together get ahead of their last commit, while they are in a reply's way.
const SHORT_STRIDE: usize = 256 << 10;
/// The same otherwise. It is what a lone reply may have to wait for.
const LONG_STRIDE: usize = 2 << 20;
/// If commits read files whole, a stride is at least this part of that, or the cost would be quadratic.
const REREAD_SHARE: usize = 16;
/// How long a held reply, or an upload that reached the files, is taken as a sign of more.
const MEMORY: Duration = Duration::from_secs(1);
/// Between its commits an upload rests for so many times as long, within limits.
const REST: u32 = 2;
const MIN_REST: Duration = Duration::from_millis(1);
const MAX_REST: Duration = Duration::from_millis(20);
const RELEASE: Duration = Duration::from_secs(10);

/// Running totals, which tell what else has happened between two looks.
#[derive(Clone, Copy, Default)]
struct Totals {
    held_replies: u64,
    shipped_bytes: u64,
    read_bytes: u64,
}

#[derive(Default)]
struct Pace {
    /// The bytes let through since the last commit, and since the last look at `totals`.
    ahead: usize,
    unseen: usize,
    totals: Totals,
    crowded_until: Instant,
    /// An upload that the app keeps somewhere else is in nobody's way.
    stored_until: Instant,
    commit_took: Duration,
    held_at_commit: u64,
    /// What the last commit read and found unchanged.
    reread: usize,
}

impl Pace {
    /// Returns whether `bytes` may pass without a commit before them.
    fn admit(&mut self, bytes: usize, totals: Totals, now: Instant) -> bool {
        if self.unseen >= SHORT_STRIDE {
            let before = std::mem::replace(&mut self.totals, totals);
            if totals.held_replies > before.held_replies {
                self.crowded_until = now + MEMORY;
            }
            if totals.shipped_bytes - before.shipped_bytes >= self.unseen as u64 / 2 {
                self.stored_until = now + MEMORY;
            }
            self.unseen = 0;
        }
        let in_the_way = now < self.crowded_until.min(self.stored_until);
        let stride = if in_the_way { SHORT_STRIDE } else { LONG_STRIDE };
        let fits = self.ahead < stride.max(self.reread / REREAD_SHARE);
        if fits {
            (self.ahead, self.unseen) = (self.ahead + bytes, self.unseen + bytes);
        }
        fits
    }

    /// How long to wait before the commit. One that came at once would find nothing to do, since the
    /// app has yet to read and write what it was given.
    fn rest(&self, totals: Totals, now: Instant) -> Option<Duration> {
        let wanted = totals.held_replies > self.held_at_commit;
        let rest = if wanted { REST * self.commit_took } else { Duration::ZERO };
        (now < self.stored_until).then(|| rest.clamp(MIN_REST, MAX_REST))
    }

    /// Admits `bytes` after a commit that `took` so long, in a turn between these totals.
    fn committed(&mut self, bytes: usize, took: Duration, [before, after]: [Totals; 2]) {
        (self.ahead, self.unseen) = (bytes, self.unseen + bytes);
        (self.commit_took, self.held_at_commit) = (took, before.held_replies);
        let read = after.read_bytes - before.read_bytes;
        self.reread = read.saturating_sub(after.shipped_bytes - before.shipped_bytes) as usize;
    }
}

#[derive(Default)]
pub(crate) struct Uploads {
    /// Held while uploads wait.
    pace: Mutex<Pace>,
    released_until: watch::Sender<Instant>,
}

impl Uploads {
    pub(crate) fn are_paced(&self, now: Instant) -> bool {
        self.pace.try_lock().map_or(true, |pace| now < pace.stored_until)
    }

    /// Lets them all run free for a while, because a pause in the app's writes would mislead.
    pub(crate) fn release(&self, now: Instant) {
        self.released_until.send_replace(now + RELEASE);
    }
}

fn totals(shared: &Shared) -> Totals {
    let metrics = &shared.metrics;
    Totals {
        held_replies: metrics.held_replies.get(),
        shipped_bytes: metrics.shipped_bytes.get(),
        read_bytes: metrics.read_bytes.get(),
    }
}

/// What to wait for before `bytes` more of an upload go to the app.
pub(super) fn admit(shared: &Arc<Shared>, term: Term, bytes: usize) -> Option<JoinHandle<()>> {
    let (Uploads { pace, released_until }, now) = (&shared.gate.uploads, Instant::now());
    let passes = now < *released_until.borrow()
        || pace.try_lock().is_ok_and(|mut pace| pace.admit(bytes, totals(shared), now));
    let shared = shared.clone();
    // In a task of its own, or an upload that the app does not read could keep the lock.
    (!passes).then(|| {
        tokio::spawn(async move {
            let mut release = shared.gate.uploads.released_until.subscribe();
            tokio::select! {
                () = take_turn(&shared, term, bytes) => {}
                _ = release.wait_for(|until| now < *until) => {}
            }
        })
    })
}

async fn take_turn(shared: &Arc<Shared>, term: Term, bytes: usize) {
    let mut pace = shared.gate.uploads.pace.lock().await;
    let (before, now) = (totals(shared), Instant::now());
    if pace.admit(bytes, before, now) {
        return;
    }
    if let Some(rest) = pace.rest(before, now) {
        tokio::time::sleep(rest).await;
    }
    let start = Instant::now();
    if let Some(commit) = commit_so_far(shared, term) {
        // Nothing has been promised yet. The upload's reply asks again, and may fare better.
        let _ = commit.await;
    }
    pace.committed(bytes, Instant::now() - start, [before, totals(shared)]);
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = 64 << 10;
    const COMMIT: Duration = Duration::from_millis(2);

    /// How far an upload gets between its last two commits, and its rest before the last, if each of
    /// its pieces comes with so many replies and shipped bytes.
    fn steady(replies: u64, shipped: usize) -> (usize, Option<Duration>) {
        let (mut pace, mut totals) = (Pace::default(), Totals::default());
        let mut last = (0, None);
        for _ in 0..1000 {
            totals.shipped_bytes += shipped as u64;
            if !pace.admit(PIECE, totals, Instant::ZERO) {
                last = (pace.ahead, pace.rest(totals, Instant::ZERO));
                pace.committed(PIECE, COMMIT, [totals; 2]);
            }
            totals.held_replies += replies;
        }
        last
    }

    #[test]
    fn only_an_upload_that_reaches_the_files_while_replies_are_held_makes_way() {
        assert_eq!(steady(1, PIECE), (SHORT_STRIDE, Some(REST * COMMIT)));
        assert_eq!(steady(0, PIECE), (LONG_STRIDE, Some(MIN_REST)));
        assert_eq!(steady(1, 4096), (LONG_STRIDE, None));
    }

    #[test]
    fn an_upload_that_each_commit_reads_whole_costs_reads_in_proportion_to_its_size() {
        const SIZE: usize = 4 << 30;
        let (mut pace, mut totals) = (Pace::default(), Totals::default());
        for size in (0..SIZE).step_by(PIECE) {
            if !pace.admit(PIECE, totals, Instant::ZERO) {
                let before = totals;
                totals.read_bytes += size as u64;
                pace.committed(PIECE, COMMIT, [before, totals]);
            }
        }
        assert!(totals.read_bytes < 20 * SIZE as u64);
    }
}
