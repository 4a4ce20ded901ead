//! How well a pool is used when one of its three workers is ten times slower.

use std::net::SocketAddr;
use std::thread;

use anyhow::Result;
use understudy_e2e::servers::{self, Mode};
use understudy_e2e::{Loopback, Member, Site, Specimen, http, median, policy, secs};

use crate::load::{self, Load};

const JOB_MILLISECONDS: [u64; 3] = [10, 10, 100];
const THREADS: u32 = 8;
/// Entry points and clients. With as many clients as threads, a poor choice leaves a thread idle.
const CASES: [(usize, u32); 4] = [(1, 3 * THREADS), (3, 3 * THREADS), (1, 3), (3, 12 * THREADS)];
const ROUNDS: usize = 3;
const SECONDS: u32 = 3;

/// The ports of the app, and of HAProxy as a single hop, as the first of two, and as the second.
const APP: u16 = 8080;
const DIRECT: u16 = 15_001;
const RELAYED: u16 = 15_002;
const RELAY: u16 = 15_003;

pub(crate) async fn run() -> Result<()> {
    let (site, directory) = (Site::shared("balance").await, tempfile::tempdir()?);
    let app = Specimen::stateful_set(&site, 4).group("standby: Hot").apply(&site).await;
    let members = site.healthy("app", 4).await;
    let (entries, workers) = (&members[..3], &members[1..]);
    let at = |members: &[Member], port| Vec::from_iter(members.iter().map(|it| it.address(port)));

    let haproxy = |member: &Member, port, to: &[SocketAddr]| {
        let start = || servers::haproxy(directory.path(), Mode::Http, member.address(port), to);
        Loopback::of(member).expect("the sidecar runs").enter(start)
    };
    let mut peers = Vec::new();
    for (worker, milliseconds) in workers.iter().zip(JOB_MILLISECONDS) {
        let pool = format!("/job?threads={THREADS}&milliseconds={milliseconds}");
        http::Client::new(secs(5)).send("PUT", worker.address(APP), &pool, "").await?;
        peers.push(haproxy(worker, RELAY, &[worker.address(APP)])?);
    }
    for entry in entries {
        peers.push(haproxy(entry, DIRECT, &at(workers, APP))?);
        peers.push(haproxy(entry, RELAYED, &at(workers, RELAY))?);
    }

    let contenders = [
        (Some("RoundRobin"), app.port),
        (Some("LoadFactor"), app.port),
        (None, DIRECT),
        (None, RELAYED),
    ];
    let mut rates = contenders.map(|_| CASES.map(|_| Vec::new()));
    for _ in 0..ROUNDS {
        for ((method, port), rates) in contenders.into_iter().zip(&mut rates) {
            if let Some(method) = method {
                let spec = format!("method: {method}, routes: [{{to: Workers}}]");
                site.apply(&policy("app", &spec)).await;
            }
            tokio::time::sleep(secs(1)).await;
            for ((count, clients), rates) in CASES.into_iter().zip(rates) {
                rates.push(rate(&at(&entries[..count], port), clients)?);
            }
        }
    }

    println!(
        "## Balancing with a slow worker

Three workers have {THREADS} threads each, and take {JOB_MILLISECONDS:?} ms for a job. Each client sends one job
after another, through one member's sidecar or spread over three. HAProxy runs in the same pods.
Understudy's jobs pass the worker's own sidecar as well, so the last contender has a HAProxy in
front of each worker, without TLS. Figures are jobs a second, the median of {ROUNDS} interleaved rounds
of {SECONDS} s.

| Entry points | Clients | RoundRobin | LoadFactor | HAProxy leastconn | The same with two hops \
| LoadFactor / RoundRobin (goal: 3) | LoadFactor / leastconn (goal: 1) |
|--:|--:|--:|--:|--:|--:|--:|--:|"
    );
    for (index, (entries, clients)) in CASES.into_iter().enumerate() {
        let [turn, load, least, relayed] = rates.each_ref().map(|it| median(it[index].clone()));
        let ratios = format!("{:.2} | {:.2}", load / turn, load / least);
        println!(
            "| {entries} | {clients} | {turn:.0} | {load:.0} | {least:.0} | {relayed:.0} | {ratios} |"
        );
    }
    Ok(())
}

fn rate(entries: &[SocketAddr], clients: u32) -> Result<f64> {
    let clients = Load::Jobs(clients / entries.len() as u32);
    let apply = |&entry| thread::spawn(move || load::apply(clients, entry, SECONDS));
    let loads: Vec<_> = entries.iter().map(apply).collect();
    let served = loads.into_iter().map(|load| load.join().expect("a load panicked"));
    Ok(served.sum::<Result<u64>>()? as f64 / f64::from(SECONDS))
}
