//! Election times, quorums and ranks.

use understudy_core::Term;
use understudy_election::{Cause, Election, Impasse, Position, Quorum, Settings};

use crate::ms;
use crate::simulator::Simulator;
use crate::world::{World, id};

fn elected(world: &World) -> bool {
    world.primary().is_some()
}

/// Its ballots take far longer than the promise that a starting member waits out.
fn slow_ballots() -> Settings {
    Settings { timeout: ms(10_000), retry: ms(7000), ..Settings::default() }
}

fn started(size: usize, running: &[usize], settings: &Settings) -> Simulator {
    let mut group = Simulator::new(0, size, settings);
    running.iter().for_each(|&node| group.start(node));
    group
}

#[test]
fn a_ballot_waits_for_silent_members_until_the_election_timeout() {
    let mut group = started(3, &[0, 1], &slow_ballots());
    let took = group.run_until(ms(60_000), elected).unwrap();
    assert!((ms(10_000)..ms(10_050)).contains(&took), "{took:?}");
}

#[test]
fn a_ballot_ends_early_once_every_member_has_answered() {
    let mut group = started(3, &[0, 1], &slow_ballots());
    group.run(ms(4000));
    group.start(2);
    assert!(group.run_until(ms(250), elected).is_some());
}

#[test]
fn a_majority_elects_and_a_minority_does_not() {
    assert!(started(5, &[1, 2, 4], &slow_ballots()).run_until(ms(11_000), elected).is_some());
    assert!(started(5, &[1, 2], &slow_ballots()).run_until(ms(60_000), elected).is_none());
}

#[test]
fn start_up_can_require_every_member_and_a_failover_then_does_not() {
    let settings = Settings { startup_quorum: Quorum::All, ..Settings::default() };
    let mut group = started(3, &[0, 1], &settings);
    assert_eq!(group.run_until(ms(60_000), elected), None);
    group.start(2);
    group.run(ms(5000));
    group.stop(group.primary().unwrap());
    assert!(group.run_until(ms(2050), elected).is_some());
}

#[test]
fn the_start_up_timeout_lets_the_ordinary_quorum_decide() {
    let startup_timeout = Some(ms(20_000));
    let settings = Settings { startup_quorum: Quorum::All, startup_timeout, ..Settings::default() };
    let took = started(3, &[0, 1], &settings).run_until(ms(60_000), elected).unwrap();
    assert!((ms(20_000)..ms(23_100)).contains(&took), "{took:?}");
}

#[test]
fn a_failed_ballot_leaves_no_primary_and_says_who_answered() {
    let mut group = started(3, &[1], &slow_ballots());
    group.run(ms(9900));
    assert_eq!(group.election(1).impasse(), None);
    group.run(ms(200));
    let impasse = Impasse::TooFewMembers { answered: [id(1)].into(), needed: 2 };
    assert_eq!(group.election(1).impasse(), Some(&impasse));
    assert_eq!(group.election(1).primary(), None);
}

#[test]
fn the_next_ballot_comes_only_after_the_retry_time() {
    let mut group = started(3, &[0], &slow_ballots());
    group.run(ms(10_100));
    group.start(1);
    group.start(2);
    let took = group.run_until(ms(60_000), elected).unwrap();
    assert!((ms(6900)..ms(6950)).contains(&took), "{took:?}");
    assert_eq!(group.primary(), Some(0));
}

#[test]
fn a_failover_takes_the_lease_duration_whatever_the_size() {
    for size in [2, 3, 5] {
        let mut group = Simulator::steady(size, &Settings::default());
        group.stop(0);
        assert!(group.run_until(ms(2020), elected).is_some(), "{size} members");
        assert_eq!(group.in_sync(), Vec::from_iter(1..size));
        assert_eq!((group.lease.record.term, group.lease.record.cause), (Term(2), Cause::Failover));
    }
}

#[test]
fn the_quorum_decides_whether_the_last_of_three_takes_over() {
    for (quorum, takes_over) in [(Quorum::One, true), (Quorum::Majority, false)] {
        let mut group = Simulator::steady(3, &Settings { quorum, ..Settings::default() });
        group.stop(0);
        group.stop(1);
        assert_eq!(group.run_until(ms(30_000), elected).is_some(), takes_over);
        let waits = Impasse::InSyncMissing { missing: [id(0), id(1)].into() };
        assert_eq!(group.election(2).impasse(), (!takes_over).then_some(&waits));
    }
}

fn winner_of_failover(prepare: impl FnOnce(&mut Simulator)) -> Option<usize> {
    let mut group = Simulator::steady(3, &Settings::default());
    prepare(&mut group);
    group.stop(0);
    group.run_until(ms(30_000), elected);
    group.primary()
}

