//! Members, their supervisors and an API server, with the safety checks. It schedules nothing.

use std::time::Duration;

use understudy_core::{Instant, MemberId, Progress, Reliance, Standing, Term};
use understudy_election::{
    Call, Cause, Census, Election, Lease, Memory, Message, Output, Profile, Record, Reply,
    Revision, Settings,
};

/// Something that a member has sent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Flight {
    Message { from: usize, to: usize, message: Message },
    Call { from: usize, call: Call },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub(crate) election: Option<Election>,
    pub(crate) profile: Profile,
    pub(crate) settings: Settings,
    /// Its clock's speed, in thousandths.
    pub(crate) rate: u32,
    disk: Memory,
    progress: Progress,
    /// The app acts until then, in true time, whatever becomes of its sidecar.
    acts_until: Duration,
    has_all_commits: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct World {
    pub(crate) now: Duration,
    pub(crate) nodes: Vec<Node>,
    pub(crate) census: Census,
    pub(crate) lease: Lease,
    pub(crate) flights: Vec<Flight>,
    pub(crate) violation: Option<&'static str>,
    /// The latest term in which anybody acted, and who.
    reign: (Term, usize),
}

pub(crate) fn id(node: usize) -> MemberId {
    MemberId(node as u64)
}

impl World {
    pub(crate) fn new(size: usize, settings: &Settings) -> Self {
        let node = |ordinal| Node {
            election: None,
            profile: Profile { priority: 100, ordinal, ..Profile::default() },
            settings: settings.clone(),
            rate: 1000,
            disk: Memory::default(),
            progress: Progress::default(),
            acts_until: Duration::ZERO,
            has_all_commits: true,
        };
        Self {
            now: Duration::ZERO,
            nodes: (0..size as u32).map(node).collect(),
            census: Census { expected: size, pods: size, ..Census::default() },
            lease: Lease::default(),
            flights: Vec::new(),
            violation: None,
            reign: (Term(0), 0),
        }
    }

    /// No two clocks agree on the time, and nothing reads a wall clock that could step.
    pub(crate) fn clock(&self, node: usize) -> Instant {
        self.boot(node) + self.now * self.nodes[node].rate / 1000
    }

    pub(crate) fn true_time(&self, node: usize, instant: Instant) -> Duration {
        let since_boot = (instant - self.boot(node)).min(Duration::from_secs(1 << 20));
        since_boot * 1000 / self.nodes[node].rate
    }

    fn boot(&self, node: usize) -> Instant {
        Instant::ZERO + Duration::from_secs(1000 * (node as u64 + 1))
    }

    pub(crate) fn start(&mut self, node: usize) {
        let now = self.clock(node);
        let it = &mut self.nodes[node];
        it.election = Some(Election::new(now, id(node), it.disk, it.settings.clone()));
        it.progress = Progress::default();
    }

    /// Gives `node` an input, then does what its driver would.
    pub(crate) fn input(&mut self, node: usize, input: impl FnOnce(&mut Election, Instant)) {
        let now = self.clock(node);
        let size = self.nodes.len();
        let it = &mut self.nodes[node];
        let Some(election) = &mut it.election else { return };
        election.set_settings(it.settings.clone());
        election.set_census(self.census.clone());
        election.set_profile(it.profile);
        election.set_progress(it.progress.clone());
        input(election, now);
        it.disk = election.memory();
        for output in election.take_outputs() {
            let to = |to, message| Flight::Message { from: node, to, message };
            match output {
                Output::Send(peer, message) => self.flights.push(to(peer.0 as usize, message)),
                Output::Broadcast(message) => self.flights.extend(
                    (0..size).filter(|&peer| peer != node).map(|peer| to(peer, message.clone())),
                ),
                Output::Call(call) => self.flights.push(Flight::Call { from: node, call }),
            }
        }
        if let Some((term, until)) = election.mandate().filter(|&(_, until)| now < until) {
            self.act(node, term, until);
        }
    }

