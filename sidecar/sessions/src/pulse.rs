//! Round trips to the primary's memory: heartbeats, and the question of how current this member is.
//!
//! One ping is on its way at a time, and all who ask meanwhile share the next.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};
use understudy_core::Backoff;
use understudy_log::{Index, Lane, Role};
use understudy_store::SessionId;

use crate::machine::Question;
use crate::sessions::Inner;
use crate::{Sessions, Trouble};

/// Heartbeats that nobody waits for are gathered this long.
const GATHER: Duration = Duration::from_millis(20);
const RETRY: Backoff = Backoff::doubling(Duration::from_millis(2), Duration::from_millis(50));
/// While a client listens for its session's state, the primary is pinged this often, and counts as
/// lost once a ping takes this long. Together they are well within the shortest timeout.
const PROBE_EVERY: Duration = Duration::from_millis(200);
const PROBE_PATIENCE: Duration = Duration::from_millis(400);

/// The answer of a primary whose mandate holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct Pong {
    pub(crate) commit: Index,
    /// The sessions whose heartbeat it did not count: ended, about to be, or not yet known to it.
    pub(crate) unheard: BTreeSet<SessionId>,
}

/// Gets the commit index, and whether the heartbeat counted.
type Waiter = (Option<SessionId>, oneshot::Sender<(Index, bool)>);

#[derive(Default)]
pub(crate) struct Pulse {
    waiters: Mutex<Vec<Waiter>>,
    active: Mutex<BTreeSet<SessionId>>,
    expected: Mutex<Option<oneshot::Sender<Option<Pong>>>>,
    /// `None` while nobody listens.
    contact: watch::Sender<Option<bool>>,
    urgent: Notify,
    gathering: Notify,
    probing: Notify,
}

impl Pulse {
    pub(crate) fn answered(&self, pong: Option<Pong>) {
        if let Some(expected) = self.expected.lock().take() {
            let _ = expected.send(pong);
        }
    }
}

impl Sessions {
    /// On success, the session lasts for at least its timeout from when this was called.
    pub async fn heartbeat(&self, session: SessionId) -> Result<(), Trouble> {
        // A client that can hear of no change must not keep its locks, or be given one.
        if self.log().is_jammed() {
            return Err(Trouble::Unavailable);
        }
        self.patiently(async {
            for retry in 0.. {
                let (commit, counted) = self.0.ping(Some(session)).await?;
                if counted {
                    break;
                }
                // A client hears of the end only once the session's keys are gone.
                self.0.log.applied(Lane::Sessions, commit).await;
                self.store().session(session)?;
                sleep(RETRY.delay(retry)).await;
            }
            Ok(())
        })
        .await
    }

    /// A heartbeat that is passed on shortly, and that nobody waits for.
    pub fn note_activity(&self, session: SessionId) {
        if self.0.pulse.active.lock().insert(session) {
            self.0.pulse.gathering.notify_one();
        }
    }

    /// On success, this member has applied all that was confirmed to anyone before this call.
    pub async fn sync(&self) -> Result<(), Trouble> {
        self.patiently(self.0.catch_up()).await
    }

    /// Whether this member is connected to a primary, or may act as one, and can store its entries.
    pub fn has_primary(&self) -> bool {
        let role = *self.log().role().borrow();
        match role {
            _ if self.log().is_jammed() => false,
            Role::Adrift => false,
            Role::Primary { term, .. } => self.log().is_mandated(term),
            Role::Follower { .. } => true,
        }
    }

    /// Whether this member reaches a primary and has caught up with it, once that is known.
    pub(crate) fn contact(&self) -> watch::Receiver<Option<bool>> {
        let contact = self.0.pulse.contact.subscribe();
        self.0.pulse.probing.notify_one();
        contact
    }

    /// Like [`sync`](Self::sync), but gives up soon. True on success.
    pub(crate) async fn try_sync(&self) -> bool {
        self.has_primary() && self.0.catches_up().await
    }

    async fn patiently(
        &self,
        request: impl Future<Output = Result<(), Trouble>>,
    ) -> Result<(), Trouble> {
        let adrift = *self.log().role().borrow() == Role::Adrift;
        let hold = self.0.config.borrow().hold;
        timeout(if adrift { self.0.patience() } else { hold }, request)
            .await
            .unwrap_or(Err(Trouble::Unavailable))
    }
}

impl Inner {
    pub(crate) async fn carry_pings(&self) -> Infallible {
        let pulse = &self.pulse;
        let (mut waiters, mut retry) = (Vec::<Waiter>::new(), 0u32);
        loop {
            if waiters.is_empty() {
                let gathered = async {
                    while pulse.active.lock().is_empty() {
                        pulse.gathering.notified().await;
                    }
                    sleep(GATHER).await;
                };
                tokio::select! {
                    biased;
                    () = pulse.urgent.notified() => {}
                    () = gathered => {}
                }
            }
            waiters.append(&mut pulse.waiters.lock());
            waiters.retain(|(_, waiter)| !waiter.is_closed());
            let mut sessions = std::mem::take(&mut *pulse.active.lock());
            sessions.extend(waiters.iter().filter_map(|(session, _)| *session));
            if waiters.is_empty() && sessions.is_empty() {
                continue;
            }
            let Some(Pong { commit, unheard }) = self.exchange(Vec::from_iter(sessions)).await
            else {
                sleep(RETRY.delay(retry)).await;
                retry = retry.saturating_add(1);
                continue;
            };
            retry = 0;
            for (session, waiter) in waiters.drain(..) {
                let _ = waiter.send((commit, session.is_none_or(|it| !unheard.contains(&it))));
            }
        }
    }

    pub(crate) async fn probe(&self) -> Infallible {
        let pulse = &self.pulse;
        loop {
            if pulse.contact.is_closed() {
                pulse.contact.send_replace(None);
                pulse.probing.notified().await;
            }
            let contact = Some(self.catches_up().await);
            pulse.contact.send_if_modified(|known| std::mem::replace(known, contact) != contact);
            if contact == Some(true) {
                sleep(PROBE_EVERY).await;
            }
        }
    }

    async fn catches_up(&self) -> bool {
        matches!(timeout(PROBE_PATIENCE, self.catch_up()).await, Ok(Ok(())))
    }

    async fn catch_up(&self) -> Result<(), Trouble> {
        let (commit, _) = self.ping(None).await?;
        self.log.applied(Lane::Sessions, commit).await;
        Ok(())
    }

    async fn ping(&self, session: Option<SessionId>) -> Result<(Index, bool), Trouble> {
        if let Some(pong) = self.hear(session.as_slice()) {
            return Ok((pong.commit, pong.unheard.is_empty()));
        }
        let (waiter, answer) = oneshot::channel();
        self.pulse.waiters.lock().push((session, waiter));
        self.pulse.urgent.notify_one();
        answer.await.map_err(|_| Trouble::Unavailable)
    }

    async fn exchange(&self, sessions: Vec<SessionId>) -> Option<Pong> {
        let mut roles = self.log.role();
        let role = *roles.borrow_and_update();
        if !matches!(role, Role::Follower { .. }) {
            return self.hear(&sessions);
        }
        let (expected, answer) = oneshot::channel();
        *self.pulse.expected.lock() = Some(expected);
        self.log.ask(role, Lane::Sessions, Question::Ping(sessions).encode());
        tokio::select! {
            biased;
            pong = answer => pong.ok().flatten(),
            _ = roles.changed() => None,
        }
    }
}
