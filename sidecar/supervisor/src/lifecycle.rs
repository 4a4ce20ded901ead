//! What to do next so that the app matches its orders.

use std::time::Duration;

use understudy_core::{Backoff, Instant, Term};

use crate::{Duty, Hook, Orders, Report};

const RESTARTS: Backoff = Backoff::doubling(Duration::from_millis(100), Duration::from_secs(30));
/// An app that has not failed for this long starts again from the shortest pause.
const STABLE: Duration = Duration::from_secs(60);
/// Time for the replicas of a self-replicating app to turn away from its dead primary, so that
/// they do not copy the emptiness with which it comes back.
const TURN_AWAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Starts the app, behind the fence if it is to lead.
    Start {
        leads: Option<Term>,
    },
    /// Puts the app behind the fence, then runs the hook if there is one.
    Promote {
        term: Term,
        hook: Option<Hook>,
    },
    Follow {
        term: Term,
        hook: Option<Hook>,
    },
    Demote {
        hook: Hook,
        by: Instant,
    },
    Stop {
        by: Instant,
    },
    Kill,
    Exit,
    /// Nothing can be done before then, unless something changes.
    Wait(Instant),
    Settled,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Process {
    /// The term in which it may have acted as primary, from the moment that it could.
    leads: Option<Term>,
    promoted: bool,
    demoted: bool,
    follows: Option<Term>,
    has_started: bool,
    ready: bool,
    doomed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lifecycle {
    process: Option<Process>,
    has_led: bool,
    fell_in: Option<Term>,
    not_before: Instant,
    failures: u32,
    failures_in_a_row: u32,
    last_failure: Option<(Instant, String)>,
}

impl Lifecycle {
    pub fn next(&self, now: Instant, orders: &Orders) -> Step {
        let Some(process) = &self.process else { return self.next_while_down(now, orders) };
        let in_office = |term| process.leads.is_none_or(|leads| leads == term);
        match orders.duty {
            _ if process.doomed => Step::Kill,
            Duty::Exit { by } => Step::Stop { by },
            Duty::Resign { term, by } if process.leads == Some(term) => {
                match &orders.hooks.demote {
                    Some(hook) if process.promoted && !process.demoted => {
                        Step::Demote { hook: hook.clone(), by }
                    }
                    _ => Step::Stop { by },
                }
            }
            Duty::Lead { term, .. } if in_office(term) => match process {
                Process { demoted: true, .. } => Step::Kill,
                Process { promoted: true, .. } => Step::Settled,
                Process { has_started: false, .. } => Step::Wait(Instant::NEVER),
                _ => Step::Promote { term, hook: orders.hooks.promote.clone() },
            },
            // Deposed: a paused app that got even a moment to shut down could write in it.
            _ if process.leads.is_some() => Step::Kill,
            Duty::Follow { term, primary: Some(_) } if process.follows != Some(term) => {
                if !process.has_started {
                    Step::Wait(Instant::NEVER)
                } else if now < self.not_before {
                    Step::Wait(self.not_before)
                } else {
                    Step::Follow { term, hook: orders.hooks.follow.clone() }
                }
            }
            _ => Step::Settled,
        }
    }

    fn next_while_down(&self, now: Instant, orders: &Orders) -> Step {
        let leads = match &orders.duty {
            Duty::Exit { .. } => return Step::Exit,
            Duty::Resign { .. } => return Step::Settled,
            Duty::Follow { .. } if !orders.hot => return Step::Settled,
            Duty::Follow { primary: None, .. } if self.has_led && orders.hooks.replicate() => {
                return Step::Settled;
            }
            Duty::Follow { .. } => None,
            Duty::Lead { term, .. } if self.fell_in == Some(*term) && !orders.restart_in_office => {
                return Step::Wait(Instant::NEVER);
            }
            Duty::Lead { term, .. } => Some(*term),
        };
        if now < self.not_before { Step::Wait(self.not_before) } else { Step::Start { leads } }
    }

    /// Notes what is true from the moment that `step` begins, in case it never ends.
    pub fn begin(&mut self, step: &Step) {
        match (step, &mut self.process) {
            (&Step::Start { leads }, process) => {
                *process = Some(Process { leads, ..Process::default() });
                self.fell_in = None;
            }
            (&Step::Promote { term, .. }, Some(process)) => process.leads = Some(term),
            // A stop that is cut short leaves an app which is no use in any role.
            (Step::Stop { .. }, Some(process)) => process.doomed = true,
            _ => {}
        }
        self.has_led |= self.leads().is_some();
    }

    pub fn finish(
        &mut self,
        now: Instant,
        orders: &Orders,
        step: &Step,
        outcome: Result<(), String>,
    ) {
        let Some(process) = &mut self.process else { return };
        match (step, outcome) {
            (Step::Kill | Step::Stop { .. }, _) => {
                if process.leads.is_some() && orders.hooks.replicate() {
                    self.not_before = self.not_before.max(now + TURN_AWAY);
                }
                self.process = None;
            }
            (Step::Follow { .. }, Err(failure)) => self.note_failure(now, failure),
            (_, Err(failure)) => self.on_failure(now, failure),
            (Step::Promote { .. }, Ok(())) => (process.promoted, process.follows) = (true, None),
            (&Step::Follow { term, .. }, Ok(())) => process.follows = Some(term),
            (Step::Demote { .. }, Ok(())) if orders.hot => {
                (process.leads, process.promoted) = (None, false);
            }
            (Step::Demote { .. }, Ok(())) => process.demoted = true,
            _ => {}
        }
    }

    pub fn on_ready(&mut self, ready: bool) {
        if let Some(process) = &mut self.process {
            process.ready = ready;
            process.has_started |= ready;
        }
    }

    /// The app has exited, or is beyond use.
    pub fn on_failure(&mut self, now: Instant, failure: String) {
        if let Some(process) = self.process.as_mut().filter(|process| !process.doomed) {
            process.doomed = true;
            self.fell_in = process.leads;
            self.note_failure(now, failure);
        }
    }

    fn note_failure(&mut self, now: Instant, failure: String) {
        if self.recent_failure(now).is_none() {
            self.failures_in_a_row = 0;
        }
        self.not_before = now + RESTARTS.delay(self.failures_in_a_row);
        self.failures += 1;
        self.failures_in_a_row += 1;
        self.last_failure = Some((now, failure));
    }

    fn recent_failure(&self, now: Instant) -> Option<&String> {
        self.last_failure.as_ref().filter(|(at, _)| now < *at + STABLE).map(|(_, failure)| failure)
    }

    /// The term whose mandate the app needs in order to run.
    pub fn leads(&self) -> Option<Term> {
        self.process.as_ref()?.leads
    }

    pub fn report(&self, now: Instant, orders: &Orders, terminating: bool) -> Report {
        Report {
            settled: (self.next(now, orders) == Step::Settled).then(|| orders.duty.clone()),
            running: self.process.is_some(),
            leads: self.leads(),
            ready: self.process.as_ref().is_some_and(|process| process.ready && !process.doomed),
            fell_in: self.fell_in,
            failures: self.failures,
            failure: self.recent_failure(now).cloned(),
            terminating,
        }
    }
}

#[cfg(test)]
mod tests;
