//! Turns the election's outcome into what the app, the proxy and the replication do, in order.

mod handover;
mod moves;
mod senses;
mod temper;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{info, warn};
use understudy_core::{Instant, Term};
use understudy_crds::lease::Report;
use understudy_proxy::Proxy;
use understudy_supervisor::Duty;

use self::moves::{Mood, Move};
pub(crate) use self::senses::{Senses, Situation};
use crate::app::App;
use crate::elector::ElectionHandle;
use crate::notify;
use crate::pod::Pod;
use crate::replication::Replication;

/// The part of the grace period that is kept for the last changes and the release.
const LAST_WORDS: Duration = Duration::from_secs(2);
const RETRY_MOVE: Duration = Duration::from_secs(5);

pub(crate) struct Conductor {
    pod: Arc<Pod>,
    senses: Senses,
    election: ElectionHandle,
    app: App,
    proxy: Proxy,
    replication: Replication,
    mood: watch::Sender<Mood>,
    report: watch::Sender<Report>,
}

impl Conductor {
    pub(crate) fn new(
        pod: Arc<Pod>,
        senses: Senses,
        election: ElectionHandle,
        app: App,
        proxy: Proxy,
        replication: Replication,
    ) -> Self {
        let (mood, report) = Default::default();
        Self { pod, senses, election, app, proxy, replication, mood, report }
    }

    /// What people should know about the app and the moves.
    pub(crate) fn report(&self) -> watch::Receiver<Report> {
        self.report.subscribe()
    }

    /// Returns when the process should end.
    pub(crate) async fn run(self, mut terminate: Signal) {
        let life = async {
            while let Some(term) = self.follow().await {
                info!(term = term.0, "taking office");
                let deposed =
                    self.senses.until(|it| (it.outlook.leads != Some(term)).then_some(()));
                tokio::select! {
                    biased;
                    () = deposed => info!(term = term.0, "out of office"),
                    () = self.hold_office(term) => {}
                }
                self.proxy.close();
                self.mood.send_modify(|mood| mood.handing_over = false);
            }
            self.proxy.drain(self.drain_deadline()).await;
            self.order(Duty::Exit { by: self.stop_deadline() });
            std::future::pending().await
        };
        // The kubelet says this once the app's container has ended, or when we are to restart.
        let end = async {
            terminate.recv().await;
            let Some(since) = self.mood.borrow().leaving_since else { return };
            let last_moment = since + self.pod.settings.grace_period.saturating_sub(LAST_WORDS / 2);
            sleep((since + self.pod.settings.linger).min(last_moment) - Instant::now()).await;
            self.proxy.shutdown(last_moment).await;
        };
        tokio::select! {
            biased;
            () = self.keep_up() => {}
            () = self.measure_position() => {}
            () = life => {}
            () = end => {}
        }
    }

    /// Serves as a replica, and returns the term that this member comes to lead, if it ever does.
    async fn follow(&self) -> Option<Term> {
        self.senses
            .until(|it| {
                let leaving = self.mood.borrow().leaving_since.is_some();
                let primary = it.view.primary.clone().filter(|_| !it.view.is_primary());
                self.order_unless_down(it, Duty::Follow { term: it.view.term, primary });
                match it.outlook.leads {
                    Some(term) => (it.outlook.acting || leaving).then_some(Some(term)),
                    None => leaving.then_some(None),
                }
            })
            .await
    }

    /// Runs until it is dropped, which is when the term has ended.
    async fn hold_office(&self, term: Term) {
        let mut notifications = None;
        loop {
            let reason = match self.replication.take_office(term).await {
                Ok(()) => self.serve(term, &mut notifications).await,
                Err(error) => {
                    warn!(error = format!("{error:#}"), "cannot take office");
                    self.mood.send_modify(|mood| mood.temper.strike(Instant::now()));
                    self.resign(term).await;
                    sleep(RETRY_MOVE / 5).await;
                    self.election.release(term, None).await;
                    return std::future::pending().await;
                }
            };
            info!(?reason, "handing over");
            let Err(why) = self.hand_over(term, &reason).await else {
                return std::future::pending().await;
            };
            warn!(why, "staying in office");
            self.mood.send_modify(|mood| {
                mood.handing_over = false;
                mood.settle_until = Instant::now() + RETRY_MOVE;
                if let Move::Requested { id, .. } = reason {
                    mood.refused = Some((id, why));
                }
            });
        }
    }

    /// Lets traffic in whenever the app is in its role, until there is a reason to move.
    async fn serve(&self, term: Term, notifications: &mut Option<JoinSet<()>>) -> Move {
        let mut open = false;
        self.senses
            .until(|it| {
                self.order_unless_down(it, Duty::Lead { term, me: it.view.me.clone() });
                match (it.serves_in(term), std::mem::replace(&mut open, it.serves_in(term))) {
                    (true, false) => {
                        info!(term = term.0, "serving");
                        self.proxy.open(term);
                        notifications
                            .get_or_insert_with(|| notify::all(&self.pod, &it.roster, term));
                    }
                    (false, true) => self.proxy.close(),
                    _ => {}
                }
                moves::decide(term, self.pod.settings.grace_period, it, &self.mood.borrow())
            })
            .await
    }

    fn order_unless_down(&self, it: &Situation, duty: Duty) {
        let down = self.mood.borrow().keeps_app_down(it);
        self.order(if down {
            Duty::Resign { term: it.view.term, by: Instant::ZERO }
        } else {
            duty
        });
    }

    fn order(&self, duty: Duty) {
        self.app
            .orders
            .send_if_modified(|orders| std::mem::replace(&mut orders.duty, duty.clone()) != duty);
    }

    fn drain_deadline(&self) -> Instant {
        Instant::now() + self.pod.settings.grace_period / 3
    }

    fn stop_deadline(&self) -> Instant {
        let grace = self.pod.settings.grace_period;
        let start = self.mood.borrow().leaving_since.unwrap_or_else(Instant::now);
        start + (grace - LAST_WORDS.min(grace / 4))
    }
}
