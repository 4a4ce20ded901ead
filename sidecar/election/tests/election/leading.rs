//! What a primary does about its followers, the API server and its own departure.

use understudy_core::Term;
use understudy_election::{Cause, Settings};

use crate::ms;
use crate::simulator::{Faults, Simulator};
use crate::world::{World, id};

fn paused(world: &World) -> bool {
    world.primary().is_none()
}

fn steady(size: usize) -> Simulator {
    Simulator::steady(size, &Settings::default())
}

#[test]
fn a_healthy_group_writes_nothing_and_needs_no_api_server() {
    let mut group = steady(2);
    let writes = group.writes;
    group.run(ms(60_000));
    assert_eq!(group.writes, writes);
    group.faults.no_api.extend([0, 1]);
    assert_eq!(group.run_until(ms(300_000), paused), None);
}

#[test]
fn a_silent_follower_is_dropped_without_a_pause_and_rejoins() {
    let mut group = steady(3);
    group.stop(2);
    assert_eq!(group.run_until(ms(10_000), paused), None);
    assert_eq!(group.in_sync(), [0, 1]);
    group.start(2);
    assert_eq!(group.run_until(ms(1000), paused), None);
    assert_eq!(group.in_sync(), [0, 1, 2]);
}

#[test]
fn without_the_api_server_a_missing_follower_pauses_the_term_until_it_returns() {
    let mut group = steady(2);
    group.faults.no_api.extend([0, 1]);
    group.stop(1);
    assert!(group.run_until(ms(2000), paused).is_some());
    group.run(ms(30_000));
    group.start(1);
    group.run(ms(300));
    assert_eq!(group.run_until(ms(60_000), paused), None);
    assert_eq!(group.election(0).mandate().unwrap().0, Term(1));
}

#[test]
fn a_primary_that_hears_nobody_lets_the_others_take_over() {
    let mut group = steady(3);
    group.isolate(0);
    group.run(ms(700));
    group.stall_followers_of(0);
    group.run(ms(10_000));
    assert_eq!((group.primary(), group.in_sync()), (Some(1), vec![1, 2]));
}

#[test]
fn a_primary_whose_followers_have_all_died_goes_on_alone() {
    let mut group = steady(3);
    group.stop(1);
    group.stop(2);
    group.run(ms(6000));
    assert_eq!((group.primary(), group.lease.record.term), (Some(0), Term(1)));
}

#[test]
fn a_primary_that_is_heard_but_cannot_act_does_not_block_a_successor() {
    let mut group = steady(2);
    group.faults.cut.insert((1, 0));
    group.faults.no_api.insert(0);
    assert!(group.run_until(ms(7000), |it| it.primary() == Some(1)).is_some());
}

#[test]
fn writes_that_land_unconfirmed_do_not_end_the_term() {
    let mut group = steady(3);
    group.faults.doubt = 1.0;
    group.stop(2);
    group.run(ms(10_000));
    group.faults = Faults::default();
    group.run(ms(2000));
    assert_eq!((group.primary(), group.lease.record.term), (Some(0), Term(1)));
}

#[test]
fn the_sitting_primary_adopts_a_replaced_lease() {
    let mut group = steady(3);
    group.replace_lease();
    assert_eq!(group.run_until(ms(10_000), paused), None);
    assert_eq!((group.lease.record.term, group.in_sync()), (Term(1), vec![0, 1, 2]));
}

#[test]
fn a_replaced_lease_with_no_primary_waits_for_everyone_and_goes_to_the_longest_log() {
    let mut group = steady(3);
    group.stop(0);
    group.replace_lease();
    assert_eq!(group.run_until(ms(60_000), |it| !paused(it)), None);
    group.nodes[2].profile.holdings.log = (Term(1), 9);
    group.start(0);
    group.run(ms(6000));
    assert_eq!((group.primary(), group.lease.record.term), (Some(2), Term(2)));
}

#[test]
fn a_handover_waits_for_no_promise_and_prefers_the_new_revision() {
    let mut group = steady(3);
    group.nodes[1].profile.outdated = true;
    group.run(ms(500));
    assert_eq!(group.election(0).successors(group.clock(0))[0].0, id(2));
    group.hand_over(0, Some(2));
    assert!(group.run_until(ms(10), |it| it.primary() == Some(2)).is_some());
    assert_eq!((group.lease.record.cause, group.in_sync()), (Cause::Handover, vec![0, 1, 2]));
}

#[test]
fn a_handover_to_a_member_that_has_just_died_still_ends_with_a_primary() {
    let mut group = steady(2);
    group.stop(1);
    group.hand_over(0, Some(1));
    assert!(group.run_until(ms(3100), |it| it.primary() == Some(0)).is_some());
}
