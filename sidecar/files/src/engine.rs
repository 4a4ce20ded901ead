//! The thread that owns the index. It runs jobs, and then lets its role do what is due.

use std::sync::mpsc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::watch;
use tracing::{info, warn};
use understudy_core::{Backoff, Instant, Problem, Term};
use understudy_log::{Entry, Role};

use crate::error::Result;
use crate::primary::{Primary, Waiter};
use crate::replica::Replica;
use crate::report::{Report, problem, some_of};
use crate::shared::{Job, lock};
use crate::store::Store;
use crate::transfer::Need;
use crate::{Error, aside};

/// Events are taken in batches this far apart, unless a job comes, so that an app's every write
/// does not wake this thread.
const EVENT_INTERVAL: Duration = Duration::from_millis(5);
const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// A report that has problems or waiting files goes stale by itself.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The index is made durable this long after it changed, if nothing needed that sooner.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(5);
const RECOVERY: Backoff = Backoff::doubling(Duration::from_millis(100), Duration::from_secs(5));
/// A fault stays in the status, and counts toward the backoff, until this long after it ended.
const FAULT_MEMORY: Duration = Duration::from_secs(10);

pub(crate) struct Engine {
    pub(crate) store: Store,
    pub(crate) replica: Replica,
    pub(crate) primary: Option<Primary>,
    pub(crate) role: watch::Receiver<Role>,
    /// When this member began to be unfit to lead.
    pub(crate) impaired_since: Option<Instant>,
    /// A primary whose node has rebooted lets others lead until then.
    pub(crate) yields_until: Instant,
    pub(crate) stopping: bool,
    fault: Option<Fault>,
    checkpoint_at: Instant,
    report_at: Instant,
    listen_at: Instant,
}

struct Fault {
    message: String,
    count: u32,
    /// When to try again, or `None` once that has worked.
    retry_at: Option<Instant>,
    at: Instant,
}

