//! What a hop costs. The proxy has one core, and the load and the app share the other.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};
use understudy_e2e::hosted::{APP, APP_HTTP2, APP_TCP, GRPC, HTTP, Hosted, TCP, local};
use understudy_e2e::servers::{self, LARGE_BYTES, Mode};
use understudy_e2e::{Loopback, Process, Site, median};

use crate::load::{self, Load};

/// Where HAProxy or nginx listens, in the primary's pod.
const PEER: u16 = 15_020;
const SECONDS: u32 = 1;
const METHOD: &str = "\
## The cost of the proxy

The primary's sidecar, with every default on, has one core, and all its threads are counted. HAProxy
and nginx take their turns in the same pod, with one thread and no log. wrk or h2load and the app, an
nginx, share the other core. The client runs in the pod that it calls, so that the cluster's virtual
network dilutes no ratio. Small is 5 bytes over 64 connections, and large is 4 MiB over 8. Two hops
is in at a replica and on to the primary over mutual TLS, with both sidecars on the one core and both
counted. Each figure is the median of interleaved rounds of 1 s: nine where there is a goal, else three.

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
    ("HTTP, small", Mode::Http, Some(Load::Small), Some(1.1)),
    ("HTTP, large", Mode::Http, Some(Load::Large), Some(1.0)),
    ("TCP, small", Mode::Tcp, Some(Load::Small), Some(1.0)),
    ("TCP, large", Mode::Tcp, Some(Load::Large), Some(1.0)),
    ("HTTP/2 on a gRPC port, small", Mode::Http2, Some(Load::Http2), None),
    ("A new connection for each request", Mode::Http, Some(Load::NewConnections), None),
    ("20,000 requests a second", Mode::Http, None, None),
];

pub(crate) async fn run(only: &str) -> Result<()> {
    let (site, directory) = (Site::shared("cost").await, tempfile::tempdir()?);
    let hosted = Hosted::start(&site).await;
    pin(None, 0)?;
    let _app = hosted.primary.enter(|| servers::file_server(directory.path()))?;
    println!("{METHOD}");
    for (name, mode, load, goal) in CASES.into_iter().filter(|case| case.0.contains(only)) {
        let mut rounds = CONTENDERS.map(|_| Vec::new());
        for _ in 0..if goal.is_some() { 9 } else { 3 } {
            for (contender, rounds) in CONTENDERS.into_iter().zip(&mut rounds) {
                if contender != Contender::Nginx || matches!(mode, Mode::Http) {
                    rounds.push(contender.measure(&hosted, mode, load, directory.path())?);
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

/// The cost and the rate, or without a load the latency and the largest process's memory.
fn measure(load: Option<Load>, processes: &[Process], address: SocketAddr) -> Result<[f64; 2]> {
    let Some(load) = load else {
        let latency = load::p99_at_fixed_rate(address, SECONDS)?;
        return Ok([latency, processes.iter().map(|it| it.mebibytes("VmRSS")).fold(0.0, f64::max)]);
    };
    let cpu = || processes.iter().map(|it| it.cpu().as_secs_f64()).sum::<f64>();
    let before = cpu();
    let requests = load::apply(load, address, SECONDS)? as f64;
    let (spent, mebibytes) = (cpu() - before, requests * (LARGE_BYTES >> 20) as f64);
    Ok(match load {
        Load::Large => [spent * 1e3 * 1024.0 / mebibytes, mebibytes / f64::from(SECONDS)],
        _ => [spent * 1e6 / requests, requests / f64::from(SECONDS)],
    })
}

impl Contender {
    fn measure(
        self,
        hosted: &Hosted,
        mode: Mode,
        load: Option<Load>,
        directory: &Path,
    ) -> Result<[f64; 2]> {
        let (port, app) = match mode {
            Mode::Http => (HTTP, local(APP)),
            Mode::Http2 => (GRPC, local(APP_HTTP2)),
            Mode::Tcp => (TCP, local(APP_TCP)),
        };
        let path = &hosted.members[..if self == Self::TwoHops { 2 } else { 1 }];
        let entry = &path[path.len() - 1];
        Loopback::of(entry).context("the sidecar has ended")?.enter(|| {
            let peer = match self {
                Self::Understudy | Self::TwoHops => None,
                Self::HAProxy => {
                    Some(servers::haproxy(directory, mode, entry.address(PEER), &[app])?)
                }
                Self::Nginx => Some(servers::nginx_proxy(directory, entry.address(PEER), app)?),
            };
            let (processes, port) = match &peer {
                Some(peer) => (vec![peer.process()], PEER),
                None => (path.iter().map(|member| member.sidecar()).collect(), port),
            };
            processes.iter().try_for_each(|process| pin(Pid::from_raw(process.0), 1))?;
            measure(load, &processes, entry.address(port))
        })
    }
}

/// Keeps a process's main thread, or this thread and all that it starts, on one core.
fn pin(thread: Option<Pid>, core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(thread, &cores).context("the benchmarks need two cores")
}
