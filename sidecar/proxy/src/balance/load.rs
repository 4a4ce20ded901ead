use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use understudy_core::Instant;

/// How often an entry point asks each member for its load. Every reply carries it too.
pub(crate) const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// A member whose last report is older gets no work.
pub(crate) const REPORT_LIFE: Duration = Duration::from_millis(1500);
/// An app that has stopped reporting is judged by its requests alone.
const APP_LOAD_LIFE: Duration = Duration::from_secs(10);

/// Work is counted in KiB, and a task weighs as much as a MiB of data.
pub(crate) const TASK: u64 = 1024;
/// A declared length is the client's word, so one request can weigh only so much.
const MAX_REQUEST_BYTES: u64 = 64 << 20;

/// The work that a request with a body of `bytes` stands for.
pub(crate) fn work_of(bytes: Option<u64>) -> u64 {
    TASK + bytes.unwrap_or(0).min(MAX_REQUEST_BYTES) / 1024
}

/// A sum of the shares that are held right now.
#[derive(Default)]
pub(crate) struct Tally(Arc<AtomicU64>);

pub(crate) struct Share(Arc<AtomicU64>, u64);

impl Tally {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn add(&self, amount: u64) -> Share {
        self.0.fetch_add(amount, Relaxed);
        Share(self.0.clone(), amount)
    }

    /// A share of one, unless there are `limit` already.
    pub(crate) fn admit(&self, limit: usize) -> Option<Share> {
        (self.get() < limit as u64).then(|| self.add(1))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// The body of `PUT /v1/load`: what the app has to do besides the requests that it is answering.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AppLoad {
    pub queued_tasks: u32,
    pub queued_bytes: u64,
    /// Replaces the policy's worker threads with these and the ones now busy with requests.
    pub free_threads: Option<u32>,
}

/// The body of `GET /v1/load`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoadStatus {
    pub load_factor: f64,
    /// Tasks at hand, with data volume in task units.
    pub tasks: f64,
    pub threads: u32,
    pub performance_factor: f64,
    /// Whether this member takes the traffic of worker routes.
    pub worker: bool,
}

/// This member's load, counted where the work is done.
pub(crate) struct Load {
    pub in_flight: Tally,
    declared: Mutex<Declared>,
}

#[derive(Clone, Copy)]
struct Declared {
    performance_factor: f64,
    queued: u64,
    threads: Option<u32>,
    until: Instant,
}

impl Default for Load {
    fn default() -> Self {
        let declared =
            Declared { performance_factor: 1.0, queued: 0, threads: None, until: Instant::ZERO };
        Self { in_flight: Tally::default(), declared: Mutex::new(declared) }
    }
}

impl Load {
    pub(crate) fn set_performance_factor(&self, factor: f64) {
        let usable = factor.is_finite() && factor > 0.0;
        self.declared.lock().performance_factor = if usable { factor } else { 1.0 };
    }

    pub(crate) fn set_app_load(&self, load: AppLoad, now: Instant) {
        let busy = u32::try_from(self.in_flight.get() / TASK).unwrap_or(u32::MAX);
        let mut declared = self.declared.lock();
        declared.queued = u64::from(load.queued_tasks) * TASK + load.queued_bytes / 1024;
        declared.threads = load.free_threads.map(|free| free.saturating_add(busy));
        declared.until = now + APP_LOAD_LIFE;
    }

    /// The report for an entry point that has the work `its_own` in flight here.
    pub(crate) fn report(&self, worker: bool, its_own: u64, now: Instant) -> Report {
        let declared = *self.declared.lock();
        let fresh = now < declared.until;
        let queued = if fresh { declared.queued } else { 0 };
        Report {
            worker,
            work: self.in_flight.get().saturating_sub(its_own) + queued,
            threads: declared.threads.filter(|_| fresh),
            performance_factor: declared.performance_factor,
        }
    }
}

/// What a member tells an entry point of its load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Report {
    pub worker: bool,
    /// Without the entry point's own jobs, which it counts itself the moment that it sends them.
    /// That keeps it from piling onto one member between two reports.
    work: u64,
    threads: Option<u32>,
    performance_factor: f64,
}

impl Report {
    /// The load factor with `more` work, for a member with `threads` unless it has said otherwise.
    pub(crate) fn load_factor(&self, more: u64, threads: u32) -> f64 {
        // An app with no thread to spare must look worse than one with a single thread.
        let threads = f64::from(self.threads.unwrap_or(threads)).max(0.5);
        self.work.saturating_add(more) as f64 / TASK as f64 / threads * self.performance_factor
    }

    pub(crate) fn status(&self, threads: u32) -> LoadStatus {
        LoadStatus {
            load_factor: self.load_factor(0, threads),
            tasks: self.work as f64 / TASK as f64,
            threads: self.threads.unwrap_or(threads),
            performance_factor: self.performance_factor,
            worker: self.worker,
        }
    }

    /// Reads what `Display` wrote.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(' ');
        Some(Self {
            worker: fields.next()?.parse().ok()?,
            work: fields.next()?.parse().ok()?,
            performance_factor: fields.next()?.parse().ok()?,
            threads: fields.next().and_then(|threads| threads.parse().ok()),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.worker, self.work, self.performance_factor)?;
        self.threads.map_or(Ok(()), |threads| write!(f, " {threads}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Instant = Instant::ZERO;

    #[test]
    fn the_load_factor_is_tasks_and_data_over_threads_times_the_performance_factor() {
        let load = Load::default();
        load.set_performance_factor(1.5);
        let requests = [None, Some(2 << 20)].map(|bytes| load.in_flight.add(work_of(bytes)));
        assert_eq!(load.report(true, 0, START).load_factor(0, 8), (2.0 + 2.0) / 8.0 * 1.5);
        drop(requests);
        assert_eq!(load.report(true, 0, START).load_factor(0, 8), 0.0);
    }

    #[test]
    fn the_apps_own_report_counts_and_travels_until_it_is_old() {
        let load = Load::default();
        let _busy = load.in_flight.add(work_of(None));
        let app = AppLoad { queued_tasks: 4, queued_bytes: 3 << 20, free_threads: Some(1) };
        load.set_app_load(app, START);
        let heard = |now| Report::parse(&load.report(true, 0, now).to_string()).unwrap();
        assert_eq!(heard(START).load_factor(0, 16), (1.0 + 4.0 + 3.0) / 2.0);
        assert_eq!(heard(START + APP_LOAD_LIFE).load_factor(0, 16), 1.0 / 16.0);
    }
}
