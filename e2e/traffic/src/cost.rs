//! What a hop costs. The proxy has one core, and the load and the app share the other.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use understudy_traffic::member::{APP, APP_HTTP2, GRPC, Group, HTTP, TCP};
use understudy_traffic::peers::{self, LARGE_BYTES, Mode};
use understudy_traffic::process::{Process, pin};

use crate::load::{self, Load};
use crate::{median, this_program};

const SECONDS: u32 = 1;
const METHOD: &str = "\
## The cost of the proxy

The sidecar's proxy, with every default on, runs alone in a process on one core, as do HAProxy and
nginx, with one thread and no log. wrk or h2load and the app, an nginx, share the other core. Small
is 5 bytes over 64 connections, and large is 4 MiB over 8. Two hops is in at a replica and on to the
primary over mutual TLS, with both proxies on the one core and both counted. Each figure is the
median of interleaved rounds of 1 s: five where there is a goal, else three.

| | Understudy | HAProxy | nginx | Two hops | Understudy / HAProxy | Goal |
|---|--:|--:|--:|--:|--:|---|";

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Understudy,
    HAProxy,
    Nginx,
    TwoHops,
}

const CONTENDERS: [Contender; 4] =
    [Contender::Understudy, Contender::HAProxy, Contender::Nginx, Contender::TwoHops];

/// A name, what is sent, and the most that it may cost as a multiple of HAProxy's. With no load of
/// its own, a case measures latency at a fixed rate.
const CASES: [(&str, Mode, Option<Load>, Option<f64>); 7] = [
    ("HTTP, small", Mode::Http, Some(Load::Small(64)), Some(1.1)),
    ("HTTP, large", Mode::Http, Some(Load::Large), Some(1.0)),
    ("TCP, small", Mode::Tcp, Some(Load::Small(64)), Some(1.0)),
    ("TCP, large", Mode::Tcp, Some(Load::Large), Some(1.0)),
    ("HTTP/2 on a gRPC port, small", Mode::Http2, Some(Load::Http2), None),
    ("A new connection for each request", Mode::Http, Some(Load::NewConnections), None),
    ("20,000 requests a second", Mode::Http, None, None),
];

pub(crate) fn run(only: &str) -> Result<()> {
    pin(None, 0)?;
    let directory = tempfile::tempdir()?;
    let _app = peers::file_server(directory.path(), &Group::on_loopback(1, 1))?;
    println!("{METHOD}");
    for (name, mode, load, goal) in CASES.into_iter().filter(|case| case.0.contains(only)) {
        let mut rounds = CONTENDERS.map(|_| Vec::new());
        for _ in 0..if goal.is_some() { 5 } else { 3 } {
            for (contender, rounds) in CONTENDERS.into_iter().zip(&mut rounds) {
                if contender != Contender::Nginx || matches!(mode, Mode::Http) {
                    let (processes, address) = contender.start(mode, directory.path())?;
                    rounds.push(measure(load, &processes, address)?);
                }
            }
        }
        let units: &[_] = match load {
            Some(Load::Large) => &["CPU ms a GiB", "MiB a second"],
            Some(_) => &["CPU µs a request", "requests a second"],
            None => &["µs at p99", "MiB resident"],
        };
        for (index, unit) in units.iter().enumerate() {
            let figures = rounds.each_ref().map(|all| all.iter().map(|it| it[index]).collect());
            print_row(&format!("{name}: {unit}"), figures, goal.filter(|_| index == 0));
        }
    }
    Ok(())
}

fn print_row(name: &str, rounds: [Vec<f64>; 4], goal: Option<f64>) {
    let ratio = median(rounds[0].clone()) / median(rounds[1].clone());
    let cells = rounds.map(|rounds| match (!rounds.is_empty()).then(|| median(rounds)) {
        Some(figure) => format!("{figure:.*}", usize::from(figure < 100.0)),
        None => String::new(),
    });
    let goal = goal.map(|goal| format!("at most {goal:.1}")).unwrap_or_default();
    println!("| {name} | {} | {ratio:.2} | {goal} |", cells.join(" | "));
}

/// The cost and the rate, or without a load the latency and the largest process's peak memory.
fn measure(load: Option<Load>, processes: &[Process], address: SocketAddr) -> Result<[f64; 2]> {
    let Some(load) = load else {
        let latency = load::p99_at_fixed_rate(address, SECONDS)?;
        let memory = processes.iter().map(Process::peak_memory).collect::<Result<Vec<_>>>()?;
        return Ok([latency, memory.into_iter().fold(0.0, f64::max)]);
    };
    let cpu = || processes.iter().map(|it| Ok(it.cpu()?.as_secs_f64())).sum::<Result<f64>>();
    let before = cpu()?;
    let requests = load::apply(load, address, SECONDS)? as f64;
    let (spent, mebibytes) = (cpu()? - before, requests * (LARGE_BYTES >> 20) as f64);
    Ok(match load {
        Load::Large => [spent * 1e3 * 1024.0 / mebibytes, mebibytes / f64::from(SECONDS)],
        _ => [spent * 1e6 / requests, requests / f64::from(SECONDS)],
    })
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
