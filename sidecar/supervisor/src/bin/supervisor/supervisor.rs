//! Drives the [`Lifecycle`]: carries out its steps, and tells it what the app does.

use std::ffi::OsString;
use std::future::pending;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{BoxStream, poll_fn, select_all};
use futures::{FutureExt, StreamExt};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};
use understudy_core::Instant;
use understudy_supervisor::{Duty, Lifecycle, Orders, Plan, Report, Step};

use crate::action::{Actions, within};
use crate::fence::Fence;
use crate::health::Health;
use crate::processes::Environment;
use crate::sidecar::Sidecar;

/// An image's STOPSIGNAL is nearly always one of these. They are held back for the drain.
const STOP_SIGNALS: [Signal; 3] = [Signal::TERM, Signal::INT, Signal::QUIT];
const FORWARDED_SIGNALS: [Signal; 4] = [Signal::HUP, Signal::USR1, Signal::USR2, Signal::WINCH];
/// Old failures drop out of the report with time alone.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

type Work = BoxFuture<'static, Result<(), String>>;

pub(crate) struct Supervisor {
    command: Vec<OsString>,
    plan: Plan,
    actions: Actions,
    fence: Fence,
    lifecycle: Lifecycle,
    ready: watch::Sender<bool>,
    exited: watch::Sender<bool>,
    /// Ends with the reason why the running app has failed.
    monitor: Option<AbortOnDropHandle<String>>,
    stop_signal: Option<Signal>,
}

impl Supervisor {
    pub(crate) fn new(command: Vec<OsString>, plan: Plan, actions: Actions, fence: Fence) -> Self {
        let (lifecycle, ready, exited) = Default::default();
        let (monitor, stop_signal) = (None, None);
        Self { command, plan, actions, fence, lifecycle, ready, exited, monitor, stop_signal }
    }

    pub(crate) async fn run(mut self) -> anyhow::Result<()> {
        let mut signals = signals()?;
        let (orders_sender, mut orders_updates) = watch::channel(Orders::default());
        let (reports, reports_receiver) = watch::channel(Report::default());
        let (fence, actions) = (self.fence.clone(), self.actions.clone());
        let sidecar = Sidecar { fence, actions, orders: orders_sender, reports: reports_receiver };
        tokio::spawn(sidecar.stay_connected());

        let (mut ready, mut paused) = (self.ready.subscribe(), self.fence.paused());
        let (mut step, mut work): (Step, Work) = (Step::Settled, pending().boxed());
        loop {
            let (now, orders) = (Instant::now(), orders_updates.borrow_and_update().clone());
            self.actions.processes.set_environment(environment(&orders.duty));
            let next = self.lifecycle.next(now, &orders);
            if next == Step::Exit {
                return Ok(());
            }
            if interrupts(&next, &step) {
                drop(work);
                self.lifecycle.begin(&next);
                self.fence.guard(self.lifecycle.leads());
                work = self.begin(&next);
                step = next;
            }
            let report = self.lifecycle.report(now, &orders, self.stop_signal.is_some());
            reports.send_if_modified(|last| std::mem::replace(last, report.clone()) != report);

            tokio::select! {
                outcome = &mut work => {
                    if let Err(failure) = &outcome {
                        warn!("{failure}");
                    }
                    self.lifecycle.finish(Instant::now(), &orders, &step, outcome);
                    self.fence.guard(self.lifecycle.leads());
                    (step, work) = (Step::Settled, pending().boxed());
                }
                failure = failure_of(&mut self.monitor) => {
                    if !matches!(step, Step::Stop { .. }) {
                        warn!("{failure}");
                        self.lifecycle.on_failure(Instant::now(), failure);
                    }
                }
                Ok(()) = ready.changed() => self.lifecycle.on_ready(*ready.borrow_and_update()),
                Ok(()) = paused.changed() => match *paused.borrow_and_update() {
                    true => warn!("paused the app: the mandate has run out"),
                    false => info!("the pause is over"),
                },
                Some(signal) = signals.next() => match STOP_SIGNALS.contains(&signal) {
                    true => self.stop_signal = Some(signal),
                    false => self.actions.processes.signal_app(signal),
                },
                _ = orders_updates.changed() => {}
                () = sleep(REPORT_INTERVAL) => {}
            }
        }
    }

