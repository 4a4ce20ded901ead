//! `make demo`: cuts the power to the primary's node under load, and shows what clients saw.

use tokio::time::sleep;
use understudy_core::Instant;
use understudy_e2e::ledger::{self, Confirmed, KINDS};
use understudy_e2e::{Site, Specimen, cluster, secs};

/// What each of the [`KINDS`] is.
const PLACES: [&str; KINDS.len()] = [
    "SQLite, with a WAL",
    "SQLite, with a rollback journal",
    "SQLite, opened for each request",
    "a file that is appended to",
    "files replaced by renaming",
];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let site = Site::exclusive("demo").await;
    println!("\nStarting three pods of an app that keeps SQLite databases and plain files.");
    let app = Specimen::stateful_set(&site, 3).with_files().await.apply(&site).await;
    let primary = site.healthy("app", 3).await.remove(0);
    println!("\n{}", site.plugin("status", "").await.unwrap());

    println!("Ten clients are writing through its Service, and give up on a request after 3 s.");
    let service = site.service("own").await;
    let load = ledger::load(service, secs(3));
    sleep(secs(2)).await;
    println!("Cutting the power to {}, where {} runs.\n", primary.node, primary.name);
    let cut = Instant::now();
    cluster::control(&["crash", &primary.node]).await;
    sleep(secs(10)).await;
    let outcome = load.stop().await;

    println!("second  confirmed  failed  served by");
    for second in 0..11 {
        let during =
            |at: &Instant| (*at + secs(1) - cut).as_secs() == second && *at + secs(1) >= cut;
        let pods: Vec<_> =
            outcome.confirmed.iter().filter(|it| during(&it.0)).map(|it| &it.2).collect();
        let failed = outcome.failures.iter().filter(|it| during(&it.0)).count();
        let pod = pods.last().map_or("", |pod| pod.as_str());
        println!("{:>6}  {:>9}  {failed:>6}  {pod}", second as i64 - 1, pods.len());
    }
    let taken_over = outcome.confirmed.iter().find(|(_, _, pod)| *pod != primary.name);
    let (at, _, successor) = taken_over.expect("another member takes over");
    println!("\n{successor} answered {:.2?} after the cut.", *at - cut);
    app.assert_never_ran_twice();
    println!("The app never ran twice.\n");
    println!("{}", site.plugin("status", "").await.unwrap_or_else(|unhealthy| unhealthy));

    let (mut confirmed, mut lost) = (Confirmed::default(), 0);
    confirmed.add(&outcome);
    println!("kept in                          confirmed  survived");
    for (kind, place) in KINDS.into_iter().zip(PLACES) {
        let (count, missing) = (confirmed.count(kind), confirmed.missing(service, kind).await);
        println!("{place:<31}  {count:>9}  {:>8}", count - missing);
        lost += missing;
    }
    println!("\nOf {} confirmed writes, {lost} were lost.", outcome.confirmed.len());
    assert_eq!(lost, 0);

    cluster::control(&["boot", &primary.node]).await;
    site.healthy("app", 3).await;
    println!("With the power back, {} has caught up as a replica.", primary.name);
}