    fn act(&mut self, node: usize, term: Term, until: Instant) {
        let mut others = self.nodes.iter().enumerate().filter(|&(other, _)| other != node);
        if others.any(|(_, other)| other.acts_until > self.now) {
            self.violation = Some("two primaries act at once");
        }
        if term < self.reign.0 || (term == self.reign.0 && node != self.reign.1) {
            self.violation = Some("a term did not rise");
        }
        if !self.nodes[node].has_all_commits {
            self.violation = Some("a member that lacks a commit took over");
        }
        self.reign = (term, node);
        let until = self.true_time(node, until);
        self.nodes[node].acts_until = self.nodes[node].acts_until.max(until);

        // The primary commits all the time, on itself and on the followers that it waits for.
        let (relied, progress) = (self.election(node).relied(), self.nodes[node].progress.clone());
        for (other, it) in self.nodes.iter_mut().enumerate() {
            let waited_for = relied.get(&id(other)).is_some_and(|&reliance| {
                let reported = progress.followers.get(&id(other)).filter(|_| progress.term == term);
                let awaited = [Standing::Complete(reliance), Standing::Stalled];
                reliance == Reliance(0) || reported.is_some_and(|it| awaited.contains(it))
            });
            it.has_all_commits = other == node || (it.has_all_commits && waited_for);
        }
    }

    /// The primary's log, if `node` is one, brings `follower` one step closer to being in sync.
    pub(crate) fn replicate(&mut self, node: usize, follower: usize) {
        let Some(election) = &self.nodes[node].election else { return };
        let Some((term, _)) = election.mandate() else { return };
        let reliance = election.relied().get(&id(follower)).copied();
        if self.nodes[follower].disk.term > term {
            return;
        }
        self.nodes[follower].has_all_commits |= reliance.is_some() && term >= self.reign.0;
        let progress = &mut self.nodes[node].progress;
        if progress.term != term {
            *progress = Progress { term, ..Progress::default() };
        }
        progress
            .followers
            .insert(id(follower), reliance.map_or(Standing::Near, Standing::Complete));
    }

    /// What a busy primary's log makes of followers that it cannot hear.
    pub(crate) fn stall_followers_of(&mut self, node: usize) {
        self.nodes[node].progress.followers.values_mut().for_each(|it| *it = Standing::Stalled);
    }

    /// The API server handles a call.
    pub(crate) fn serve(&mut self, call: Call) -> Reply {
        match call {
            Call::Write { base, record } if base == self.lease.revision => {
                // Such a member's data is the group's by definition, whether or not it gets to act.
                if let (Cause::Founding | Cause::Forced, Some(founder)) =
                    (record.cause, record.holder)
                    && record.term > self.reign.0
                {
                    self.nodes[founder.0 as usize].has_all_commits = true;
                }
                self.lease =
                    Lease { revision: Revision { counter: base.counter + 1, ..base }, record };
                Reply::Written(self.lease.clone())
            }
            _ => Reply::Current(self.lease.clone()),
        }
    }

    /// Somebody deletes the Lease, and the operator makes another.
    pub(crate) fn replace_lease(&mut self) {
        let revision = Revision { incarnation: self.lease.revision.incarnation + 1, counter: 0 };
        self.lease = Lease { revision, record: Record { replacement: true, ..Record::default() } };
    }

    /// If `node` leads, it stops its app and hands over to `successor`, fit or not, or to a ballot.
    pub(crate) fn hand_over(&mut self, node: usize, successor: Option<usize>) {
        if self.nodes[node].election.as_ref().is_some_and(|it| it.mandate().is_some()) {
            self.nodes[node].acts_until = self.now;
            self.input(node, |election, now| election.release(now, successor.map(id)));
        }
    }

    pub(crate) fn election(&self, node: usize) -> &Election {
        self.nodes[node].election.as_ref().expect("the member is running")
    }

    /// The member whose sidecar holds a live mandate.
    pub(crate) fn primary(&self) -> Option<usize> {
        (0..self.nodes.len()).find(|&node| {
            let mandate = self.nodes[node].election.as_ref().and_then(Election::mandate);
            mandate.is_some_and(|(_, until)| self.clock(node) < until)
        })
    }

    pub(crate) fn in_sync(&self) -> Vec<usize> {
        self.lease.record.in_sync.iter().map(|id| id.0 as usize).collect()
    }
}
