//! Carries this member's writes to the primary, and to the next one if that fails.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::sleep;
use understudy_core::Instant;
use understudy_log::{Lane, Role};
use understudy_store::{Command, Outbox, Outcome};

use crate::machine::Question;
use crate::sessions::Inner;
use crate::{Sessions, Trouble};

/// How long a write may wait for a primary that is there but cannot commit.
const COMMIT_PATIENCE: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_millis(100);

type Replier = oneshot::Sender<Result<Outcome, Trouble>>;

pub(crate) struct Courier {
    pub(crate) outbox: Mutex<Outbox<Replier>>,
    /// Since when there has been no primary that takes writes.
    orphaned: Mutex<Option<Instant>>,
    posted: Notify,
}

impl Courier {
    pub(crate) fn new() -> Self {
        let outbox = Outbox::new(rand::random()).into();
        Self { outbox, orphaned: Some(Instant::now()).into(), posted: Notify::new() }
    }

    fn note_orphaned(&self, orphaned: bool) {
        let mut since = self.orphaned.lock();
        *since = orphaned.then(|| since.unwrap_or_else(Instant::now));
    }

    pub(crate) fn abandon(&self, before_serial: u64) {
        for (replier, in_doubt) in self.outbox.lock().abandon(before_serial) {
            let _ =
                replier.send(Err(if in_doubt { Trouble::InDoubt } else { Trouble::Unavailable }));
        }
    }
}

/// A write on its way. Dropping this does not take it back.
pub struct Pending(oneshot::Receiver<Result<Outcome, Trouble>>);

impl Future for Pending {
    type Output = Result<Outcome, Trouble>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(context).map(|reply| reply.unwrap_or(Err(Trouble::InDoubt)))
    }
}

impl Sessions {
    /// Commands take effect in the order of these calls, each at most once.
    pub fn submit(&self, command: &Command) -> Pending {
        let (replier, reply) = oneshot::channel();
        let courier = &self.0.courier;
        match courier.outbox.lock().push(command, replier, Instant::now()) {
            Ok(()) => courier.posted.notify_one(),
            Err(replier) => drop(replier.send(Err(Trouble::Busy))),
        }
        Pending(reply)
    }
}

impl Inner {
    /// How much longer a request may wait for a primary.
    pub(crate) fn patience(&self) -> Duration {
        let orphaned = self.courier.orphaned.lock().map(|since| Instant::now() - since);
        self.config.borrow().hold.saturating_sub(orphaned.unwrap_or_default())
    }

    pub(crate) async fn carry_writes(&self) -> Infallible {
        let courier = &self.courier;
        let mut roles = self.log.role();
        roles.mark_changed();
        let mut role = Role::Adrift;
        loop {
            if roles.has_changed().unwrap_or(false) {
                role = *roles.borrow_and_update();
                courier.outbox.lock().rewind();
            }
            let taken = takes_writes(role) && !self.log.is_short() && !self.log.is_jammed();
            courier.note_orphaned(!taken);
            while taken && let Some(proposal) = self.next_proposal() {
                match role {
                    Role::Follower { .. } => {
                        self.log.ask(role, Lane::Sessions, Question::Propose(proposal).encode());
                    }
                    _ => self.propose(&proposal),
                }
            }
            let since = courier.outbox.lock().waiting_since();
            let stuck = since.is_some_and(|since| Instant::now() - since > COMMIT_PATIENCE);
            if stuck || (!taken && self.patience().is_zero()) {
                // All at once, so that no write takes effect after an earlier one was given up.
                courier.abandon(u64::MAX);
            }
            tokio::select! {
                biased;
                Ok(()) = roles.changed() => roles.mark_changed(),
                () = courier.posted.notified() => {}
                () = sleep(CHECK_EVERY), if since.is_some() => {}
            }
        }
    }

    fn next_proposal(&self) -> Option<bytes::Bytes> {
        self.courier.outbox.lock().next_proposal()
    }
}

fn takes_writes(role: Role) -> bool {
    matches!(role, Role::Follower { .. } | Role::Primary { open: true, .. })
}