    fn begin(&mut self, step: &Step) -> Work {
        let (actions, fence) = (self.actions.clone(), self.fence.clone());
        match step.clone() {
            Step::Start { leads } => {
                info!(term = leads.map(|term| term.0), "starting the app");
                self.start();
                async { Ok(()) }.boxed()
            }
            Step::Promote { hook: Some(hook), .. } | Step::Follow { hook: Some(hook), .. } => {
                info!("running the {} hook", hook.name);
                async move {
                    fence.wait_until_paused_is(false).await;
                    actions.hook(&hook, false).await.map(drop)
                }
                .boxed()
            }
            Step::Promote { .. } | Step::Follow { .. } => async { Ok(()) }.boxed(),
            Step::Demote { hook, by } => {
                info!("running the demote hook");
                async move { within(by - Instant::now(), actions.hook(&hook, false)).await.map(drop) }
                    .boxed()
            }
            Step::Stop { by } => {
                info!("stopping the app");
                self.stop(by)
            }
            Step::Kill => {
                info!("killing the app");
                self.monitor = None;
                async move { actions.processes.kill_all().await }.map(Ok).boxed()
            }
            Step::Wait(until) => sleep(until - Instant::now()).map(Ok).boxed(),
            Step::Settled | Step::Exit => pending().boxed(),
        }
    }

    fn start(&mut self) {
        self.ready.send_replace(false);
        self.exited = watch::Sender::new(false);
        let (plan, ready) = (self.plan.clone(), self.ready.clone());
        let health =
            Health { plan, actions: self.actions.clone(), fence: self.fence.clone(), ready };
        let (command, exited) = (self.command.clone(), self.exited.clone());
        let monitor = async move {
            health.fence.wait_until_paused_is(false).await;
            let exit = match health.actions.processes.start_app(&command) {
                Ok(exit) => exit,
                Err(failure) => {
                    exited.send_replace(true);
                    return failure;
                }
            };
            // The exit is awaited apart from the probes, because a stop outlasts them.
            let exit = tokio::spawn(async move {
                let status = exit.await.map_or_else(|error| error.to_string(), |it| it.to_string());
                exited.send_replace(true);
                status
            });
            tokio::select! {
                Ok(status) = exit => format!("the app ended with {status}"),
                Err(failure) = health.watch() => failure,
            }
        };
        self.monitor = Some(AbortOnDropHandle::new(tokio::spawn(monitor)));
    }

    fn stop(&mut self, by: Instant) -> Work {
        self.monitor = None;
        let (actions, fence) = (self.actions.clone(), self.fence.clone());
        let (pre_stop, signal) = (self.plan.pre_stop.clone(), self.stop_signal);
        // With our sender gone, the wait below also ends if the app was never spawned.
        let mut exited = std::mem::take(&mut self.exited).subscribe();
        async move {
            let in_good_order = async {
                if let Some(action) = pre_stop
                    && let Err(failure) = actions.perform(&action, false).await
                {
                    warn!("the preStop hook {failure}");
                }
                actions.processes.signal_app(signal.unwrap_or(Signal::TERM));
                _ = exited.wait_for(|&exited| exited).await;
            };
            tokio::select! {
                _ = timeout(by - Instant::now(), in_good_order) => {}
                () = fence.wait_until_paused_is(true) => {}
            }
            actions.processes.kill_all().await;
            Ok(())
        }
        .boxed()
    }
}

/// Hooks and stops run to their end, in order. Only a kill cuts a hook short, and nothing a stop:
/// the fence ends that if the mandate does.
fn interrupts(next: &Step, current: &Step) -> bool {
    match current {
        Step::Settled | Step::Wait(_) => next != current,
        Step::Stop { .. } | Step::Kill => false,
        _ => *next == Step::Kill,
    }
}

async fn failure_of(monitor: &mut Option<AbortOnDropHandle<String>>) -> String {
    let Some(running) = monitor else { return pending().await };
    let failure = running.await.unwrap_or_else(|error| error.to_string());
    *monitor = None;
    failure
}

fn environment(duty: &Duty) -> Environment {
    let (role, term, primary) = match duty {
        Duty::Lead { term, me } => ("primary", term.to_string(), Some(me)),
        Duty::Follow { term, primary } => ("replica", term.to_string(), primary.as_ref()),
        Duty::Resign { term, .. } => ("replica", term.to_string(), None),
        Duty::Exit { .. } => ("replica", String::new(), None),
    };
    vec![
        ("UNDERSTUDY_ROLE", role.into()),
        ("UNDERSTUDY_TERM", term),
        ("UNDERSTUDY_PRIMARY", primary.map(|it| it.name.to_string()).unwrap_or_default()),
        ("UNDERSTUDY_PRIMARY_IP", primary.map(|it| it.ip.to_string()).unwrap_or_default()),
    ]
}

fn signals() -> std::io::Result<BoxStream<'static, Signal>> {
    let mut streams = Vec::new();
    for kind in STOP_SIGNALS.into_iter().chain(FORWARDED_SIGNALS) {
        let mut arrivals = signal(SignalKind::from_raw(kind.as_raw()))?;
        streams.push(poll_fn(move |cx| arrivals.poll_recv(cx)).map(move |()| kind));
    }
    Ok(select_all(streams).boxed())
}
