//! How long clients are without a primary. `ROUNDS` says how often each is tried (10).

mod client_go;
mod ours;
mod patroni;

use std::time::Duration;

use understudy_e2e::sized;

use crate::ours::{GROUPS, Groups};
use crate::patroni::Patroni;

/// The characters in the chart's longest bar.
const CHART_WIDTH: f64 = 60.0;

#[derive(Default)]
struct Times(Vec<Duration>);

impl Times {
    fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort();
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]).as_secs_f64() / 2.0
    }

    fn cells(&self) -> String {
        let worst = self.0.iter().max().expect("at least one round");
        format!("{:.3} s | {:.3} s", self.median(), worst.as_secs_f64())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let rounds = sized("ROUNDS", 10) as usize;
    // Each of Patroni's takes most of a minute.
    let fewer = rounds.div_ceil(2);
    let groups = Groups::start().await;
    let mut patroni = Patroni::start().await;
    let idle = groups.idle_memory().await;
    let (cuts, client_go, patroni_failovers) = tokio::join!(
        groups.cut_power(rounds),
        client_go::fail_over(rounds),
        patroni.fail_over(fewer)
    );
    let switchovers = groups.switch_over(rounds).await;
    let patroni_switchovers = patroni.switch_over(fewer).await;

    println!(
        "## Failover and switchover\n\n\
         {rounds} rounds each ({fewer} of Patroni), on a cluster of five workers. Understudy's time runs from the last \
         sign of life of an app whose node loses power to the first write that its successor \
         confirms to a client, so it includes the start of a small Cold app. The peers have their \
         default settings, and their leader is killed at a random moment. client-go's time ends \
         when a second kube-scheduler holds the Lease, and Patroni's with the first `INSERT`.\n\n\
         | Failover | Median | Worst | Goal | Patroni's median over ours |\n|---|---|---|---|---|"
    );
    let mut bars = Vec::new();
    for (group, times) in GROUPS.iter().zip(&cuts.failovers) {
        let name = format!("{} members, `leaseDuration: {}`", group.size, group.lease);
        let ratio = patroni_failovers.median() / times.median();
        println!("| {name} | {} | {} s | {ratio:.0}x |", times.cells(), group.goal);
        if group.size == 3 {
            bars.push((format!("Understudy, {}", group.lease), times.median()));
        }
    }
    for (name, times) in [("client-go", &client_go), ("Patroni", &patroni_failovers)] {
        println!("| {name} | {} | | |", times.cells());
        bars.push((name.into(), times.median()));
    }
    println!("\n```text");
    let longest = bars.iter().map(|bar| bar.1).fold(0.0, f64::max);
    for (name, seconds) in bars {
        let bar = "█".repeat((seconds / longest * CHART_WIDTH).ceil() as usize);
        println!("{name:<18}{bar} {seconds:.1} s");
    }
    println!(
        "```\n\n\
         | The user's own Service stops sending to the dead pod | Median | Worst | Goal |\n\
         |---|---|---|---|\n\
         | The active operator lives | {} | 5 s |\n\
         | It was on the same node | {} | 10 s |\n\n\
         A switchover's pause is the longest gap between one client's confirmed writes. It includes \
         the app's stop and start, and the 10 ms that the client waits between writes.\n\n\
         | Switchover | Median | Worst | Failed writes |\n|---|---|---|---|\n\
         | Understudy (goal: 0.1 s plus the app) | {} | {} |\n\
         | Patroni | {} | {} |\n\n\
         Idle, the largest sidecar holds {:.1} MiB resident (goal: 16), and the largest supervisor \
         {:.1} MiB.",
        cuts.endpoints[0].cells(),
        cuts.endpoints[1].cells(),
        switchovers.0.cells(),
        switchovers.1,
        patroni_switchovers.0.cells(),
        patroni_switchovers.1,
        idle.0,
        idle.1,
    );
}
