//! The log of both programs that talk to the API server.

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// JSON lines on standard output.
pub fn start(level: Level) {
    // kube logs every attempt during an outage. We report each failure once, with what it means.
    let kube = if level >= Level::DEBUG { level.into() } else { LevelFilter::OFF };
    let filter = Targets::new().with_default(level).with_target("kube_", kube);
    let lines = tracing_subscriber::fmt::layer().json().flatten_event(true);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
