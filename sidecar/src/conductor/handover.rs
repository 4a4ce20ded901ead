//! A planned move: hold and drain, stop or demote, ship, release.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use understudy_core::{Instant, Term};
use understudy_election::Position;
use understudy_supervisor::Duty;

use super::Conductor;
use super::moves::Move;

/// When a container's PID 1 has died, the kernel needs a moment to kill the rest.
const CONTAINER_TEARDOWN: Duration = Duration::from_millis(200);

impl Conductor {
    /// On an error, the term goes on and the caller must take office again.
    pub(super) async fn hand_over(&self, term: Term, reason: &Move) -> Result<(), String> {
        let wanted = if let Move::Requested { to, .. } = reason { to.as_deref() } else { None };
        let successor = || self.senses.clone().now().successor(wanted);
        // A terminating pod cannot stay in office, so for it nothing calls the move off.
        let insist = |outcome: Result<(), String>| {
            outcome.or_else(|why| match reason {
                Move::Leaving => {
                    tracing::warn!(why, "leaving all the same");
                    Ok(())
                }
                _ => Err(why),
            })
        };
        if *reason != Move::Leaving {
            successor()?;
            if !self.election.reaches_api_server().await {
                return Err("the API server cannot be reached, so nobody could take over".into());
            }
        }
        self.mood.send_modify(|mood| {
            mood.handing_over = true;
            if *reason == Move::Unfit && !mood.temper.is_reluctant(Instant::now()) {
                mood.temper.strike(Instant::now());
            }
        });
        // A reply that is held for a commit would use up the whole drain.
        tokio::select! {
            biased;
            _ = self.proxy.drain(self.drain_deadline()) => {}
            () = self.replication.stuck() => {}
        }

        // A stopped app can tell no position and send no data, so it is waited for while it runs.
        // One that was only demoted may have taken writes of its own until then.
        let planned = *reason != Move::Unfit;
        if planned && self.app.orders.borrow().hooks.demote.is_none() {
            insist(self.await_catch_up(wanted).await)?;
        }
        self.resign(term).await;
        if planned {
            insist(self.await_catch_up(wanted).await)?;
        }

        let limit = (self.stop_deadline() + super::LAST_WORDS / 2) - Instant::now();
        let shipped = match timeout(limit, self.replication.hand_over(term)).await {
            Ok(outcome) => {
                outcome.map_err(|error| format!("cannot ship the last changes: {error:#}"))
            }
            Err(_) => Err("the last changes could not be shipped in time".into()),
        };
        // A ballot compares the members' positions, and leaves out one that may have kept changes.
        let successor = if planned {
            insist(shipped.and_then(|()| successor().map(drop)))?;
            successor().ok()
        } else {
            None
        };
        self.election.release(term, successor.map(|member| member.id)).await;
        Ok(())
    }

    /// Returns once the app can no longer act as primary.
    pub(super) async fn resign(&self, term: Term) {
        let duty = Duty::Resign { term, by: self.stop_deadline() };
        self.order(duty.clone());
        loop {
            let confirmed = self.senses.until(|it| match &it.app {
                Some(app) => (app.settled.as_ref() == Some(&duty)).then_some(true),
                None => Some(false),
            });
            if confirmed.await {
                return;
            }
            sleep(CONTAINER_TEARDOWN).await;
            if self.app.reports.borrow().is_none() {
                return;
            }
        }
    }

    /// Waits until the successor's app has all that this one has, by the `position` hook.
    async fn await_catch_up(&self, wanted: Option<&str>) -> Result<(), String> {
        let Some(hook) = self.app.orders.borrow().hooks.position.clone() else { return Ok(()) };
        let it = self.senses.clone().now();
        if !it.app.as_ref().is_some_and(|app| app.running) || !self.is_hot() {
            return Ok(());
        }
        let (successor, limit) =
            (it.successor(wanted)?, hook.timeout.min(self.drain_deadline() - it.now));
        let own = Position::At(self.position(hook).await?);
        let caught_up = self.senses.until(|it| {
            let mut successors = it.outlook.successors.iter();
            successors
                .any(|(member, profile)| *member == successor && profile.position >= own)
                .then_some(())
        });
        timeout(limit, caught_up)
            .await
            .map_err(|_| format!("{}'s app did not catch up", successor.name))
    }
}
