//! Seeded fault schedules. `SCHEDULES` says how many, and `SEED` where to start.

use std::panic::catch_unwind;

use rand::RngExt;
use understudy_election::Settings;

use crate::simulator::{Faults, Simulator};
use crate::{ms, sized};

#[test]
fn random_faults_never_make_two_primaries_and_always_end_in_one() {
    let first = sized("SEED", 0);
    for seed in first..first + sized("SCHEDULES", 2000) {
        assert!(catch_unwind(|| schedule(seed)).is_ok(), "repeat with SEED={seed} SCHEDULES=1");
    }
}

fn schedule(seed: u64) {
    let size = [2, 3, 2, 3, 1, 5, 4][(seed % 7) as usize];
    let stateful = seed.is_multiple_of(2);
    let settings = Settings { stateful, lone_duration: ms(3000), ..Settings::default() };
    let mut group = Simulator::new(seed, size, &settings);
    let founders = group.rng.random_range(1..=size);
    group.census.expected = founders;
    for node in 0..size {
        group.nodes[node].rate = group.rng.random_range(960..=1040);
        group.nodes[node].profile.priority = group.rng.random_range(1..4);
    }
    (0..founders).for_each(|node| group.start(node));
    let head_start = group.rng.random_range(0..5000);
    group.run(ms(head_start));

    for _ in 0..24 {
        inject(&mut group);
        let longest = [20, 500, 3000, 5000][group.rng.random_range(0..4)];
        let pause = group.rng.random_range(0..longest);
        group.run(ms(pause));
    }

    group.faults = Faults::default();
    group.census.expected = size;
    for node in 0..size {
        group.nodes[node].profile.departing = false;
        if group.nodes[node].election.is_none() {
            group.start(node);
        }
    }
    let whole =
        group.run_until(ms(60_000), |it| it.primary().is_some() && it.in_sync().len() == size);
    assert!(whole.is_some(), "no whole group once the faults stopped: {:#?}", *group);
    // Late messages and calls may still disturb it for a moment, but then it must stay put.
    group.run(ms(25_000));
    let term = group.lease.record.term;
    assert_eq!(group.run_until(ms(3000), |it| it.primary().is_none()), None);
    assert_eq!(group.lease.record.term, term);
}

fn inject(group: &mut Simulator) {
    let size = group.nodes.len();
    let [anyone, other] = [(); 2].map(|()| group.rng.random_range(0..size));
    // Faults that strike the primary find the most.
    let node = group.primary().filter(|_| group.rng.random_bool(0.5)).unwrap_or(anyone);
    match group.rng.random_range(0..19) {
        0 => group.stop(node),
        1 | 2 => group.start(node),
        3 => group.isolate(node),
        4 => _ = group.faults.cut.insert((node, other)),
        5 => _ = group.faults.cut.insert((other, node)),
        6 => _ = group.faults.no_api.insert(node),
        7 => {
            group.isolate(node);
            group.faults.no_api.insert(node);
        }
        8 => _ = group.faults.frozen.insert(node),
        9 => group.faults.loss = group.rng.random_range(0.0..0.7),
        10 => group.faults.delay = group.rng.random_range(0.0..0.5),
        11 => group.faults.doubt = group.rng.random_range(0.0..1.0),
        12 => group.replace_lease(),
        13 => group.hand_over(node, Some(other).filter(|&other| other != node)),
        14 => {
            let duration = ms([500, 2000, 6000][group.rng.random_range(0..3)]);
            let told = if other == 0 { node..node + 1 } else { 0..size };
            group.nodes[told].iter_mut().for_each(|it| it.settings.lease_duration = duration);
        }
        15 => group.nodes[node].profile.departing ^= true,
        16 => group.faults.cut.clear(),
        _ => group.faults = Faults::default(),
    }
}
