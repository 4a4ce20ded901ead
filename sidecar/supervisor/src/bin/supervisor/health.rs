//! Probes one run of the app, from its start until it fails.

use std::convert::Infallible;
use std::future::pending;
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use understudy_supervisor::{Plan, Probe};

use crate::action::{Actions, within};
use crate::fence::Fence;

/// How long an app may take to become ready, once past its startup probe if it has one.
const START_LIMIT: Duration = Duration::from_secs(600);

pub(crate) struct Health {
    pub(crate) plan: Plan,
    pub(crate) actions: Actions,
    pub(crate) fence: Fence,
    pub(crate) ready: watch::Sender<bool>,
}

impl Health {
    /// Keeps `ready` true to the app, and ends with the reason why the app must be restarted.
    pub(crate) async fn watch(&self) -> Result<Infallible, String> {
        if let Some(action) = &self.plan.post_start {
            let outcome = self.actions.perform(action, false).await;
            outcome.map_err(|failure| format!("the postStart hook {failure}"))?;
        }
        if let Some(probe) = &self.plan.startup {
            let limit = probe.initial_delay + probe.period * probe.failures;
            let outcome = self.first_success(limit, || self.probe(probe)).await;
            outcome.map_err(|failure| format!("the startup probe {failure}"))?;
        }
        tokio::select! {
            failure = self.liveness() => failure,
            failure = self.readiness() => failure,
        }
    }

    async fn liveness(&self) -> Result<Infallible, String> {
        let Some(probe) = &self.plan.liveness else { return pending().await };
        sleep(probe.initial_delay).await;
        let failure = self.streak(probe, probe.failures, Result::is_err).await.unwrap_err();
        Err(format!("the liveness probe {failure}"))
    }

    async fn readiness(&self) -> Result<Infallible, String> {
        let Some(probe) = &self.plan.readiness else {
            let outcome = self.first_success(START_LIMIT, || self.accepts_connections()).await;
            outcome.map_err(|failure| format!("the app {failure}"))?;
            self.ready.send_replace(true);
            return pending().await;
        };
        let outcome = self.first_success(START_LIMIT, || self.probe(probe)).await;
        outcome.map_err(|failure| format!("the readiness probe {failure}"))?;
        loop {
            self.ready.send_replace(true);
            let failure = self.streak(probe, probe.failures, Result::is_err).await.unwrap_err();
            tracing::warn!("the readiness probe {failure}");
            self.ready.send_replace(false);
            _ = self.streak(probe, probe.successes, Result::is_ok).await;
        }
    }

    /// Clients are waiting for the app, so this asks far more often than the probe's period.
    async fn first_success<Attempt: Future<Output = Result<(), String>>>(
        &self,
        limit: Duration,
        attempt: impl Fn() -> Attempt,
    ) -> Result<(), String> {
        let mut waited = Duration::ZERO;
        loop {
            self.fence.wait_until_paused_is(false).await;
            let began = Instant::now();
            match attempt().await {
                Err(_) if waited < limit => {}
                outcome => return outcome,
            }
            sleep((waited / 20).clamp(Duration::from_millis(2), Duration::from_secs(1))).await;
            waited += began.elapsed();
        }
    }

    /// Probes until `length` results in a row count, and returns the last of them.
    async fn streak(
        &self,
        probe: &Probe,
        length: u32,
        counts: fn(&Result<(), String>) -> bool,
    ) -> Result<(), String> {
        let mut streak = 0;
        loop {
            sleep(probe.period).await;
            self.fence.wait_until_paused_is(false).await;
            let paused = self.fence.paused();
            let outcome = self.probe(probe).await;
            // A paused app is not to blame for its silence.
            if paused.has_changed().is_ok_and(|changed| !changed) {
                streak = if counts(&outcome) { streak + 1 } else { 0 };
                if streak >= length.max(1) {
                    return outcome;
                }
            }
        }
    }

    async fn probe(&self, probe: &Probe) -> Result<(), String> {
        within(probe.timeout, self.actions.perform(&probe.action, true)).await
    }

    async fn accepts_connections(&self) -> Result<(), String> {
        let ports = &self.plan.ports;
        for &port in ports {
            if TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok() {
                return Ok(());
            }
        }
        ports.first().map_or(Ok(()), |port| Err(format!("does not listen on 127.0.0.1:{port}")))
    }
}
