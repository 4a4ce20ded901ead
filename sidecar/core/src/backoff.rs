use std::time::Duration;

/// Exponential backoff with a cap and uniform jitter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    pub initial: Duration,
    pub multiplier: f64,
    pub max: Duration,
    /// The most that a delay moves either way.
    pub jitter: Duration,
}

impl Backoff {
    /// Doubles from `initial` to `max`, with no jitter.
    pub const fn doubling(initial: Duration, max: Duration) -> Self {
        Self { initial, multiplier: 2.0, max, jitter: Duration::ZERO }
    }

    /// The pause before retry number `retry`, counted from zero, without jitter.
    pub fn delay(&self, retry: u32) -> Duration {
        let grown = self.initial.as_secs_f64() * self.multiplier.powf(f64::from(retry));
        Duration::try_from_secs_f64(grown).map_or(self.max, |delay| delay.min(self.max))
    }

    /// The same pause, moved by the jitter. `random` is uniform between 0 and 1.
    pub fn jittered(&self, retry: u32, random: f64) -> Duration {
        (self.delay(retry) + self.jitter.mul_f64(2.0 * random)).saturating_sub(self.jitter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn it_doubles_to_the_cap_and_stays_there() {
        let backoff = Backoff::doubling(ms(500), ms(10_000));
        let delays = [0, 1, 2, 3, 4, 5, u32::MAX].map(|retry| backoff.delay(retry));
        assert_eq!(delays, [500, 1000, 2000, 4000, 8000, 10_000, 10_000].map(ms));
    }

    #[test]
    fn jitter_moves_a_delay_either_way_but_not_below_zero() {
        let backoff = Backoff { jitter: ms(750), ..Backoff::doubling(ms(500), ms(10_000)) };
        assert_eq!(backoff.jittered(1, 0.0), ms(250));
        assert_eq!(backoff.jittered(1, 1.0), ms(1750));
        assert_eq!(backoff.jittered(0, 0.0), ms(0));
    }
}
