use std::time::Duration;

use understudy_core::{Backoff, Instant};

/// The budget counts requests and retries over one to two of these.
const BUDGET_WINDOW: Duration = Duration::from_secs(5);
/// So that a port with few requests can retry at all.
const MIN_BUDGET: u64 = 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Retry {
    pub on: Vec<Cause>,
    pub backoff: Backoff,
    pub max_retries: u32,
    /// Retries as a share of recent requests.
    pub budget_percent: u32,
}

/// How an attempt went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    ConnectFailure,
    Reset,
    Timeout,
    Status(u16),
}

impl Default for Retry {
    fn default() -> Self {
        let backoff = Backoff::doubling(Duration::from_millis(25), Duration::from_secs(1));
        Self {
            on: vec![Cause::ConnectFailure, Cause::Reset],
            backoff: Backoff { jitter: Duration::from_millis(10), ..backoff },
            max_retries: 3,
            budget_percent: 20,
        }
    }
}

impl Retry {
    /// The pause before another attempt, if there is to be one after `retries` so far.
    ///
    /// `random` is uniform between 0 and 1.
    pub(crate) fn pause(
        &self,
        cause: Cause,
        idempotent: bool,
        retries: u32,
        random: f64,
    ) -> Option<Duration> {
        let safe = idempotent || !cause.may_have_arrived();
        let allowed = safe && retries < self.max_retries && self.on.contains(&cause);
        allowed.then(|| self.backoff.jittered(retries, random))
    }
}

impl Cause {
    pub(crate) fn may_have_arrived(self) -> bool {
        self != Self::ConnectFailure
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ConnectFailure => "ConnectFailure",
            Self::Reset => "Reset",
            Self::Timeout => "Timeout",
            Self::Status(_) => "Status",
        }
    }
}

/// Keeps retries to a share of recent requests, so that they cannot bury a failing app.
#[derive(Default)]
pub(crate) struct Budget {
    window_ends: Instant,
    /// In this window and in the one before it.
    requests: [u64; 2],
    retries: [u64; 2],
}

impl Budget {
    pub(crate) fn count_request(&mut self, now: Instant) {
        self.advance(now);
        self.requests[0] += 1;
    }

    /// Takes one retry from the budget, if there is one.
    pub(crate) fn spend(&mut self, percent: u32, now: Instant) -> bool {
        self.advance(now);
        let earned = self.requests.iter().sum::<u64>() * u64::from(percent) / 100;
        let granted = percent > 0 && self.retries.iter().sum::<u64>() < earned.max(MIN_BUDGET);
        self.retries[0] += u64::from(granted);
        granted
    }

    fn advance(&mut self, now: Instant) {
        if now >= self.window_ends {
            let recent = now < self.window_ends + BUDGET_WINDOW;
            for counts in [&mut self.requests, &mut self.retries] {
                *counts = [0, if recent { counts[0] } else { 0 }];
            }
            self.window_ends = now + BUDGET_WINDOW;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn half_a_second_doubles_to_ten_with_jitter_for_twenty_retries_on_the_chosen_errors_only() {
        let backoff = Backoff { jitter: ms(100), ..Backoff::doubling(ms(500), ms(10_000)) };
        let retry = Retry { on: vec![Cause::Reset], backoff, max_retries: 20, budget_percent: 20 };
        let pauses = |cause, random| {
            let pauses = (0..).map_while(|retries| retry.pause(cause, true, retries, random));
            pauses.map(|pause| pause.as_millis()).collect::<Vec<_>>()
        };
        let middle = [&[500, 1000, 2000, 4000, 8000][..], &[10_000; 15]].concat();
        assert_eq!(pauses(Cause::Reset, 0.5), middle);
        assert!(pauses(Cause::Reset, 0.0).into_iter().eq(middle.iter().map(|pause| pause - 100)));
        assert!(pauses(Cause::Reset, 1.0).into_iter().eq(middle.iter().map(|pause| pause + 100)));
        for other in [Cause::ConnectFailure, Cause::Timeout, Cause::Status(503)] {
            assert!(pauses(other, 0.5).is_empty());
        }
    }

    #[test]
    fn what_may_have_arrived_is_repeated_only_if_idempotent() {
        let on = vec![Cause::ConnectFailure, Cause::Reset, Cause::Timeout, Cause::Status(503)];
        let retry = Retry { on: on.clone(), ..Retry::default() };
        let repeated = on.into_iter().filter(|cause| retry.pause(*cause, false, 0, 0.5).is_some());
        assert!(repeated.eq([Cause::ConnectFailure]));
    }

    #[test]
    fn a_minute_of_failures_is_retried_by_the_budgets_share_and_old_credit_lapses() {
        let (mut budget, mut now, mut granted) = (Budget::default(), Instant::ZERO, 0);
        for _ in 0..60_000 {
            now += ms(1);
            budget.count_request(now);
            granted += (0..3).filter(|_| budget.spend(20, now)).count();
        }
        assert_eq!(granted, 12_000);

        (0..10_000).for_each(|_| budget.count_request(now));
        now += 2 * BUDGET_WINDOW;
        assert!(!budget.spend(0, now));
        assert_eq!((0..100).filter(|_| budget.spend(20, now)).count() as u64, MIN_BUDGET);
    }
}