#[test]
fn position_outranks_priority_which_outranks_the_name() {
    assert_eq!(winner_of_failover(|_| {}), Some(1));
    assert_eq!(winner_of_failover(|group| group.nodes[2].profile.priority = 101), Some(2));
    let further_but_humbler = |group: &mut Simulator| {
        group.nodes[1].profile.position = Position::At(7);
        group.nodes[2].profile.position = Position::At(8);
        group.nodes[2].profile.priority = 1;
    };
    assert_eq!(winner_of_failover(further_but_humbler), Some(2));
}

#[test]
fn priority_zero_never_leads() {
    let nobody =
        |group: &mut Simulator| group.nodes.iter_mut().for_each(|it| it.profile.priority = 0);
    assert_eq!(winner_of_failover(nobody), None);
}

#[test]
fn a_favourite_that_cannot_reach_the_api_server_is_passed_over() {
    assert_eq!(winner_of_failover(|group| group.faults.no_api.extend([1])), Some(2));
}

/// Member 0 led alone and then stopped, so member 1 is stale.
fn stale_survivor(stateful: bool) -> Simulator {
    let mut group = Simulator::steady(2, &Settings { stateful, ..Settings::default() });
    group.stop(1);
    group.run(ms(3000));
    group.stop(0);
    group.start(1);
    group
}

#[test]
fn a_stale_member_waits_for_the_data_until_a_person_forces_it() {
    let mut group = stale_survivor(true);
    assert_eq!(group.run_until(ms(120_000), elected), None);
    let waits = Impasse::InSyncMissing { missing: [id(0)].into() };
    assert_eq!(group.election(1).impasse(), Some(&waits));
    group.input(1, |election: &mut Election, _| election.set_forced(Some(Term(1))));
    group.run_until(ms(5000), elected).unwrap();
    assert_eq!((group.lease.record.term, group.lease.record.cause), (Term(2), Cause::Forced));
}

#[test]
fn a_winner_that_is_slow_to_say_so_is_not_voted_out_again() {
    let mut group = Simulator::steady(4, &Settings::default());
    group.stop(0);
    group.run(ms(1000));
    group.faults.no_api.insert(2);
    group.faults.no_api.insert(3);
    group.run_until(ms(5000), |it| it.lease.record.term == Term(2)).unwrap();
    group.faults.frozen.insert(1);
    group.faults.no_api.clear();
    group.run(ms(1500));
    group.faults.frozen.clear();
    group.run(ms(10_000));
    assert_eq!((group.primary(), group.lease.record.term), (Some(1), Term(2)));
}

#[test]
fn a_persons_word_is_void_once_the_primary_is_heard() {
    let mut group = Simulator::steady(3, &Settings::default());
    group.input(2, |election: &mut Election, _| election.set_forced(Some(Term(1))));
    group.run(ms(1000));
    group.stop(0);
    group.faults.no_api.insert(1);
    group.run_until(ms(10_000), elected).unwrap();
    assert_eq!(group.lease.record.cause, Cause::Failover);
}

#[test]
fn a_primary_that_restarts_on_a_rolled_back_volume_does_not_win() {
    let mut group = Simulator::steady(2, &Settings { stateful: true, ..Settings::default() });
    group.nodes[1].profile.holdings.log = (Term(1), 9);
    group.nodes[0].profile.holdings.log = (Term(1), 4);
    group.start(0);
    group.run(ms(10_000));
    assert_eq!(group.primary(), Some(1));
}

#[test]
fn a_group_starts_afresh_once_its_data_is_gone() {
    let mut group = stale_survivor(true);
    group.census.departed.insert(id(0));
    (group.census.expected, group.census.pods) = (1, 1);
    assert!(group.run_until(ms(5000), elected).is_some());
}

#[test]
fn a_stateless_group_starts_afresh_when_its_lone_primary_stops_renewing() {
    let took = stale_survivor(false).run_until(ms(60_000), elected).unwrap();
    assert!((ms(15_000)..ms(18_100)).contains(&took), "{took:?}");
}

fn with_files(digests: [Option<u64>; 3]) -> Simulator {
    let settings = Settings { stateful: true, ..Settings::default() };
    let mut group = started(3, &[0, 1], &settings);
    for (node, digest) in group.nodes.iter_mut().zip(digests) {
        node.profile.holdings.files = digest;
    }
    assert_eq!(group.run_until(ms(30_000), elected), None, "it must hear everyone");
    group.start(2);
    group.run(ms(10_000));
    group
}

#[test]
fn the_member_that_brings_files_founds_the_group() {
    assert_eq!(with_files([None, None, Some(1)]).primary(), Some(2));
    assert_eq!(with_files([None, Some(1), Some(1)]).primary(), Some(1));
}

#[test]
fn members_that_bring_different_files_wait_for_a_person() {
    let group = with_files([Some(1), None, Some(2)]);
    let impasse = Impasse::DifferentData { members: [id(0), id(2)].into() };
    assert_eq!((group.primary(), group.election(1).impasse()), (None, Some(&impasse)));
}
