//! The real state machine in a made-up world: scripted, at random, and exhaustively.

mod ballots;
mod leading;
mod model;
mod random;
mod simulator;
mod world;

use std::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A size that the environment may raise for a longer run.
fn sized(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}