impl Engine {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            role: store.shared.log.role(),
            store,
            replica: Replica::new(false),
            primary: None,
            impaired_since: None,
            yields_until: Instant::ZERO,
            stopping: false,
            fault: None,
            checkpoint_at: Instant::NEVER,
            report_at: Instant::ZERO,
            listen_at: Instant::ZERO,
        }
    }

    pub(crate) fn run(mut self, jobs: mpsc::Receiver<Job>) {
        while !self.stopping {
            self.wait();
            jobs.try_iter().take(4096).for_each(|job| job(&mut self));
            let outcome = self.step();
            self.heed(outcome.err().as_ref());
        }
        self.store.shared.gate.close();
    }

    fn wait(&mut self) {
        let (shared, now) = (&self.store.shared, Instant::now());
        let mut wake = match (self.retry_at(), &self.primary) {
            (Some(retry_at), _) => retry_at,
            (None, Some(primary)) => primary.next_wake(&self.store).min(self.checkpoint_at),
            (None, None) => self.replica.next_wake(&self.store).min(self.checkpoint_at),
        };
        let watching =
            self.retry_at().is_none() && (self.primary.is_some() || !self.store.is_sovereign());
        let eager = self.primary.as_ref().is_some_and(Primary::is_eager);
        let mut sources = vec![PollFd::new(&shared.bell, PollFlags::IN)];
        match &self.store.survey.watcher.queue {
            Some(queue) if watching && (eager || now >= self.listen_at) => {
                sources.push(PollFd::new(queue, PollFlags::IN))
            }
            Some(_) if watching => wake = wake.min(self.listen_at),
            _ => {}
        }
        let timeout = Timespec::try_from(wake.min(self.report_at) - now).ok();
        if poll(&mut sources, timeout.as_ref()).is_ok_and(|ready| ready > 0) {
            let now = Instant::now();
            self.listen_at = now + EVENT_INTERVAL;
            self.report_at = self.report_at.min(now + REPORT_INTERVAL);
        }
        if !sources[0].revents().is_empty() {
            let _ = rustix::io::read(&shared.bell, &mut [0; 8]);
        }
    }

    fn step(&mut self) -> Result {
        let now = Instant::now();
        if self.primary.as_ref().is_some_and(|primary| !self.leads(primary.term())) {
            self.step_down()?;
        }
        match (self.retry_at(), &mut self.primary) {
            (Some(retry_at), _) if now < retry_at => {}
            (Some(_), _) => self.recover()?,
            (None, Some(primary)) => primary.step(&mut self.store)?,
            (None, None) => self.replica.step(&mut self.store)?,
        }
        if self.retry_at().is_none() && self.store.index.has_changed() {
            self.checkpoint_at = self.checkpoint_at.min(now + CHECKPOINT_DELAY);
            self.report_at = self.report_at.min(now + REPORT_INTERVAL);
        }
        if now >= self.checkpoint_at {
            self.checkpoint_at = Instant::NEVER;
            self.checkpoint()?;
        }
        if now >= self.report_at {
            self.report();
        }
        Ok(())
    }

    pub(crate) fn checkpoint(&mut self) -> Result {
        if self.retry_at().is_none() { self.store.checkpoint() } else { Ok(()) }
    }

    pub(crate) fn leads(&self, term: Term) -> bool {
        matches!(*self.role.borrow(), Role::Primary { term: current, .. } if current == term)
    }

    fn retry_at(&self) -> Option<Instant> {
        self.fault.as_ref()?.retry_at
    }

    pub(crate) fn check_health(&self) -> Result {
        match self.fault.as_ref().filter(|fault| fault.retry_at.is_some()) {
            Some(fault) => Err(Error::Stopped(fault.message.clone())),
            None => Ok(()),
        }
    }

    pub(crate) fn as_primary(&mut self) -> Result<(&mut Primary, &mut Store)> {
        self.check_health()?;
        Ok((self.primary.as_mut().ok_or(Error::Deposed)?, &mut self.store))
    }

    pub(crate) fn as_replica(&mut self) -> Result<(&mut Replica, &mut Store)> {
        self.check_health()?;
        match self.primary {
            Some(_) => Err(Error::Stopped("this member is the primary".into())),
            None => Ok((&mut self.replica, &mut self.store)),
        }
    }

    /// A waiter that is dropped hears that its member is not the primary.
    pub(crate) fn hold(&mut self, term: Term, waiter: Waiter) {
        if let Some(primary) = self.primary.as_mut().filter(|primary| primary.term() == term) {
            primary.hold(waiter);
        }
    }

    pub(crate) fn apply(&mut self, entries: &[Entry]) -> Result {
        for entry in entries {
            if self.primary.as_ref().is_some_and(|primary| primary.term() < entry.epoch.term) {
                self.step_down()?;
            }
            if self.check_health().is_err() {
                self.replica.delivered = (entry.epoch.term, entry.index);
            } else if self.primary.is_none() {
                let outcome = self.replica.apply(&mut self.store, entry);
                if outcome.is_err() {
                    self.heed(outcome.err().as_ref());
                }
            }
        }
        // What the entries turned out to lack must be known before the doubts about them end.
        self.heed(None);
        if let Some(last) = entries.last().filter(|_| self.replica.is_between_cuts()) {
            self.store.shared.update_fitness(|it| it.doubts.retain(|index, _| *index > last.index));
        }
        Ok(())
    }

    /// Takes note of how some work has ended, and tells the log what this member is now fit for.
    pub(crate) fn heed(&mut self, error: Option<&Error>) {
        let mid_cut = self.primary.as_ref().is_some_and(|it| it.outbox.unfinished().is_some());
        let outcome = match error {
            Some(error) if error.is_fault() => {
                self.fail(error);
                Ok(())
            }
            Some(_) if mid_cut => self.step_down(),
            _ => Ok(()),
        };
        if let Err(error) = outcome.and_then(|()| self.assess()) {
            self.fail(&error);
            let _ = self.assess();
        }
    }

    fn fail(&mut self, error: &Error) {
        let now = Instant::now();
        let count = self
            .fault
            .as_ref()
            .filter(|it| now - it.at < FAULT_MEMORY)
            .map_or(0, |it| it.count + 1);
        if count == 0 {
            warn!(%error, "cannot store files");
        }
        self.store.is_corrupt |= crate::index::is_corrupt(error);
        let retry_at = Some(now + RECOVERY.delay(count));
        self.fault = Some(Fault { message: error.to_string(), count, retry_at, at: now });
        self.store.shared.gate.close();
        if let Some(primary) = self.primary.take() {
            primary.retire(&mut self.store);
        }
        self.report_at = Instant::ZERO;
    }

    /// Whatever came since the last checkpoint is lost, so the member starts again from there.
    fn recover(&mut self) -> Result {
        self.store.roll_back()?;
        self.store.state.adrift = true;
        self.resume()?;
        self.fault.iter_mut().for_each(|fault| (fault.retry_at, fault.at) = (None, Instant::now()));
        info!("files can be stored again");
        let Role::Primary { term, .. } = *self.role.borrow() else { return Ok(()) };
        if self.store.state.led.is_some() { self.take_office(term) } else { Ok(()) }
    }

    fn assess(&mut self) -> Result {
        let (failed, now) = (self.retry_at().is_some(), Instant::now());
        let need = if failed || self.primary.is_some() {
            Need::Nothing
        } else {
            self.replica.need(&self.store)?
        };
        let shared = self.store.shared.clone();
        if *shared.need.borrow() == Need::Content && need == Need::Nothing && !failed {
            self.replica.filled(&mut self.store)?;
            self.replica.step(&mut self.store)?;
            shared.need.send_replace(Need::Nothing);
            return self.assess();
        }
        shared.need.send_if_modified(|shown| std::mem::replace(shown, need) != need);

        let state = &self.store.state;
        let incomplete = state.led.is_none() && (state.adrift || need == Need::Content);
        let yields = state.led.is_some() && now < self.yields_until && {
            let view = shared.view.borrow();
            !view.in_sync.iter().eq([&view.me.id])
        };
        if yields {
            self.report_at = self.report_at.min(self.yields_until);
        }
        let impaired = failed || incomplete || yields;
        self.impaired_since = impaired.then(|| self.impaired_since.unwrap_or(now));
        shared.update_fitness(|it| {
            (it.lacking, it.impaired) = (failed || need != Need::Nothing, impaired)
        });
        Ok(())
    }

    pub(crate) fn report(&mut self) {
        let (shared, now) = (self.store.shared.clone(), Instant::now());
        let complete = self.retry_at().is_none() && *shared.need.borrow() == Need::Nothing;
        let mut report = Report { primary: self.primary.is_some(), complete, ..Report::default() };
        report.problems = self.problems(now);
        if let Some(primary) = &mut self.primary {
            primary.describe(&mut report, now);
        }
        let lasting = |problem: &Problem| problem.reason == "FilesSetAside";
        let settled = report.waiting.is_empty() && report.problems.iter().all(lasting);
        self.report_at = if settled { Instant::NEVER } else { now + REFRESH_INTERVAL };
        shared.metrics.unshipped.set(report.unshipped as i64);
        shared.metrics.lag.set(report.lag);
        let problems = report.problems.clone();
        shared.problems.send_if_modified(|shown| std::mem::replace(shown, problems) != *shown);
        let mut shown = lock(&shared.report);
        *shown = Report { copy: shown.copy, ..report };
    }

    fn problems(&self, now: Instant) -> Vec<Problem> {
        let survey = &self.store.survey;
        let me = self.store.shared.view.borrow().me.name.clone();
        let fault =
            self.fault.as_ref().filter(|it| it.retry_at.is_some() || now - it.at < FAULT_MEMORY);
        let unreadable =
            some_of(survey.unreadable.iter().map(|(path, why)| format!("{path} ({why})")));
        let problems = [
            fault.map(|Fault { message, .. }| {
                ("FilesNotStored", format!("cannot store files: {message}; free or repair the volume, and it catches up by itself"))
            }),
            unreadable.map(|paths| {
                ("FileUnreadable", format!("{paths} cannot be listed, so replicas keep what they have of it; let the app's runAsUser read it, or exclude it"))
            }),
            some_of(&survey.unwatched).map(|paths| {
                ("FilesUnwatched", format!("{paths} cannot be watched and is scanned instead, which delays replies; raise fs.inotify.max_user_watches and max_user_instances on the node"))
            }),
            aside::exists(&self.store.tree).then(|| {
                ("FilesSetAside", format!("changes that the group does not have were set aside on {me}; see them, fetch them or clear them with kubectl understudy files"))
            }),
        ];
        problems.into_iter().flatten().map(|(reason, message)| problem(reason, message)).collect()
    }
}
