//! What holds in every role: the supervisor's orders, the stance in elections, and the report.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{debug, info};
use understudy_core::Instant;
use understudy_crds::Standby;
use understudy_crds::lease::Finding;
use understudy_crds::status::{READY, REDUNDANT};
use understudy_election::Position;
use understudy_supervisor::{Duty, Hook, Hooks, Orders};

use super::moves::Mood;
use super::{Conductor, Situation};
use crate::elector::Stance;

/// An app that is up within this time is not worth a word in the status.
const QUICK_START: Duration = Duration::from_secs(2);

impl Conductor {
    pub(super) fn is_hot(&self) -> bool {
        self.pod.settings.standby == Standby::Hot
    }

    pub(super) async fn keep_up(&self) {
        let (mut senses, mut moods) = (self.senses.clone(), self.mood.subscribe());
        let mut down_since = None;
        // The supervisor and the election each wait for a first word, even one that changes nothing.
        self.app.orders.send_modify(|_| {});
        self.election.stance.send_modify(|_| {});
        loop {
            let it = senses.now();
            self.update_mood(&it);
            let mood = moods.borrow_and_update().clone();
            self.app.orders.send_if_modified(|orders| {
                let new = Orders {
                    hot: self.is_hot(),
                    hooks: hooks(&it),
                    duty: orders.duty.clone(),
                    restart_in_office: !it.yields_on_failure(),
                };
                std::mem::replace(orders, new.clone()) != new
            });
            self.election.stance.send_if_modified(|stance| {
                let new = Stance {
                    position: stance.position,
                    reluctant: mood.temper.is_reluctant(it.now),
                    departing: mood.leaving_since.is_some(),
                    handing_over: mood.handing_over,
                };
                std::mem::replace(stance, new) != new
            });
            self.proxy.set_worker_ready(self.is_worker(&it, &mood));

            let down =
                it.outlook.leads.is_some_and(|term| !it.serves_in(term)) && !mood.handing_over;
            down_since = down_since.or(Some(it.now)).filter(|_| down);
            let finding =
                app_finding(&it, down_since.is_some_and(|since| it.now >= since + QUICK_START));
            self.report.send_if_modified(|report| {
                let new = (Vec::from_iter(finding), mood.refused);
                let old = (std::mem::take(&mut report.findings), report.refused.take());
                (report.findings, report.refused) = new.clone();
                old != new
            });
            tokio::select! {
                () = senses.changed() => {}
                _ = moods.changed() => {}
            }
        }
    }

    fn update_mood(&self, it: &Situation) {
        let told = it.app.as_ref().is_some_and(|app| app.terminating);
        let deleted = it.roster.member(&self.pod.uid).is_some_and(|me| me.terminating);
        self.mood.send_if_modified(|mood| {
            let before = mood.clone();
            mood.temper.observe(it.now, self.is_hot(), it.app.as_ref());
            if std::mem::replace(&mut mood.has_container, it.app.is_some()) && it.app.is_none() {
                mood.lost_container_in = it.outlook.leads.or(mood.lost_container_in);
            }
            if (told || deleted) && mood.leaving_since.is_none() {
                info!("the pod is terminating");
                mood.leaving_since = Some(it.now);
                self.proxy.leave();
            }
            *mood != before
        });
    }

    fn is_worker(&self, it: &Situation, mood: &Mood) -> bool {
        let in_role = it.app.as_ref().is_some_and(|app| {
            app.ready && matches!(app.settled, Some(Duty::Follow { .. } | Duty::Lead { .. }))
        });
        self.is_hot()
            && in_role
            && it.outlook.ready
            && !mood.handing_over
            && mood.leaving_since.is_none()
    }

    /// Runs the `position` hook over and over, but only while a change of primary is near.
    pub(super) async fn measure_position(&self) {
        let set = |position| {
            let stance = &self.election.stance;
            stance.send_if_modified(|stance| {
                std::mem::replace(&mut stance.position, position) != position
            });
        };
        let mut wanted_since = None;
        loop {
            let (hook, since) = (self.senses)
                .until(|it| {
                    let hook = hooks(it).position.filter(|_| self.is_hot());
                    wanted_since = wanted_since.filter(|_| it.outlook.wants_position);
                    if wanted_since.is_none() || hook.is_none() {
                        set(if hook.is_some() { Position::Pending } else { Position::Unknown });
                    }
                    let hook = hook.filter(|_| it.outlook.wants_position)?;
                    Some((hook, *wanted_since.get_or_insert(it.now)))
                })
                .await;
            // An app that is starting may turn out to have the most.
            let started = self.senses.until(|it| {
                let app = it.app.as_ref()?;
                (app.ready || (!app.running && (app.settled.is_some() || app.failures > 0)))
                    .then_some(())
            });
            _ = timeout((since + hook.timeout) - Instant::now(), started).await;
            let position = self.position(hook).await.inspect_err(|why| debug!(why, "no position"));
            set(position.map_or(Position::Unknown, Position::At));
            sleep(
                ((Instant::now() - since) / 10)
                    .clamp(Duration::from_millis(5), Duration::from_secs(1)),
            )
            .await;
        }
    }

    pub(super) async fn position(&self, hook: Hook) -> Result<u64, String> {
        let output = self.app.run(hook).await?;
        let parsed = output.trim().parse();
        parsed.map_err(|_| format!("the position hook printed {output:?}, not a whole number"))
    }
}

pub(super) fn hooks(it: &Situation) -> Hooks {
    let hooks = &it.roster.spec.hooks;
    let hook = |name: &str, command: &Vec<String>| {
        let hook =
            || Hook { name: name.into(), command: command.clone(), timeout: hooks.timeout.0 };
        (!command.is_empty()).then(hook)
    };
    Hooks {
        promote: hook("promote", &hooks.promote),
        follow: hook("follow", &hooks.follow),
        demote: hook("demote", &hooks.demote),
        position: hook("position", &hooks.position),
    }
}

fn app_finding(it: &Situation, down_in_office: bool) -> Option<Finding> {
    let name = &it.view.me.name;
    let failure = it.app.as_ref().and_then(|app| app.failure.as_ref());
    let unready = it.outlook.leads.is_some_and(|term| it.serves_in(term))
        && it.app.as_ref().is_some_and(|app| !app.ready);
    let settled = it.app.as_ref().is_some_and(|app| app.settled.is_some());
    let (condition, reason, what) = match failure {
        Some(failure) if down_in_office => (READY, "AppFailing", failure.as_str()),
        None if down_in_office => {
            (READY, "AppStarting", "the app has yet to listen or pass its probes")
        }
        _ if unready => (READY, "AppNotReady", "the app fails its readiness probe"),
        Some(failure) if !settled && it.outlook.leads.is_none() => {
            (REDUNDANT, "AppFailing", failure.as_str())
        }
        _ => return None,
    };
    Some(Finding::new(condition, reason, format!("on {name}, {what}: see `kubectl logs {name}`")))
}
