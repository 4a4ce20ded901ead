use std::time::Duration;

use http::StatusCode;
use http::request::Parts;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::info;
use understudy_core::{Instant, View};

use super::Client;
use super::hold::Hold;
use super::rejection::Rejection;
use super::target::{Target, Wish};
use crate::balance::{Outcome, work_of};
use crate::message::{Body, Duty, Failure, Replay, Reply, Request, headers};
use crate::{Cause, Policy, Protocol};

impl Client {
    /// Gets a reply to `request` from whichever member should give it.
    pub(super) async fn dispatch(&self, request: Request) -> Result<Reply, Rejection> {
        let (policy, arrived) = (self.port.policy.load_full(), Instant::now());
        self.port.budget.lock().count_request(arrived);
        let mut journey = Journey::new(self, &policy, request);
        let outcome = match policy.timeouts.request {
            None => journey.run().await,
            Some(limit) => {
                Box::pin(timeout(limit, journey.run())).await.unwrap_or(Err(Rejection::Timeout))
            }
        };

        let status = match &outcome {
            Ok(reply) => reply.status(),
            Err(rejection) => self.count(*rejection).status(),
        };
        let took = Instant::now() - arrived;
        self.port.metrics.answered(status, took);
        if policy.access_log {
            journey.log(status, took);
        }
        outcome
    }

    pub(super) fn count(&self, rejection: Rejection) -> Rejection {
        self.shared.metrics.rejected(&self.port.config.name, &format!("{rejection:?}"));
        rejection
    }
}

/// One request's attempts, from its arrival to the head of its reply.
struct Journey<'a> {
    client: &'a Client,
    policy: &'a Policy,
    head: Parts,
    body: Replay,
    wish: Wish,
    views: watch::Receiver<View>,
    hold: Option<Hold>,
    retries: u32,
    last_target: Option<Target>,
}

impl<'a> Journey<'a> {
    fn new(client: &'a Client, policy: &'a Policy, request: Request) -> Self {
        let (head, body) = request.into_parts();
        let destination = match client.port.config.protocol {
            Protocol::Tcp => policy.stream_destination(),
            Protocol::Http | Protocol::Grpc => policy.destination(&head.method, head.uri.path()),
        };
        let affinity = policy.affinity.as_ref();
        let wish = Wish {
            destination,
            preference: affinity.and_then(|it| it.preference(&head.headers, client.ip)),
            work: work_of(headers::content_length(&head.headers)),
            tried: Vec::new(),
            refused: Vec::new(),
        };
        let (body, views) = (Replay::new(body), client.shared.view.clone());
        Self { client, policy, head, body, wish, views, hold: None, retries: 0, last_target: None }
    }

    async fn run(&mut self) -> Result<Reply, Rejection> {
        let mut body = self.body.rewind();
        loop {
            let target = match self.target() {
                Some(target) if self.hold.is_none() => target,
                _ => Box::pin(self.hold()).await?,
            };
            let began = target.balanced.map(|_| Instant::now());
            let outcome = self.attempt(&target, body.ok_or(Rejection::Reset)?).await;
            if outcome.is_err() && self.body.source_failed() {
                return Err(Rejection::BrokenBody);
            }
            let cause = self.judge(&target, &outcome, began);
            let target = self.last_target.insert(target);
            let (id, duty, balanced) = (target.id, target.duty, target.balanced);

            // A primary that is not there yet is waited for. That costs no retry.
            let absent = duty == Duty::Primary && cause == Some(Cause::ConnectFailure);
            if absent || outcome.as_ref().is_err_and(|failure| *failure == Failure::Refused) {
                body = self.body.rewind();
                if balanced.is_some() {
                    self.wish.refused.push(id);
                } else {
                    Box::pin(self.pause()).await?;
                }
                continue;
            }
            let Some((pause, rewound)) = cause.and_then(|cause| self.plan_retry(cause)) else {
                return self.finish(outcome, balanced);
            };
            // Dropping the attempt cancels it, so that the next cannot queue behind its locks.
            drop(outcome);
            (body, self.hold) = (Some(rewound), None);
            self.wish.tried.push(id);
            Box::pin(sleep(pause.max(Duration::from_millis(1)))).await;
        }
    }

    fn target(&mut self) -> Option<Target> {
        let Client { shared, port, .. } = self.client;
        self.wish.target(shared, port, self.policy, &self.views.borrow_and_update())
    }

    /// Waits for a member that looks ready. Asking first is cheaper than sending the body again.
    async fn hold(&mut self) -> Result<Target, Rejection> {
        loop {
            if let Some(target) = self.target() {
                let (Some(link), Some(hold), None) = (&target.link, &self.hold, target.balanced)
                else {
                    return Ok(target);
                };
                let asking = link.serves_as_primary(&self.client.port);
                match hold.wait(&mut self.views, asking).await? {
                    Some(true) => return Ok(target),
                    Some(false) => {}
                    None => continue,
                }
            }
            self.pause().await?;
        }
    }

