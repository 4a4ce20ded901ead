//! Load from wrk and h2load. A run in which any request failed is an error.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use understudy_e2e::program::{command, output};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Load {
    Small,
    /// That many keep-alive connections, each with one job for the specimen at a time.
    Jobs(u32),
    Large,
    NewConnections,
    Http2,
}

/// Returns how many requests were answered.
pub(crate) fn apply(load: Load, address: SocketAddr, seconds: u32) -> Result<u64> {
    let wrk = |options: &str, path| {
        let line = format!("wrk -t1 -d{seconds}s --timeout 10s {options} http://{address}/{path}");
        let mut wrk = command(&line);
        if load == Load::NewConnections {
            wrk.args(["-H", "Connection: close"]);
        }
        let report = output(&mut wrk)?;
        ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
        number_before(&report, " requests in")
    };
    match load {
        Load::Small => wrk("-c64", "small"),
        Load::Jobs(connections) => wrk(&format!("-c{connections}"), "job"),
        Load::Large => wrk("-c8", "large"),
        Load::NewConnections => wrk("-c16", "small"),
        Load::Http2 => h2load(&format!("-c8 -m8 -D{seconds} http://{address}/small")),
    }
}

/// The 99th percentile of latency in microseconds, at 20,000 requests a second.
pub(crate) fn p99_at_fixed_rate(address: SocketAddr, seconds: u32) -> Result<f64> {
    let log = tempfile::NamedTempFile::new()?;
    let path = log.path().display();
    h2load(&format!("--h1 -c200 --rps 100 -D{seconds} --log-file {path} http://{address}/small"))?;
    let lines = fs::read_to_string(log.path())?;
    let mut times: Vec<u64> =
        lines.lines().filter_map(|it| it.split('\t').nth(2)?.parse().ok()).collect();
    times.sort();
    Ok(*times.get(times.len() * 99 / 100).context("h2load logged nothing")? as f64)
}

fn h2load(options: &str) -> Result<u64> {
    let report = output(&mut command(&format!("h2load {options}")))?;
    ensure!(report.contains(" 0 failed, 0 errored"), "{report}");
    number_before(&report, " succeeded")
}

fn number_before(text: &str, label: &str) -> Result<u64> {
    let word = text.split_once(label).and_then(|(before, _)| before.split_whitespace().last());
    Ok(word.with_context(|| format!("no {label:?} in {text}"))?.parse()?)
}
