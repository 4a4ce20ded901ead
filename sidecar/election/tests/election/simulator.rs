//! Runs a [`World`] in virtual time, over a network and an API server that can misbehave.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use understudy_election::{Call, Election, Lease, Message, Reply, Settings};

use crate::ms;
use crate::world::{Flight, World, id};

const CALL_TIMEOUT: Duration = ms(5000);
const RELIST_INTERVAL: Duration = ms(10_000);
const REPLICATION_INTERVAL: Duration = ms(100);

enum Event {
    Message {
        from: usize,
        to: usize,
        message: Message,
    },
    /// A call reaches the API server. `awaited_by` is the member and process that still wait.
    Serve {
        call: Call,
        awaited_by: Option<(usize, u32)>,
    },
    Reply {
        to: usize,
        process: u32,
        reply: Reply,
    },
    Watch {
        to: usize,
        lease: Lease,
    },
    Replicate,
    /// Watches start again now and then, and so catch up on what they missed.
    Relist,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Faults {
    /// Directed links that lose everything.
    pub(crate) cut: BTreeSet<(usize, usize)>,
    pub(crate) no_api: BTreeSet<usize>,
    pub(crate) frozen: BTreeSet<usize>,
    pub(crate) loss: f64,
    /// The chance that a message or a watch event is up to five seconds late.
    pub(crate) delay: f64,
    /// The chance that a call fails, and yet lands, before or after it was given up.
    pub(crate) doubt: f64,
}

pub(crate) struct Simulator {
    world: World,
    pub(crate) faults: Faults,
    pub(crate) rng: SmallRng,
    pub(crate) writes: u32,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    processes: Vec<u32>,
    wakes: Vec<Duration>,
}

impl Deref for Simulator {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Simulator {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl Simulator {
    /// A group of which no member runs yet.
    pub(crate) fn new(seed: u64, size: usize, settings: &Settings) -> Self {
        Self {
            world: World::new(size, settings),
            faults: Faults::default(),
            rng: SmallRng::seed_from_u64(seed),
            writes: 0,
            events: BTreeMap::from([
                ((Duration::ZERO, 0), Event::Replicate),
                ((RELIST_INTERVAL, 0), Event::Relist),
            ]),
            scheduled: 0,
            processes: vec![0; size],
            wakes: vec![Duration::MAX; size],
        }
    }

    /// A group that member 0 leads, with everyone in sync.
    pub(crate) fn steady(size: usize, settings: &Settings) -> Self {
        let mut group = Self::new(0, size, settings);
        (0..size).for_each(|node| group.start(node));
        group.run(ms(6000));
        assert_eq!((group.primary(), group.in_sync().len()), (Some(0), size));
        group
    }

    pub(crate) fn start(&mut self, node: usize) {
        self.processes[node] += 1;
        self.world.start(node);
        self.wakes[node] = self.now;
    }

    pub(crate) fn stop(&mut self, node: usize) {
        self.nodes[node].election = None;
    }

    /// Cuts `node` off from every other member, both ways.
    pub(crate) fn isolate(&mut self, node: usize) {
        let others = 0..self.nodes.len();
        self.faults.cut.extend(others.flat_map(|other| [(node, other), (other, node)]));
    }

    pub(crate) fn hand_over(&mut self, node: usize, successor: Option<usize>) {
        self.world.hand_over(node, successor);
        self.input(node, Election::tick);
    }

    pub(crate) fn replace_lease(&mut self) {
        self.world.replace_lease();
        self.announce_lease();
    }

