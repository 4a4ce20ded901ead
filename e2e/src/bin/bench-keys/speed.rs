//! Operations a second, CPU for each, and memory.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use understudy_e2e::{Member, Site, cluster, millis, secs, sized};

use crate::servers::Servers;
use crate::{spread, wire};

const KEYS: usize = 64;
const ROUNDS: usize = 3;
const ROUND: Duration = millis(1500);

#[derive(Clone, Copy)]
struct Case {
    writes: bool,
    server: usize,
    in_flight: usize,
    /// How many times ZooKeeper's rate.
    goal: u32,
}

const CASES: [Case; 6] = [
    Case { writes: true, server: 0, in_flight: 1, goal: 1 },
    Case { writes: true, server: 1, in_flight: 1, goal: 1 },
    Case { writes: true, server: 0, in_flight: 64, goal: 3 },
    Case { writes: true, server: 1, in_flight: 64, goal: 3 },
    Case { writes: false, server: 1, in_flight: 1, goal: 2 },
    Case { writes: false, server: 1, in_flight: 64, goal: 2 },
];

/// Operations a second, and the three servers' microseconds of CPU for each.
fn measure(servers: &Servers, case: Case, duration: Duration) -> [f64; 2] {
    let request =
        |path: String| if case.writes { wire::set(&path) } else { wire::get(&path, false) };
    let requests = Vec::from_iter((0..KEYS).map(|key| request(format!("/{key}"))));
    let mut client = servers.client(case.server, secs(30));
    let (start, cpu) = (Instant::now(), servers.cpu_seconds());
    let requests = requests.iter().cycle().take_while(|_| start.elapsed() < duration);
    let count = client.pipeline(requests, case.in_flight) as f64;
    [count / start.elapsed().as_secs_f64(), (servers.cpu_seconds() - cpu) * 1e6 / count]
}

/// The microseconds of CPU that it takes to write one value over old blocks, and sync it.
fn bare_sync() -> f64 {
    const SYNCS: u64 = 2000;
    let file = tempfile::tempfile_in(cluster::state()).unwrap();
    let write = |bytes: &[u8], at| file.write_all_at(bytes, at).and_then(|()| file.sync_data());
    write(&[0; 100 * SYNCS as usize], 0).unwrap();
    let cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let before = cpu();
    (0..SYNCS).for_each(|count| write(&[1; 100], 100 * count).unwrap());
    (cpu() - before).as_secs_f64() * 1e6 / SYNCS as f64
}

pub(crate) async fn run(site: &Site, members: &[Member]) {
    let both = [Servers::sidecars(members), Servers::zookeeper(site, members).await];
    let warm_ups = [secs(3), secs(sized("JVM_WARM_UP_SECONDS", 45))];
    for (servers, warm_up) in both.iter().zip(warm_ups) {
        let keys = (0..KEYS).map(|key| wire::create(&format!("/{key}"), wire::PERSISTENT));
        servers.client(0, secs(30)).pipeline(keys, 1);
        CASES.iter().for_each(|case| _ = measure(servers, *case, warm_up / CASES.len() as u32));
    }

    println!(
        "| Operation | Through | In flight | Understudy, /s | ZooKeeper, /s | Ratio | Goal \
         | Understudy, CPU µs | ZooKeeper, CPU µs | Ratio (goal 0.25) |\n\
         |---|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    );
    for case in CASES {
        let rounds = [(); ROUNDS].map(|()| both.each_ref().map(|it| measure(it, case, ROUND)));
        let median = |who: usize, what: usize| spread(rounds.map(|it| it[who][what]).into())[1];
        let [[rate, cpu], [their_rate, their_cpu]] =
            [0, 1].map(|who| [0, 1].map(|it| median(who, it)));
        println!(
            "| {} | {} | {} | {rate:.0} | {their_rate:.0} | {:.1} | {} | {cpu:.1} | {their_cpu:.1} | {:.2} |",
            if case.writes { "setData" } else { "getData" },
            ["primary", "replica"][case.server],
            case.in_flight,
            rate / their_rate,
            case.goal,
            cpu / their_cpu,
        );
    }
    let [ours, theirs] = both.each_ref().map(Servers::mebibytes);
    println!(
        "\nWith one write in flight nothing is shared, and its three syncs alone take {:.0} µs of CPU.\n\n\
         Afterwards the largest sidecar held {ours:.0} MiB and the largest ZooKeeper server \
         {theirs:.0} MiB: a ratio of {:.2} (goal 0.10).",
        3.0 * bare_sync(),
        ours / theirs
    );
}
