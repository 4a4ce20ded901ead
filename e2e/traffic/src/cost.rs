//! What a hop costs. The proxy has one core, and the load and the app share the other.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use understudy_traffic::member::{APP, APP_HTTP2, GRPC, Group, HTTP, TCP};
use understudy_traffic::peers::{self, LARGE_BYTES, Mode};
use understudy_traffic::process::{Process, pin};

use crate::load::{self, Load};
use crate::{median, this_program};

const ROUNDS: usize = 5;
const SECONDS: u32 = 1;

#[derive(Clone, Copy, Debug)]
enum Contender {
    Understudy,
    /// In at a replica and on to the primary, over mutual TLS. Both sidecars are counted.
    TwoHops,
    HAProxy,
    Nginx,
}

/// With no load of its own, a case measures latency at a fixed rate.
const CASES: [(&str, Mode, Option<Load>); 7] = [
    ("HTTP small", Mode::Http, Some(Load::Small(64))),
    ("HTTP large", Mode::Http, Some(Load::Large)),
    ("TCP small", Mode::Tcp, Some(Load::Small(64))),
    ("TCP large", Mode::Tcp, Some(Load::Large)),
    ("gRPC port", Mode::Http2, Some(Load::Http2)),
    ("new connections", Mode::Http, Some(Load::NewConnections)),
    ("fixed rate", Mode::Http, None),
];

pub(crate) fn run(only: &str) -> Result<()> {
    pin(None, 0)?;
    let directory = tempfile::tempdir()?;
    let _app = peers::file_server(directory.path(), &Group::on_loopback(1, 1))?;
    println!("Medians of {ROUNDS} interleaved rounds of {SECONDS} s.");
    for (name, mode, load) in CASES.into_iter().filter(|case| case.0.contains(only)) {
        let mut contenders = vec![Contender::Understudy, Contender::HAProxy, Contender::TwoHops];
        contenders.extend(matches!(mode, Mode::Http).then_some(Contender::Nginx));
        let mut rounds = vec![Vec::new(); contenders.len()];
        for _ in 0..ROUNDS {
            for (contender, rounds) in contenders.iter().zip(&mut rounds) {
                let (processes, address) = contender.start(mode, directory.path())?;
                rounds.push(measure(load, &processes, address)?);
            }
        }
        let units = match load {
            Some(Load::Large) => ["CPU ms/GiB", "MiB/s", "MiB resident"],
            Some(_) => ["CPU µs/request", "requests/s", "MiB resident"],
            None => ["µs at p99", "requests/s", "MiB resident"],
        };
        println!("\n{name:<16}{:>16}{:>14}{:>14}", units[0], units[1], units[2]);
        for (contender, rounds) in contenders.iter().zip(rounds) {
            let [cost, rate, memory] =
                [0, 1, 2].map(|i| median(rounds.iter().map(|it| it[i]).collect()));
            println!("{:<16}{cost:>16.1}{rate:>14.0}{memory:>14.0}", format!("{contender:?}"));
        }
    }
    Ok(())
}

/// The cost, the rate, and the peak memory of the largest process.
fn measure(load: Option<Load>, processes: &[Process], address: SocketAddr) -> Result<[f64; 3]> {
    let cpu = || processes.iter().map(|it| Ok(it.cpu()?.as_secs_f64())).sum::<Result<f64>>();
    let (cost, rate) = match load {
        None => (load::p99_at_fixed_rate(address, SECONDS)?, 20_000.0),
        Some(load) => {
            let before = cpu()?;
            let requests = load::apply(load, address, SECONDS)? as f64;
            let (spent, mebibytes) = (cpu()? - before, requests * (LARGE_BYTES >> 20) as f64);
            match load {
                Load::Large => (spent * 1e3 * 1024.0 / mebibytes, mebibytes / f64::from(SECONDS)),
                _ => (spent * 1e6 / requests, requests / f64::from(SECONDS)),
            }
        }
    };
    let memory = processes.iter().map(Process::peak_memory).collect::<Result<Vec<_>>>()?;
    Ok([cost, rate, memory.into_iter().fold(0.0, f64::max)])
}

impl Contender {
    fn start(self, mode: Mode, directory: &Path) -> Result<(Vec<Process>, SocketAddr)> {
        let (port, app) = match mode {
            Mode::Http => (HTTP, APP),
            Mode::Http2 => (GRPC, APP_HTTP2),
            Mode::Tcp => (TCP, APP),
        };
        let group = Group::on_loopback(1, if matches!(self, Self::TwoHops) { 2 } else { 1 });
        let (listen, app) = (group.at(group.ips.len() - 1, port), group.at(0, app));
        let processes = match self {
            Self::Understudy | Self::TwoHops => group.start(|_| this_program())?,
            Self::HAProxy => vec![peers::haproxy(directory, mode, listen, &[app])?],
            Self::Nginx => vec![peers::nginx_proxy(directory, listen, app)?],
        };
        Ok((processes.into_iter().map(|it| it.pinned(1)).collect::<Result<_>>()?, listen))
    }
}