    async fn pause(&mut self) -> Result<(), Rejection> {
        let shared = &self.client.shared;
        let hold = match &mut self.hold {
            Some(hold) => hold,
            none => none.insert(Hold::begin(shared, self.policy.timeouts.hold)?),
        };
        self.wish.refused.clear();
        hold.pause(shared, &mut self.views).await
    }

    async fn attempt(&mut self, target: &Target, body: Body) -> Result<Reply, Failure> {
        let Client { shared, port, .. } = self.client;
        let request = Request::from_parts(self.head.clone(), body);
        let views = &mut self.views;
        let sending = async move {
            let Some(link) = &target.link else {
                return shared.app.serve(port, target.duty, request, None).await;
            };
            let superseded = async {
                if views.changed().await.is_err() {
                    std::future::pending().await
                }
            };
            Box::pin(link.send(port, target.duty, request, superseded)).await
        };
        match self.policy.timeouts.attempt {
            None => sending.await,
            Some(limit) => Box::pin(timeout(limit, sending)).await.unwrap_or(Err(Failure::Timeout)),
        }
    }

    /// What went wrong with an attempt, if anything. The balancer learns from one that it chose,
    /// which `began` then.
    fn judge(
        &self,
        target: &Target,
        outcome: &Result<Reply, Failure>,
        began: Option<Instant>,
    ) -> Option<Cause> {
        let cause = match outcome {
            Ok(reply) => {
                let code = reply.status().as_u16();
                let chosen = self.policy.retry.on.contains(&Cause::Status(code));
                (chosen || matches!(code, 502..=504)).then_some(Cause::Status(code))
            }
            Err(Failure::Refused) => return None,
            Err(Failure::Unreachable) => Some(Cause::ConnectFailure),
            Err(Failure::Reset) => Some(Cause::Reset),
            Err(Failure::Timeout) => Some(Cause::Timeout),
        };
        if let Some(began) = began {
            let (mut balancer, now) = (self.client.port.balancer.lock(), Instant::now());
            // A worker that refuses everything at once must not make the others look slow.
            if outcome.as_ref().is_ok_and(did_the_job) {
                balancer.speeds.record(target.id, now - began, now);
            }
            let outcome = match cause {
                None => Outcome::Served,
                Some(Cause::ConnectFailure) => Outcome::Unreachable,
                Some(_) => Outcome::Failed,
            };
            balancer.record(target.id, outcome, now);
        }
        cause
    }

    /// The pause before the next attempt and its body, if there is to be one.
    fn plan_retry(&mut self, cause: Cause) -> Option<(Duration, Body)> {
        let (Client { shared, port, .. }, retry) = (self.client, &self.policy.retry);
        let idempotent = port.config.protocol != Protocol::Tcp && self.head.method.is_idempotent();
        let pause = retry.pause(cause, idempotent, self.retries, rand::random())?;
        // An attempt that never arrived put no load on the app, and the work of a member that is
        // gone only moves.
        let moves = cause == Cause::Reset && retry.budget_percent > 0 && self.target_is_gone();
        let adds_load = cause.may_have_arrived() && !moves;
        if adds_load && !port.budget.lock().spend(retry.budget_percent, Instant::now()) {
            return None;
        }
        let body = self.body.rewind()?;
        self.retries += 1;
        shared.metrics.retried(&port.config.name, cause.name());
        Some((pause, body))
    }

    /// Whether the member of the last attempt has been rested as a worker, or replaced as primary.
    fn target_is_gone(&self) -> bool {
        self.last_target.as_ref().is_some_and(|target| match target.balanced {
            Some(_) => self.client.port.balancer.lock().is_resting(target.id, Instant::now()),
            None => self.views.borrow().primary.as_ref().is_none_or(|it| it.id != target.id),
        })
    }

    fn finish(
        &self,
        outcome: Result<Reply, Failure>,
        balanced: Option<u64>,
    ) -> Result<Reply, Rejection> {
        let mut reply = outcome.map_err(|failure| match failure {
            Failure::Refused | Failure::Unreachable => Rejection::Unreachable,
            Failure::Reset => Rejection::Reset,
            Failure::Timeout => Rejection::Timeout,
        })?;
        if let (Some(affinity), Some(key)) = (&self.policy.affinity, balanced) {
            affinity.remember(self.wish.preference, key, reply.headers_mut());
        }
        Ok(reply)
    }

    /// The query is left out, since it often holds secrets.
    fn log(&self, status: StatusCode, took: Duration) {
        let Client { shared, port, ip } = self.client;
        let is_http = port.config.protocol != Protocol::Tcp;
        let member = self.last_target.as_ref().map(|target| match &target.link {
            Some(link) => link.member.name.clone(),
            None => shared.view.borrow().me.name.clone(),
        });
        info!(
            target: "access",
            port = port.config.name,
            client = %ip,
            method = is_http.then(|| self.head.method.as_str()),
            path = is_http.then(|| self.head.uri.path()),
            status = status.as_u16(),
            member = member.as_deref(),
            retries = self.retries,
            seconds = took.as_secs_f64(),
        );
    }
}

/// A gRPC call that fails outright has its status in the head.
fn did_the_job(reply: &Reply) -> bool {
    reply.status().is_success() && reply.headers().get("grpc-status").is_none_or(|it| it == "0")
}
