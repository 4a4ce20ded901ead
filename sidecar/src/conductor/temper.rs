//! How willing this member is to lead, given how its app has behaved.

use std::time::Duration;

use understudy_core::{Backoff, Instant};
use understudy_supervisor::Report;

/// How long a member stays reluctant after each strike. This keeps the role from spinning.
const RELUCTANCE: Backoff = Backoff::doubling(Duration::from_secs(30), Duration::from_secs(600));
/// A container or a Hot app may take this long to come up before that counts against it.
const START_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Temper {
    failures_seen: Option<u32>,
    /// Failures that each came before the last was forgiven.
    pub(super) strikes: u32,
    reluctant_until: Instant,
    unavailable_since: Option<Instant>,
}

impl Temper {
    pub(super) fn observe(&mut self, now: Instant, hot: bool, app: Option<&Report>) {
        let failures = app.map(|app| app.failures);
        let failed = match (self.failures_seen, failures) {
            (Some(_), None) => true,
            (seen, now) => now > seen.or(Some(0)),
        };
        if failed {
            self.strike(now);
        }
        self.failures_seen = failures;
        let available = app.is_some_and(|app| app.ready || !hot);
        self.unavailable_since = self.unavailable_since.or(Some(now)).filter(|_| !available);
    }

    pub(super) fn strike(&mut self, now: Instant) {
        if now >= self.reluctant_until + RELUCTANCE.delay(self.strikes) {
            self.strikes = 0;
        }
        self.reluctant_until = now + RELUCTANCE.delay(self.strikes);
        self.strikes += 1;
    }

    pub(super) fn is_reluctant(&self, now: Instant) -> bool {
        now < self.reluctant_until
            || self.unavailable_since.is_some_and(|it| now >= it + START_GRACE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> Instant {
        Instant::ZERO + Duration::from_secs(1000 + second)
    }

    #[test]
    fn reluctance_grows_with_each_failure_and_is_forgiven_in_time() {
        let mut temper = Temper::default();
        let mut fail = |second, failures| {
            temper.observe(at(second), false, Some(&Report { failures, ..Report::default() }));
            (temper.strikes, (temper.reluctant_until - at(second)).as_secs())
        };
        assert_eq!([fail(0, 0), fail(1, 1), fail(2, 1)], [(0, 0), (1, 30), (1, 29)]);
        assert_eq!([fail(40, 2), fail(50, 3), fail(1000, 4)], [(2, 60), (3, 120), (1, 30)]);
    }

    #[test]
    fn a_container_that_does_not_start_counts_only_after_a_grace() {
        let mut temper = Temper::default();
        temper.observe(at(0), false, None);
        assert!(!temper.is_reluctant(at(4)) && temper.is_reluctant(at(5)));
        temper.observe(at(6), false, Some(&Report::default()));
        assert!(!temper.is_reluctant(at(6)));
    }
}
