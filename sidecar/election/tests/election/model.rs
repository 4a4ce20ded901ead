//! Every sequence of coarse steps from a steady group, up to a depth that `EXTRA_DEPTH` raises.

use stateright::{Checker, Model, Property};
use understudy_election::{Call, Election, Reply, Settings};

use crate::simulator::Simulator;
use crate::world::{Flight, World, id};
use crate::{ms, sized};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    world: World,
    /// A write that timed out and can still land.
    in_doubt: Option<Call>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Api {
    Up,
    Down,
    /// Reads work. A write times out, and may land at any later step.
    Slow,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    /// Time passes with everyone frozen.
    Wait(u64),
    /// `node` wakes and talks until all is said. The bits of `hears` are the members that hear it.
    Run {
        node: usize,
        hears: u8,
        api: Api,
    },
    Land,
    Restart(usize),
    HandOver(usize),
    ReplaceLease,
}

struct Group(World);

impl Model for Group {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        vec![State { world: self.0.clone(), in_doubt: None }]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        steps.extend([Step::Wait(900), Step::Wait(2100), Step::ReplaceLease]);
        steps.extend(state.in_doubt.as_ref().map(|_| Step::Land));
        let size = state.world.nodes.len();
        for node in 0..size {
            steps.extend([Step::Restart(node), Step::HandOver(node)]);
            for hears in (0..1 << size).filter(|hears| hears & (1 << node) != 0) {
                steps.extend([Api::Up, Api::Down, Api::Slow].map(|api| Step::Run {
                    node,
                    hears,
                    api,
                }));
            }
        }
    }

    fn next_state(&self, state: &State, step: Step) -> Option<State> {
        let mut next = state.clone();
        match step {
            Step::Wait(time) => next.world.now += ms(time),
            Step::Land => drop(next.world.serve(next.in_doubt.take()?)),
            Step::Restart(node) => next.world.start(node),
            Step::ReplaceLease => next.world.replace_lease(),
            Step::HandOver(node) => {
                next.world.hand_over(node, Some((node + 1) % state.world.nodes.len()));
                next.exchange(u8::MAX, Api::Up);
            }
            Step::Run { node, hears, api } => {
                for other in (0..next.world.nodes.len()).filter(|other| hears & (1 << other) != 0) {
                    next.world.replicate(node, other);
                }
                next.world.input(node, Election::tick);
                next.exchange(hears, api);
            }
        }
        (next != *state).then_some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("safe", |_, state: &State| state.world.violation.is_none()),
            Property::sometimes("fails over", |_, state: &State| state.world.primary() == Some(1)),
            Property::sometimes("drops a follower", |_, state: &State| {
                state.world.primary() == Some(0) && !state.world.in_sync().contains(&1)
            }),
        ]
    }
}

impl State {
    fn exchange(&mut self, hears: u8, api: Api) {
        while !self.world.flights.is_empty() {
            match self.world.flights.remove(0) {
                Flight::Message { from, to, message } if hears & (1 << to) != 0 => {
                    self.world.input(to, |it, now| it.on_message(now, id(from), message));
                }
                Flight::Message { .. } => {}
                Flight::Call { from, call } => {
                    let reply = match (api, &call) {
                        (Api::Up, _) | (Api::Slow, Call::Read) => self.world.serve(call),
                        (Api::Down, _) => Reply::Unknown,
                        (Api::Slow, _) => {
                            self.in_doubt = Some(call);
                            Reply::Unknown
                        }
                    };
                    self.world.input(from, |it, now| it.on_reply(now, reply));
                }
            }
        }
    }
}

fn check(size: usize, depth: u64) {
    let settings = Settings { lone_duration: ms(3000), ..Settings::default() };
    let steady = World::clone(&Simulator::steady(size, &settings));
    let depth = (depth + sized("EXTRA_DEPTH", 0)) as usize;
    // The checker counts the initial state, and does not look at states of the last depth.
    let checker = Group(steady).checker().target_max_depth(depth + 2).spawn_bfs().join();
    println!("{size} members, {depth} steps: {} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn two_members_are_safe_in_every_order_of_events() {
    check(2, 6);
}

#[test]
fn three_members_are_safe_in_every_order_of_events() {
    check(3, 4);
}
