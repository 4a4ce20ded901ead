//! What changes with ten times the files, and with one very large file.

use std::time::Instant;

use tokio::time::sleep;
use understudy_e2e::{Fault, Member, Site, Specimen, http, millis, secs, sized, until};

use crate::transfer::{GROUP, move_in, ours};
use crate::{output, tree};

const FILE_BYTES: u64 = 1024;

/// From the moment at which the primary is cut off to another's first confirmed write.
async fn failover(site: &Site, port: u16) -> f64 {
    let members = site.healthy("app", 2).await;
    let takeover = async {
        let (start, client) = (Instant::now(), http::Client::new(millis(200)));
        while client.send("POST", members[1].address(port), "/write", "").await.ok().as_ref()
            != Some(&members[1].name)
        {
            assert!(start.elapsed() < secs(120), "nobody took over");
            sleep(millis(5)).await;
        }
        start.elapsed().as_secs_f64()
    };
    let seconds = Fault::Isolation.during(site, "app", &members[0], takeover).await;
    site.successor("app", &members[0]).await;
    seconds
}

async fn add(site: &Site, name: &str, count: u64, size: u64) -> (f64, Vec<Member>) {
    let members = site.healthy("app", 2).await;
    let top = members[0].data(name);
    let paths = tokio::task::spawn_blocking(move || tree::make(&top, count, size)).await.unwrap();
    let (_, cost) = ours(&members, name, &paths, move_in(&members[0], name)).await;
    eprintln!("{name}: {:.1} s", cost.seconds);
    (cost.seconds, members)
}

/// How much content a replica's sidecar reads when it starts again.
async fn reread(site: &Site, members: &[Member]) -> f64 {
    let old = members[1].sidecar();
    old.kill();
    until("a new sidecar", async || members[1].process(Member::SIDECAR).filter(|it| *it != old))
        .await;
    // It publishes nothing before it has looked at every file.
    members[0].write("live/marker", "");
    until("a new file to arrive", async || members[1].read("live/marker")).await;
    site.healthy("app", 2).await;
    members[1].metric("files_read_bytes_total").await.unwrap()
}

/// Keeps a session of two seconds alive on `member`, and never returns unless that fails.
async fn keep_session(member: &Member) {
    let curl = async |method: &str, path: &str| {
        let url = format!("http://127.0.0.1:7300/v1/sessions{path}");
        let arguments =
            ["-fsS", "--noproxy", "*", "--json", r#"{"timeout":"2s"}"#, "-X", method, &url];
        output(member.command("curl").args(arguments)).await
    };
    let session: serde_json::Value = serde_json::from_str(&curl("POST", "").await).unwrap();
    for _ in 0..10_000 {
        curl("PUT", &format!("/{}", session["id"].as_str().unwrap())).await;
        sleep(millis(500)).await;
    }
}

pub(crate) async fn run() {
    let site = Site::exclusive("scale").await;
    let app = Specimen::stateful_set(&site, 2).with_files().await.group(GROUP).apply(&site).await;
    let (count, gibibytes) = (sized("FILES", 500_000), sized("GIBIBYTES", 5));
    let empty = failover(&site, app.port).await;

    let (members, term) = (site.healthy("app", 2).await, site.term("app").await);
    let huge = tokio::select! {
        (seconds, _) = add(&site, "huge", 1, gibibytes << 30) => seconds,
        () = keep_session(&members[1]) => panic!("the copy took too long"),
    };
    let failovers = site.term("app").await - term;
    let peak = |members: &[Member]| [0, 1].map(|it| members[it].sidecar().mebibytes("VmHWM"));
    let huge_peak = peak(&members);
    std::fs::remove_dir_all(members[0].data("live/huge")).unwrap();

    let (tenth, _) = add(&site, "tenth", count / 10, FILE_BYTES).await;
    let (rest, members) = add(&site, "rest", count - count / 10, FILE_BYTES).await;
    let [primary, replica] = peak(&members);
    let reread = reread(&site, &members).await;
    let full = failover(&site, app.port).await;

    let each = |seconds: f64, files: u64| seconds / files as f64 * 1e6;
    let (first, later) = (each(tenth, count / 10), each(rest, count - count / 10));
    println!(
        "## Files at scale\n\n\
         Two members. Files of 1 KiB are moved into the replicated directory, a tenth of them first \
         and then the rest, and timed until the replica shows them. A failover runs from cutting the \
         primary off to its successor's first confirmed write.\n\n\
         | With {count} files | Measured | Goal |\n|---|---|---|\n\
         | Time for each file: the first tenth, the rest | {first:.0} µs, {later:.0} µs ({:.2}x) | in proportion |\n\
         | The sidecar's peak memory: primary, replica | {primary:.0} MiB, {replica:.0} MiB | 128 MiB |\n\
         | Content read by a replica's restarted sidecar | {reread} bytes | 0 |\n\
         | Failover: with no files, with all | {empty:.2} s, {full:.2} s | no slower |\n\n\
         One file of {gibibytes} GiB took {huge:.1} s, with {failovers} failovers, while a session \
         with a timeout of 2 s stayed alive. The sidecars' peak memory was {:.0} and {:.0} MiB.",
        later / first,
        huge_peak[0],
        huge_peak[1],
    );
}
