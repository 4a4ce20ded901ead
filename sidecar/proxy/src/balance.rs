//! Chooses the member that will finish a job soonest. Nothing here does IO.

mod affinity;
mod load;
mod speed;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use affinity::{Preference, member_key};
pub use load::{AppLoad, LoadStatus};
pub(crate) use load::{Load, REPORT_INTERVAL, REPORT_LIFE, Report, Share, TASK, Tally, work_of};
use speed::Speeds;
use understudy_core::{Backoff, Instant, MemberId};

use crate::Balancing;

/// This many failures in a row rest a member. One is enough if it cannot be reached.
const STRIKES: u32 = 5;
const REST: Backoff = Backoff::doubling(Duration::from_millis(500), Duration::from_secs(10));

/// A member that says it can take the job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub id: MemberId,
    /// From [`member_key`].
    pub key: u64,
    /// Its load factor if it were given the job, and had its handicap.
    pub load_factor: f64,
}

/// How a member dealt with a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Served,
    Failed,
    Unreachable,
}

/// One entry point's memory of one port's workers.
#[derive(Default)]
pub(crate) struct Balancer {
    pub speeds: Speeds,
    turn: usize,
    failing: BTreeMap<MemberId, Failing>,
}

#[derive(Default)]
struct Failing {
    strikes: u32,
    rests: u32,
    until: Instant,
}

impl Balancer {
    /// Chooses among `candidates`, and avoids those that this request has `tried` if it can.
    pub(crate) fn choose(
        &mut self,
        mut candidates: Vec<Candidate>,
        balancing: Balancing,
        preference: Option<Preference>,
        tried: &[MemberId],
        now: Instant,
    ) -> Option<Candidate> {
        candidates.retain(|candidate| !self.is_resting(candidate.id, now));
        if candidates.iter().any(|candidate| !tried.contains(&candidate.id)) {
            candidates.retain(|candidate| !tried.contains(&candidate.id));
        }
        if let Some(preferred) = preference.and_then(|preference| preference.pick(&candidates)) {
            return Some(preferred);
        }
        if balancing == Balancing::LoadFactor {
            let lowest = candidates.iter().map(|it| it.load_factor).fold(f64::INFINITY, f64::min);
            candidates.retain(|candidate| candidate.load_factor <= lowest);
        }
        self.turn = self.turn.wrapping_add(1);
        self.turn.checked_rem(candidates.len()).map(|index| candidates[index])
    }

    pub(crate) fn is_resting(&self, id: MemberId, now: Instant) -> bool {
        self.failing.get(&id).is_some_and(|failing| now < failing.until)
    }

    pub(crate) fn record(&mut self, id: MemberId, outcome: Outcome, now: Instant) {
        // Jobs that were under way when a rest began say nothing new.
        if self.is_resting(id, now) {
            return;
        }
        if outcome == Outcome::Served {
            self.failing.remove(&id);
            return;
        }
        // Members that have left would otherwise be remembered for ever.
        self.failing.retain(|other, failing| *other == id || now < failing.until + 6 * REST.max);
        let failing = self.failing.entry(id).or_default();
        failing.strikes += if outcome == Outcome::Unreachable { STRIKES } else { 1 };
        failing.until = now;
        if failing.strikes >= STRIKES {
            failing.until += REST.delay(failing.rests);
            failing.rests += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Instant = Instant::ZERO;

    fn candidates(loads: &[f64]) -> Vec<Candidate> {
        let candidate =
            |(id, load): (u64, &f64)| Candidate { id: MemberId(id), key: id, load_factor: *load };
        (0..).zip(loads).map(candidate).collect()
    }

    fn next_four(
        balancer: &mut Balancer,
        balancing: Balancing,
        loads: &[f64],
        tried: &[MemberId],
        now: Instant,
    ) -> [u64; 4] {
        let mut next = || balancer.choose(candidates(loads), balancing, None, tried, now);
        let mut chosen = [(); 4].map(|()| next().unwrap().id.0);
        chosen.sort();
        chosen
    }

    #[test]
    fn round_robin_ignores_load_and_load_factor_takes_turns_among_the_lowest() {
        let chosen = |how| next_four(&mut Balancer::default(), how, &[1., 9., 1., 2.], &[], START);
        assert_eq!(chosen(Balancing::RoundRobin), [0, 1, 2, 3]);
        assert_eq!(chosen(Balancing::LoadFactor), [0, 0, 2, 2]);
    }

    #[test]
    fn a_retry_goes_to_another_worker_where_there_is_one() {
        let chosen = |tried: &[MemberId]| {
            next_four(&mut Balancer::default(), Balancing::LoadFactor, &[1., 9.], tried, START)
        };
        assert_eq!(chosen(&[MemberId(0)]), [1; 4]);
        assert_eq!(chosen(&[MemberId(0), MemberId(1)]), [0; 4]);
    }

    #[test]
    fn a_failing_worker_rests_ever_longer_until_it_serves_again() {
        let mut balancer = Balancer::default();
        let is_used = |balancer: &mut Balancer, now| {
            next_four(balancer, Balancing::RoundRobin, &[1., 1.], &[], now).contains(&0)
        };
        for _ in 0..STRIKES {
            assert!(is_used(&mut balancer, START));
            balancer.record(MemberId(0), Outcome::Failed, START);
        }
        assert!(!is_used(&mut balancer, START));
        let later = START + REST.initial;
        assert!(is_used(&mut balancer, later));

        balancer.record(MemberId(0), Outcome::Failed, later);
        assert!(!is_used(&mut balancer, later + REST.initial));
        let later = later + 2 * REST.initial;
        balancer.record(MemberId(0), Outcome::Served, later);
        balancer.record(MemberId(0), Outcome::Failed, later);
        assert!(is_used(&mut balancer, later));
    }
}
