//! `make demo`: cuts the power to the primary's node under load, and shows what clients saw.

use tokio::time::sleep;
use understudy_core::Instant;
use understudy_e2e::{Load, Site, Specimen, cluster, secs};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let site = Site::exclusive("demo").await;
    println!("\nStarting three pods of an app that must never run twice.");
    let app = Specimen::stateful_set(&site, 3).apply(&site).await;
    let primary = site.healthy("app", 3).await.remove(0);
    println!("\n{}", site.plugin("status", "").await.unwrap());

    println!("Four clients are writing through its Service, and give up on a request after 3 s.");
    let load = Load::start(site.service("own").await, &["/write"; 4], secs(3));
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
    app.assert_delivered_once(&outcome);
    println!("The app never ran twice, and no write reached it twice.\n");
    println!("{}", site.plugin("status", "").await.unwrap_or_else(|unhealthy| unhealthy));
}
