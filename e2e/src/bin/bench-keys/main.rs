//! Sessions and keys beside ZooKeeper. The argument picks a part; `e2e/bench/keys` runs them all.

mod expiry;
mod scale;
mod servers;
mod speed;
mod wire;

use understudy_e2e::{Site, Specimen};

#[tokio::main]
async fn main() {
    let site = Site::exclusive("bench-keys").await;
    let idle_app = "command: [/specimen, hook, idle]";
    let group =
        Specimen::stateful_set(&site, 3).group("{ports: null, sessions: {zookeeper: true}}");
    // The app only waits, so that it takes none of the machine.
    group.tell("hang-idle", true);
    group.container(idle_app).apply(&site).await;
    let members = site.healthy("app", 3).await;
    match std::env::args().nth(1).as_deref() {
        Some("speed") => speed::run(&site, &members).await,
        Some("expiry") => expiry::run(&site, &members).await,
        Some("scale") => scale::run(&site, &members).await,
        _ => panic!("choose speed, expiry or scale"),
    }
}

/// The least, the median and the most.
fn spread(mut figures: Vec<f64>) -> [f64; 3] {
    figures.sort_by(f64::total_cmp);
    [0, figures.len() / 2, figures.len() - 1].map(|place| figures[place])
}
