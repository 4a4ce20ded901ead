mod api;
mod faults;
mod lifecycle;
mod simulation;

use std::time::Duration;

use understudy_sessions::Config;
use understudy_sessions::testkit::Troupe;

async fn group(size: usize) -> Troupe {
    Troupe::start(size, Config { sweep: Duration::from_millis(50), ..Config::default() }).await
}
