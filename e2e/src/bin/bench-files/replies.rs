//! What holding replies costs a fast SQLite app.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;

use tokio::process::Command;
use tokio::time::sleep;
use understudy_e2e::{Member, Site, Specimen, cluster, http, millis, secs, sized, until};

use crate::{median, output, postgres};

pub(crate) const CLIENTS: u32 = 32;
pub(crate) const SECONDS: u32 = 2;
const ROUNDS: usize = 3;

const WRITE: &str = r#"
function init() math.randomseed(os.time()) end
function request() return wrk.format("POST", nil, nil, math.random() .. "-" .. math.random()) end
"#;
const REPORT: &str = r#"
function done(all, latency)
  local errors = all.errors.status + all.errors.read + all.errors.timeout
  print("result", errors, latency:percentile(50), all.requests, all.duration / 1e6)
end
"#;

#[derive(Clone, Copy)]
pub(crate) struct Speed {
    /// One client's median write.
    pub(crate) micros: f64,
    /// Many clients' writes a second.
    pub(crate) rate: f64,
}

/// Returns the median latency in microseconds, the number of requests, and the seconds.
async fn wrk(url: String, clients: u32, script: &str) -> [f64; 3] {
    let path = cluster::state().join("wrk.lua");
    fs::write(&path, [script, REPORT].concat()).unwrap();
    let options = ["-t1".into(), format!("-c{clients}"), format!("-d{SECONDS}"), url];
    let report = output(Command::new("wrk").args(options).arg("--script").arg(path)).await;
    let result = report.split("result").nth(1).expect(&report).split_whitespace();
    let result = Vec::from_iter(result.map(|number| number.parse().unwrap()));
    assert_eq!(result[0], 0.0, "{report}");
    [result[1], result[2], result[3]]
}

/// The apps take turns, so that each meets the same machine.
async fn speeds<const N: usize>(apps: [SocketAddr; N]) -> [Speed; N] {
    let mut samples = [(); N].map(|()| (Vec::new(), Vec::new()));
    for _ in 0..ROUNDS {
        for (app, (latencies, rates)) in apps.iter().zip(&mut samples) {
            let url = format!("http://{app}/ledger/wal");
            latencies.push(wrk(url.clone(), 1, WRITE).await[0]);
            let [_, requests, seconds] = wrk(url, CLIENTS, WRITE).await;
            rates.push(requests / seconds);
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
async fn idle_cost(site: &Site, primary: &Member, port: u16, acknowledge: &str) -> f64 {
    let patch = format!(r#"{{"spec":{{"acknowledge":"{acknowledge}"}}}}"#);
    site.kubectl(&format!("patch rg app --type merge --patch {patch}")).await;
    sleep(secs(1)).await;
    let sidecar = primary.sidecar();
    let nanos = || {
        let threads = fs::read_dir(format!("/proc/{}/task", sidecar.0)).unwrap().flatten();
        let times = threads.filter_map(|it| fs::read_to_string(it.path().join("schedstat")).ok());
        times.map(|it| it.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
    };
    let before = nanos();
    let [_, requests, _] = wrk(format!("http://{}/", primary.address(port)), CLIENTS, "").await;
    (nanos() - before) / requests / 1e3
}

/// One client's median write while another file grows by 100 MiB a second.
async fn beside_upload(primary: &Member, app: SocketAddr) -> f64 {
    primary.write("upload", "");
    let mut file = fs::File::options().append(true).open(primary.data("upload")).unwrap();
    let (piece, mut pace) = (vec![1; 1 << 20], tokio::time::interval(millis(10)));
    let upload = async {
        for _ in 0..SECONDS * 100 {
            pace.tick().await;
            file.write_all(&piece).unwrap();
        }
    };
    tokio::join!(wrk(format!("http://{app}/ledger/wal"), 1, WRITE), upload).0[0]
}

async fn replicated(site: &Site) -> (Member, u16) {
    let app = Specimen::stateful_set(site, 3).with_files().await.apply(site).await;
    (site.healthy("app", 3).await.remove(0), app.port)
}

pub(crate) async fn run() {
    let sites =
        [Site::shared("alone").await, Site::shared("small").await, Site::shared("large").await];
    let unlabelled = "spec: {template: {metadata: {labels: {understudy.dev/group: null}}}}";
    Specimen::stateful_set(&sites[0], 1)
        .with_files()
        .await
        .workload(unlabelled)
        .apply(&sites[0])
        .await;
    let ((primary, port), (other, _)) = tokio::join!(replicated(&sites[1]), replicated(&sites[2]));
    let alone =
        until("the pod", async || sites[0].member("app-0").await.filter(|it| it.ready)).await;
    let apps = [alone.address(8080), primary.address(port), other.address(port)];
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
        unheld.push(idle_cost(&sites[1], &primary, port, "Local").await);
        held.push(idle_cost(&sites[1], &primary, port, "Replicated").await);
    }
    let (held, unheld) = (median(held), median(unheld));
    let memory = primary.sidecar().mebibytes("VmHWM");
    let beside_upload = beside_upload(&primary, apps[1]).await;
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
         sidecar peaked at {memory:.1} MiB resident (goal: 24). Beside an upload of 100 MiB a \
         second, one client's median write took {beside_upload:.0} µs.",
        (held / unheld - 1.0) * 100.0
    );
}
