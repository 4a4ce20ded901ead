//! Load from wrk. A run in which any request failed is a panic.

use std::fs;

use tokio::process::Command;
use understudy_e2e::cluster;

use crate::output;

pub(crate) const WRITE: &str = r#"
function init() math.randomseed(os.time()) end
function request() return wrk.format("POST", nil, nil, math.random() .. "-" .. math.random()) end
"#;
const REPORT: &str = r#"
function done(all, latency)
  local errors = all.errors.status + all.errors.read + all.errors.timeout
  print("result", errors, latency:percentile(50), latency:percentile(99), latency.max,
    all.requests, all.duration / 1e6)
end
"#;

/// Latencies are in microseconds. wrk weighs a slow request by the others that it has kept back.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub(crate) median: f64,
    pub(crate) p99: f64,
    pub(crate) worst: f64,
    pub(crate) requests: f64,
    pub(crate) seconds: f64,
}

pub(crate) async fn wrk(url: String, clients: u32, seconds: u32, script: &str) -> Run {
    let path = cluster::state().join("wrk.lua");
    fs::write(&path, [script, REPORT].concat()).unwrap();
    let options = ["-t1".into(), format!("-c{clients}"), format!("-d{seconds}"), url];
    let report = output(Command::new("wrk").args(options).arg("--script").arg(path)).await;
    let result = report.split("result").nth(1).expect(&report).split_whitespace();
    match Vec::from_iter(result.map(|number| number.parse().unwrap()))[..] {
        [0.0, median, p99, worst, requests, seconds] => {
            Run { median, p99, worst, requests, seconds }
        }
        _ => panic!("{report}"),
    }
}
