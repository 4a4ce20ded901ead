//! The primary's own decisions: which sessions have expired, and which keys have lapsed.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::info;
use understudy_core::{Instant, Term};
use understudy_log::{Index, Lane, Role};
use understudy_store::{Command, Effect, Expiry, Proposal, SessionId, Store};

use crate::machine::wall_clock;
use crate::pulse::Pong;
use crate::sessions::Inner;

/// Keeps an entry of the longest paths within the log's limit.
const PER_ENTRY: usize = 256;
const MAX_REAPED: usize = 64 * PER_ENTRY;

#[derive(Default)]
pub(crate) struct Timekeeper {
    /// While this member is primary and has applied all of earlier terms.
    reign: Mutex<Option<(Term, Expiry)>>,
    has_work: Notify,
    pub(crate) expired: Counter,
}

impl Timekeeper {
    pub(crate) fn observe(&self, store: &Store, effects: &[Effect]) {
        let Some((_, expiry)) = &mut *self.reign.lock() else { return };
        for effect in effects {
            match *effect {
                Effect::Attached(id) => {
                    if let Ok(session) = store.session(id) {
                        expiry.start(id, session.timeout, Instant::now());
                    }
                }
                Effect::Ended(id) => expiry.stop(id),
                Effect::Key(_) | Effect::Noticed(_) => {}
            }
        }
        self.has_work.notify_waiters();
    }
}

impl Inner {
    /// Counts heartbeats, if this member may act as primary.
    pub(crate) fn hear(&self, sessions: &[SessionId]) -> Option<Pong> {
        let (commit, now) = (self.log.commit(), Instant::now());
        let mut reign = self.timekeeper.reign.lock();
        let (term, expiry) = reign.as_mut()?;
        let unheard = sessions.iter().copied().filter(|it| !expiry.touch(*it, now)).collect();
        self.log.is_mandated(*term).then_some(Pong { commit, unheard })
    }

    pub(crate) async fn keep_time(&self) -> Infallible {
        let mut roles = self.log.role();
        let reign_of = |role: &Role| match *role {
            Role::Primary { term, opening, .. } => Some((term, opening)),
            _ => None,
        };
        // Whether this member has seen a primary, and so the group at work, since it started.
        let mut warm = false;
        loop {
            let current = reign_of(&roles.borrow_and_update());
            let warm_up = if warm { Duration::ZERO } else { self.config.borrow().warm_up };
            warm |= current.is_some();
            let changed = roles.wait_for(|role| {
                warm |= matches!(role, Role::Follower { .. });
                reign_of(role) != current
            });
            let rule = async {
                match current {
                    Some((term, opening)) => self.rule(term, opening, warm_up).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                _ = changed => {}
                never = rule => return never,
            }
            *self.timekeeper.reign.lock() = None;
        }
    }

    async fn rule(&self, term: Term, opening: Index, warm_up: Duration) -> Infallible {
        self.log.applied(Lane::Sessions, opening).await;
        {
            let (store, mut expiry, now) = (self.store.read(), Expiry::default(), Instant::now());
            store
                .sessions()
                .iter()
                .for_each(|(id, session)| expiry.start(*id, session.timeout, now));
            *self.timekeeper.reign.lock() = Some((term, expiry));
        }
        tokio::select! {
            never = self.expire(term, Instant::now() + warm_up) => never,
            never = self.sweep() => never,
        }
    }

    async fn expire(&self, term: Term, reachable_from: Instant) -> Infallible {
        let mut goal = (0, Instant::ZERO);
        loop {
            let has_work = self.timekeeper.has_work.notified();
            let now = Instant::now();
            if self.log.commit() >= goal.0 {
                goal = (self.log.last(), now);
            }
            // While nothing commits, a client that has lost its connection cannot resume.
            let hearing = now - goal.1 < Expiry::LAPSE
                && now >= reachable_from
                && !self.log.is_jammed()
                && matches!(*self.log.role().borrow(), Role::Primary { open: true, .. })
                && self.log.is_mandated(term);
            let polled = self
                .timekeeper
                .reign
                .lock()
                .as_mut()
                .map(|(_, expiry)| (expiry.poll(now, hearing), expiry.next_poll(now)));
            let (due, next) = polled.unwrap_or_default();
            for sessions in due.chunks(PER_ENTRY) {
                info!(count = sessions.len(), first = %sessions[0], "sessions expired");
                self.timekeeper.expired.inc_by(sessions.len() as u64);
                self.decide(sessions.iter().copied().map(Command::Close).collect());
            }
            match next {
                Some(next) => sleep(next - Instant::now()).await,
                None => has_work.await,
            }
        }
    }

    async fn sweep(&self) -> Infallible {
        loop {
            let has_work = self.timekeeper.has_work.notified();
            if !self.store.read().may_lapse() {
                has_work.await;
                continue;
            }
            let interval = self.config.borrow().sweep;
            sleep(interval).await;
            let lapsed: Vec<_> =
                self.store.read().lapsed(wall_clock()).take(MAX_REAPED).cloned().collect();
            for paths in lapsed.chunks(PER_ENTRY) {
                self.decide(vec![Command::Reap(paths.into())]);
            }
        }
    }

    /// Unlike a client's write, this is never sent to a later primary, which has its own clocks.
    fn decide(&self, commands: Vec<Command>) {
        let proposal = Proposal { origin: None, first_serial: 0, commands };
        self.propose(&postcard::to_stdvec(&proposal).expect("a proposal can always be encoded"));
    }
}
