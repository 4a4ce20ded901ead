//! Notices a worker that is far slower than another, which its load alone does not show.
//!
//! A job may finish sooner behind others on a quick worker than alone on a slow one. Jobs differ
//! too, so the slow one must be slow at nearly all of them, and its handicap is mild.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use understudy_core::{Instant, MemberId};

/// A worker is judged by this many replies, and not before it has given them.
const REPLIES: usize = 16;
/// One that has given none for this long starts afresh, so that one which is avoided is tried again.
const LIFE: Duration = Duration::from_secs(10);
/// Differences below this are the network's and the scheduler's.
const NOISE: Duration = Duration::from_millis(5);
/// A handicap is a task for each doubling of the time, within these limits.
const LEAST: f64 = 2.0;
const MOST: f64 = 4.0;

#[derive(Default)]
pub(crate) struct Speeds(BTreeMap<MemberId, Speed>);

#[derive(Default)]
struct Speed {
    recent: VecDeque<Duration>,
    /// Their lower quartile and their median.
    typical: Option<[Duration; 2]>,
    until: Instant,
}

impl Speeds {
    pub(crate) fn record(&mut self, id: MemberId, took: Duration, now: Instant) {
        self.0.retain(|_, speed| now < speed.until);
        let speed = self.0.entry(id).or_default();
        speed.recent.truncate(REPLIES - 1);
        speed.recent.push_front(took + NOISE);
        speed.until = now + LIFE;
        if let Ok(mut times) = <[_; REPLIES]>::try_from(&*speed.recent.make_contiguous()) {
            times.sort_unstable();
            speed.typical = Some([times[REPLIES / 4 - 1], times[REPLIES / 2]]);
        }
    }

    /// How many tasks more than it has the worker counts as having.
    pub(crate) fn handicap(&self, id: MemberId, now: Instant) -> f64 {
        let typical = |speed: &Speed| speed.typical.filter(|_| now < speed.until);
        let Some([quick, _]) = self.0.get(&id).and_then(typical) else { return 0.0 };
        let best = self.0.values().filter_map(typical).fold(quick, |best, it| best.min(it[1]));
        let doublings = quick.div_duration_f64(best).log2();
        if doublings < LEAST { 0.0 } else { doublings.min(MOST) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Instant = Instant::ZERO;

    /// The handicap of a worker whose replies take `times` in turn, beside one that takes `other`.
    fn handicap(times: &[u64], other: u64, now: Instant) -> f64 {
        let mut speeds = Speeds::default();
        for time in times.iter().cycle().take(2 * REPLIES) {
            speeds.record(MemberId(0), Duration::from_millis(other), START);
            speeds.record(MemberId(1), Duration::from_millis(*time), START);
        }
        speeds.handicap(MemberId(1), now)
    }

    #[test]
    fn only_a_worker_that_is_far_slower_at_nearly_every_job_has_a_handicap() {
        assert_eq!(
            [1, 10, 50, 55, 115, 9999].map(|it| handicap(&[it], 10, START)),
            [0., 0., 0., 2., 3., 4.]
        );
        assert_eq!(handicap(&[10], 0, START), 0.0);
        assert_eq!(handicap(&[10, 9999, 9999], 10, START), 0.0);
    }

    #[test]
    fn a_worker_that_has_been_avoided_is_tried_again() {
        assert_eq!(handicap(&[100], 10, START + LIFE), 0.0);
    }
}
