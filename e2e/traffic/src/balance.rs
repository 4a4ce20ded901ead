//! How well a pool is used when one of its three workers is ten times slower.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use understudy_traffic::member::{APP, Group, HTTP, Spread, TCP};
use understudy_traffic::peers::{self, Mode};
use understudy_traffic::process::Process;

use crate::load::{self, Load};
use crate::{median, this_program};

const JOB_MILLISECONDS: [u64; 3] = [10, 10, 100];
const THREADS: usize = 8;
/// As many clients as the pool has threads, so that a poor choice leaves a thread idle.
const CLIENTS: u32 = 24;
const ROUNDS: usize = 3;
const SECONDS: u32 = 3;

enum Contender {
    Ours(Spread),
    LeastConn,
    LeastConnRelayed,
}

const CONTENDERS: [Contender; 4] = [
    Contender::Ours(Spread::RoundRobin),
    Contender::Ours(Spread::LoadFactor),
    Contender::LeastConn,
    Contender::LeastConnRelayed,
];

pub(crate) fn run() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let group = Group::on_loopback(2, 4);
    let apps = [1, 2, 3].map(|worker| group.at(worker, APP));
    let start = |(address, milliseconds): (SocketAddr, u64)| {
        let arguments = ["worker".into(), address.to_string(), milliseconds.to_string()];
        Process::serve(this_program().args(arguments), address)
    };
    let _workers = apps.into_iter().zip(JOB_MILLISECONDS).map(start).collect::<Result<Vec<_>>>()?;

    let [entries, relays] = [(0, HTTP), (1, TCP)]
        .map(|(first, port)| [0, 1, 2].map(|member| group.at(first + member, port)));
    let haproxy = |at, to: &[_]| peers::haproxy(directory.path(), Mode::Http, at, to);
    let rates = |contender: &Contender| {
        let _proxies: Vec<_> = match *contender {
            Contender::Ours(spread) => {
                Group { spread: Some(spread), ..group.clone() }.start(|_| this_program())?
            }
            Contender::LeastConn => {
                entries.iter().map(|at| haproxy(*at, &apps)).collect::<Result<_>>()?
            }
            Contender::LeastConnRelayed => {
                let second = relays.iter().zip(apps).map(|(at, app)| haproxy(*at, &[app]));
                second
                    .chain(entries.iter().map(|at| haproxy(*at, &relays)))
                    .collect::<Result<_>>()?
            }
        };
        // Lets the members hear each other's first reports.
        thread::sleep(Duration::from_millis(600));
        anyhow::Ok([rate(&entries[..1])?, rate(&entries)?])
    };
    let round = |_| CONTENDERS.iter().map(rates).collect::<Result<Vec<_>>>();
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;

    println!(
        "## Balancing with a slow worker

Three workers have {THREADS} threads each, and take {JOB_MILLISECONDS:?} ms for a job. {CLIENTS} clients send one job
after another, through one entry point or spread over three. With three, there are three HAProxy
processes too. Understudy's jobs pass the worker's own sidecar as well, so the last contender has a
HAProxy in front of each worker, without TLS. Figures are jobs a second, the median of {ROUNDS}
interleaved rounds of {SECONDS} s.

| Entry points | RoundRobin | LoadFactor | HAProxy leastconn | The same with two hops \
| LoadFactor / RoundRobin (goal: 3) | LoadFactor / leastconn (goal: 1) |
|---|--:|--:|--:|--:|--:|--:|"
    );
    for (index, entries) in ["One", "Three"].into_iter().enumerate() {
        let [turn, load, least, relayed] =
            [0, 1, 2, 3].map(|who| median(rounds.iter().map(|round| round[who][index]).collect()));
        let ratios = format!("{:.2} | {:.2}", load / turn, load / least);
        println!("| {entries} | {turn:.0} | {load:.0} | {least:.0} | {relayed:.0} | {ratios} |");
    }
    Ok(())
}

fn rate(entries: &[SocketAddr]) -> Result<f64> {
    let clients = Load::Small(CLIENTS / entries.len() as u32);
    let apply = |&entry| thread::spawn(move || load::apply(clients, entry, SECONDS));
    let loads: Vec<_> = entries.iter().map(apply).collect();
    let served = loads.into_iter().map(|load| load.join().expect("a load panicked"));
    Ok(served.sum::<Result<u64>>()? as f64 / f64::from(SECONDS))
}

/// An app with a fixed number of threads, which every request occupies for `job`.
pub(crate) async fn work(address: SocketAddr, job: Duration) -> Result<()> {
    let threads = Arc::new(Semaphore::new(THREADS));
    let answer = async move || {
        let _thread = threads.acquire().await;
        tokio::time::sleep(job).await;
    };
    Ok(axum::serve(TcpListener::bind(address).await?, Router::new().fallback(answer)).await?)
}
