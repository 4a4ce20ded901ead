//! What holding replies costs a fast SQLite app.

use std::fs;
use std::net::SocketAddr;

use tokio::time::sleep;
use understudy_e2e::{Member, Site, Specimen, http, secs, sized, until};

use crate::wrk::{WRITE, wrk};
use crate::{median, postgres};

pub(crate) const CLIENTS: u32 = 32;
pub(crate) const SECONDS: u32 = 2;
const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
pub(crate) struct Speed {
    /// One client's median write.
    pub(crate) micros: f64,
    /// Many clients' writes a second.
    pub(crate) rate: f64,
}

/// The apps take turns, so that each meets the same machine.
async fn speeds<const N: usize>(apps: [SocketAddr; N]) -> [Speed; N] {
    let mut samples = [(); N].map(|()| (Vec::new(), Vec::new()));
    for _ in 0..ROUNDS {
        for (app, (latencies, rates)) in apps.iter().zip(&mut samples) {
            let url = format!("http://{app}/ledger/wal");
            latencies.push(wrk(url.clone(), 1, SECONDS, WRITE).await.median);
            let run = wrk(url, CLIENTS, SECONDS, WRITE).await;
            rates.push(run.requests / run.seconds);
        }
    }
    samples.map(|(latencies, rates)| Speed { micros: median(latencies), rate: median(rates) })
}

async fn grow(app: SocketAddr, mebibytes: u64) {
    let client = http::Client::new(secs(60));
    for _ in 0..mebibytes / 2 {
        client.send("PUT", app, "/ledger/wal", "2").await.unwrap();
    }
}

/// The sidecar's CPU for each request that changes nothing, in microseconds.
async fn idle_cost(site: &Site, primary: &Member, app: SocketAddr, acknowledge: &str) -> f64 {
    let patch = format!(r#"{{"spec":{{"acknowledge":"{acknowledge}"}}}}"#);
    site.kubectl(&format!("patch rg app --type merge --patch {patch}")).await;
    sleep(secs(1)).await;
    let sidecar = primary.sidecar();
    let before = sidecar.cpu();
    let requests = wrk(format!("http://{app}/"), CLIENTS, SECONDS, "").await.requests;
    (sidecar.cpu() - before).as_secs_f64() * 1e6 / requests
}

/// The app with no sidecar, and where it is reached.
pub(crate) async fn alone(site: &Site) -> (Member, SocketAddr) {
    let unlabelled = "spec: {template: {metadata: {labels: {understudy.dev/group: null}}}}";
    Specimen::stateful_set(site, 1).with_files().await.workload(unlabelled).apply(site).await;
    let pod = until("the pod", async || site.member("app-0").await.filter(|it| it.ready)).await;
    (pod.clone(), pod.address(8080))
}

/// The primary of three members, and where its sidecar is reached.
pub(crate) async fn replicated(site: &Site) -> (Member, SocketAddr) {
    let app = Specimen::stateful_set(site, 3).with_files().await.apply(site).await;
    let primary = site.healthy("app", 3).await.remove(0);
    (primary.clone(), primary.address(app.port))
}

pub(crate) async fn run() {
    let sites =
        [Site::shared("alone").await, Site::shared("small").await, Site::shared("large").await];
    let ((_, alone), (primary, small), (_, large)) =
        tokio::join!(alone(&sites[0]), replicated(&sites[1]), replicated(&sites[2]));
    let apps = [alone, small, large];
    let mebibytes = sized("MEBIBYTES", 1024);
    for (app, size) in apps.into_iter().zip([10, 10, mebibytes]) {
        grow(app, size).await;
    }
    crate::tree::settle(&primary.data("")).await;
    // The peak counts from here.
    fs::write(format!("/proc/{}/clear_refs", primary.sidecar().0), "5").unwrap();
    let [alone, small, large] = speeds(apps).await;
    let (mut held, mut unheld) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        unheld.push(idle_cost(&sites[1], &primary, apps[1], "Local").await);
        held.push(idle_cost(&sites[1], &primary, apps[1], "Replicated").await);
    }
    let (held, unheld) = (median(held), median(unheld));
    let memory = primary.sidecar().mebibytes("VmHWM");
    let [postgres_alone, postgres] = postgres::speeds().await;

    println!(
        "## Held replies\n\n\
         A Rust app inserts one indexed row for each request, in WAL mode with `synchronous = FULL`. \
         Alone it is reached directly; replicated, through the primary's sidecar, with three members. \
         PostgreSQL inserts the same row, alone and with two synchronous standbys, without TLS. \
         The client and all three members share the machine's cores.\n\n\
         | | One client's median write | Over the base | {CLIENTS} clients' writes a second | Over the base |\n\
         |---|---|---|---|---|"
    );
    let row = |name: &str, it: Speed, base: Option<Speed>, goals: [&str; 2]| {
        let ratio = |of: fn(Speed) -> f64, goal| {
            base.map_or(String::new(), |base| format!("{:.2}x{goal}", of(it) / of(base)))
        };
        let (slower, share) = (ratio(|it| it.micros, goals[0]), ratio(|it| it.rate, goals[1]));
        println!("| {name} | {:.0} µs | {slower} | {:.0} | {share} |", it.micros, it.rate);
    };
    row("SQLite, 10 MiB, alone", alone, None, ["", ""]);
    row("Replicated", small, Some(alone), [" (goal: 3x)", " (goal: 0.5x)"]);
    let name = format!("Replicated, {mebibytes} MiB, against 10 MiB");
    row(&name, large, Some(small), [" (goal: 1.2x)", " (goal: 0.8x)"]);
    row("PostgreSQL, alone", postgres_alone, None, ["", ""]);
    row("PostgreSQL, replicated", postgres, Some(postgres_alone), ["", ""]);
    println!(
        "\nA request that changes nothing costs the sidecar {held:.1} µs of CPU under `Replicated` \
         and {unheld:.1} µs under `Local`: {:+.0}% (goal: 10%). Over these loads the primary's \
         sidecar peaked at {memory:.1} MiB resident (goal: 24).",
        (held / unheld - 1.0) * 100.0
    );
}