    pub(crate) fn run(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// How long `done` took to come true, if it did within `limit`.
    pub(crate) fn run_until(
        &mut self,
        limit: Duration,
        mut done: impl FnMut(&World) -> bool,
    ) -> Option<Duration> {
        let start = self.now;
        while !done(&self.world) {
            let awake = (0..self.nodes.len()).filter(|node| !self.faults.frozen.contains(node));
            let wake = awake.map(|node| (self.wakes[node], node)).min();
            let (wake, node) = wake.unwrap_or((Duration::MAX, 0));
            let event = self.events.keys().next().expect("replication never ends").0;
            if wake.min(event) > start + limit {
                self.now = start + limit;
                return None;
            }
            self.now = self.now.max(wake.min(event));
            if wake < event {
                self.input(node, Election::tick);
            } else if let Some((_, event)) = self.events.pop_first() {
                self.handle(event);
            }
            assert_eq!(self.violation, None, "at {:?}", self.now);
        }
        Some(self.now - start)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Message { to, .. } | Event::Reply { to, .. } | Event::Watch { to, .. }
                if self.faults.frozen.contains(&to) =>
            {
                self.schedule(ms(200), event);
            }
            Event::Message { from, to, message } => {
                self.input(to, |election, now| election.on_message(now, id(from), message));
            }
            Event::Reply { to, process, reply } => {
                if self.processes[to] == process {
                    self.input(to, |election, now| election.on_reply(now, reply));
                }
            }
            Event::Watch { to, lease } => {
                self.input(to, |election, now| election.on_lease(now, lease));
            }
            Event::Serve { call, awaited_by } => {
                let reply = self.serve(call);
                if matches!(reply, Reply::Written(_)) {
                    self.writes += 1;
                    self.announce_lease();
                }
                if let Some((to, process)) = awaited_by {
                    let latency = self.latency();
                    self.schedule(latency, Event::Reply { to, process, reply });
                }
            }
            Event::Relist => {
                self.announce_lease();
                self.schedule(RELIST_INTERVAL, Event::Relist);
            }
            Event::Replicate => {
                for (node, other) in pairs(self.nodes.len()) {
                    let cut = |link| self.faults.cut.contains(&link);
                    let linked = !cut((node, other)) && !cut((other, node));
                    if linked && self.nodes[other].election.is_some() {
                        self.replicate(node, other);
                    }
                }
                self.schedule(REPLICATION_INTERVAL, Event::Replicate);
            }
        }
    }

    pub(crate) fn input(
        &mut self,
        node: usize,
        input: impl FnOnce(&mut Election, understudy_core::Instant),
    ) {
        self.world.input(node, input);
        self.wakes[node] = self.nodes[node].election.as_ref().map_or(Duration::MAX, |election| {
            self.true_time(node, election.wake_at(self.clock(node))) + Duration::from_micros(1)
        });
        for flight in std::mem::take(&mut self.flights) {
            match flight {
                Flight::Call { from, call } => self.call(from, call),
                Flight::Message { from, to, message } => {
                    let lost = self.rng.random_bool(self.faults.loss);
                    if !lost && !self.faults.cut.contains(&(from, to)) {
                        let latency = self.latency();
                        self.schedule(latency, Event::Message { from, to, message });
                    }
                }
            }
        }
    }

    fn call(&mut self, from: usize, call: Call) {
        let process = self.processes[from];
        let failure = Event::Reply { to: from, process, reply: Reply::Unknown };
        if self.faults.no_api.contains(&from) {
            let refused = self.rng.random_bool(0.5);
            self.schedule(if refused { ms(1) } else { CALL_TIMEOUT }, failure);
        } else if self.rng.random_bool(self.faults.doubt) {
            let [fails, lands] = [1000, 4000].map(|most| ms(self.rng.random_range(1..most)));
            self.schedule(fails, failure);
            self.schedule(lands, Event::Serve { call, awaited_by: None });
        } else {
            let latency = self.latency();
            self.schedule(latency, Event::Serve { call, awaited_by: Some((from, process)) });
        }
    }

    fn announce_lease(&mut self) {
        for to in 0..self.nodes.len() {
            if !self.faults.no_api.contains(&to) {
                let latency = self.latency() + ms(3);
                self.schedule(latency, Event::Watch { to, lease: self.lease.clone() });
            }
        }
    }

    fn latency(&mut self) -> Duration {
        let most = if self.rng.random_bool(self.faults.delay) { 5_000_000 } else { 2000 };
        Duration::from_micros(self.rng.random_range(100..most))
    }

    fn schedule(&mut self, after: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.world.now + after, self.scheduled), event);
    }
}

fn pairs(size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).flat_map(move |a| (0..size).map(move |b| (a, b))).filter(|(a, b)| a != b)
}
