//! Drives the cluster that `e2e/cluster` starts. Programs must run under `e2e/cluster run`.
//!
//! A failure here is a panic with a message, since every caller is a test, a benchmark or the demo.

pub mod clients;
pub mod cluster;
mod fault;
pub mod hosted;
pub mod http;
pub mod jute;
pub mod ledger;
mod load;
mod loopback;
mod member;
pub mod program;
pub mod servers;
mod site;
mod specimen;
mod upload;

use std::time::Duration;

pub use fault::Fault;
pub use load::{Load, Outcome};
pub use loopback::{Loopback, Relay};
pub use member::{Member, Process};
pub use site::Site;
pub use specimen::{Entry, Specimen};
pub use upload::Upload;

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Polls until `look` finds something. The limit is far above any real figure, so that a busy
/// machine fails no test: speed is for the benchmarks.
pub async fn until<T>(what: &str, look: impl AsyncFnMut() -> Option<T>) -> T {
    within(secs(90), what, look).await
}

pub async fn within<T>(limit: Duration, what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} in vain for {what}");
        tokio::time::sleep((start.elapsed() / 20).clamp(millis(20), millis(250))).await;
    }
}

/// A count that the environment may change, for longer runs.
pub fn sized(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The manifest of a policy for the group `app`.
pub fn policy(name: &str, spec: &str) -> String {
    let kind = "apiVersion: understudy.dev/v1alpha1\nkind: LoadBalancingPolicy";
    format!("{kind}\nmetadata: {{name: {name}}}\nspec: {{group: app, {spec}}}")
}

pub fn yaml(text: &str) -> serde_json::Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{error} in {text}"))
}
