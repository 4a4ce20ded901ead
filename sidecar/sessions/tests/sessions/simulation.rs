//! The log's, the outbox's and the store's own state machines, under a seeded scheduler that delays,
//! cuts, crashes and deposes at any step. The election is reduced to what it promises.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use understudy_core::{Instant, Member, MemberId, Reliance, Standing, Term, View};
use understudy_log::wire::{Down, Up};
use understudy_log::{Entry, Epoch, Index, Lane, LinkId, Replica, Role, Settings};
use understudy_sessions::testkit::{History, Step};
use understudy_store::*;

const MEMBERS: usize = 3;

/// A request, with when it began.
type Request = (Step, i64);

struct Node {
    replica: Replica,
    disk: Vec<Entry>,
    store: Store,
    applied: Index,
    outbox: Outbox<Request>,
    role: Role,
    /// As a follower.
    link: Option<Link>,
}

struct Link {
    primary: usize,
    id: LinkId,
    sent: Index,
    up: VecDeque<Up>,
    down: VecDeque<Down>,
}

#[derive(Default)]
struct Lease {
    term: Term,
    holder: Option<usize>,
    in_sync: BTreeSet<MemberId>,
    relied: BTreeMap<MemberId, Reliance>,
}

struct World {
    rng: StdRng,
    now: Instant,
    nodes: Vec<Node>,
    lease: Lease,
    history: History,
    /// What any member has applied at each index.
    committed: Vec<Entry>,
    /// The token of each client's lock while it holds it, and when it first tried to let go.
    held: [Option<(u64, Option<i64>)>; MEMBERS],
    serial: u64,
}

fn member(number: usize) -> Member {
    Member { id: MemberId(number as u64), name: "".into(), ip: [127, 0, 0, 1].into() }
}

fn read(store: &Store) -> Option<(u64, Revision)> {
    let node = store.key("/key").ok()?;
    Some((u64::from_le_bytes(node.value.as_deref()?.try_into().ok()?), node.stat.modified))
}

impl Node {
    fn boot(number: usize, disk: Vec<Entry>, origin: u64) -> Self {
        let view = View::alone(member(number));
        let replica = Replica::new(view, Settings::default(), disk.iter().collect(), 0);
        let (store, outbox) = (Store::default(), Outbox::new(origin));
        Self { replica, disk, store, applied: 0, outbox, role: Role::Adrift, link: None }
    }

    fn entries(&self, from: Index, to: Index) -> Vec<Entry> {
        self.replica.recent(from, to).unwrap_or_else(|| vec![self.disk[from as usize - 1].clone()])
    }
}

impl World {
    fn step(&mut self) {
        self.now += Duration::from_millis(1);
        let at = self.rng.random_range(0..MEMBERS);
        match self.rng.random_range(0..1000) {
            0..2 => self.crash(at),
            2..5 => self.elect(),
            5..10 => self.nodes[at].link = None,
            10..14 if self.lease.holder.is_some_and(|holder| holder != at) => {
                self.lease.in_sync.remove(&member(at).id);
            }
            14..100 => self.review(at),
            100..200 => self.learn(at),
            200..240 => self.request(at),
            240..320 => self.send_requests(at),
            320..450 => self.write(at),
            450..600 => self.apply(at),
            _ => self.converse(at),
        }
        for (number, node) in self.nodes.iter_mut().enumerate() {
            let mandated =
                self.lease.holder == Some(number) && node.replica.view.term == self.lease.term;
            node.replica.settle(self.now, mandated);
            if std::mem::replace(&mut node.role, node.replica.role()) != node.role {
                node.outbox.rewind();
            }
        }
    }

    fn crash(&mut self, at: usize) {
        let disk = std::mem::take(&mut self.nodes[at].disk);
        let mut dead =
            std::mem::replace(&mut self.nodes[at], Node::boot(at, disk, self.rng.random()));
        for ((step, began), _) in dead.outbox.abandon(u64::MAX) {
            if matches!(step, Step::Put(_) | Step::Swap { .. }) {
                self.history.record("key", began, step, false);
            }
        }
        self.lease.holder.take_if(|holder| *holder == at);
        self.nodes.iter_mut().for_each(|node| _ = node.link.take_if(|link| link.primary == at));
    }

    /// Any in-sync member wins, whether or not the old primary knows.
    fn elect(&mut self) {
        let lease = &mut self.lease;
        let winner = *lease.in_sync.iter().choose(&mut self.rng).unwrap();
        (lease.term, lease.holder) = (lease.term.next(), Some(winner.0 as usize));
        let others = lease.in_sync.iter().filter(|id| **id != winner);
        lease.relied = others.map(|id| (*id, Reliance(0))).collect();
    }

    fn review(&mut self, follower: usize) {
        let (lease, id) = (&mut self.lease, MemberId(follower as u64));
        let Some(progress) = lease.holder.map(|holder| self.nodes[holder].replica.progress())
        else {
            return;
        };
        let standing = progress.followers.get(&id).filter(|_| progress.term == lease.term);
        match (standing, lease.relied.get(&id)) {
            (Some(Standing::Near), None) => {
                _ = lease.relied.insert(id, Reliance(self.rng.random()))
            }
            (_, Some(_)) if !lease.in_sync.contains(&id) && self.rng.random_bool(0.3) => {
                lease.relied.remove(&id);
            }
            (Some(Standing::Complete(reported)), Some(current)) if reported == current => {
                lease.in_sync.insert(id);
            }
            _ => {}
        }
    }

    fn learn(&mut self, at: usize) {
        let (lease, node) = (&self.lease, &mut self.nodes[at]);
        let view = View {
            term: lease.term,
            primary: lease.holder.map(member),
            in_sync: lease.in_sync.clone(),
            relied: lease.relied.clone(),
            ..View::alone(member(at))
        };
        let old = std::mem::replace(&mut node.replica.view, view.clone());
        if (old.term, old.primary) != (view.term, view.primary.clone()) {
            node.link = None;
            node.replica.drift();
            if view.is_primary() {
                node.replica.lead(Epoch { term: view.term, nonce: self.rng.random() });
            }
        }
    }

    fn converse(&mut self, at: usize) {
        let view = &self.nodes[at].replica.view;
        let Some(primary) = view.primary.as_ref().map(|primary| primary.id.0 as usize) else {
            return;
        };
        let term = view.term;
        let Ok([node, leader]) = self.nodes.get_disjoint_mut([at, primary]) else { return };
        let Some(link) = node.link.as_mut().filter(|link| leader.replica.is_linked(link.id)) else {
            node.replica.drift();
            node.link = leader.replica.admit(&node.replica.hello(term)).map(|admission| {
                assert!(!admission.diverged, "a member has applied what the primary lacks");
                let down =
                    [Down::Resume { after: admission.agreed, last: leader.replica.last() }].into();
                Link { primary, id: admission.link, sent: admission.agreed, up: [].into(), down }
            });
            return;
        };
        match self.rng.random_range(0..6) {
            0 => {
                let entries = leader.entries(link.sent + 1, Index::MAX);
                link.sent += entries.len() as Index;
                link.down.push_back(Down::Entries {
                    entries,
                    commit: leader.replica.commit(),
                    short: false,
                });
            }
            1 if node.replica.role() != Role::Adrift => {
                link.up.push_back(Up::Ack(node.replica.ack()))
            }
            2 | 3 => match link.down.pop_front() {
                Some(Down::Resume { after, last }) => node.replica.follow(term, after, last),
                Some(Down::Entries { entries, commit, .. }) => {
                    assert!(node.replica.accept(entries, commit))
                }
                _ => {}
            },
            _ => match link.up.pop_front() {
                Some(Up::Ack(ack)) => leader.replica.acknowledge(link.id, ack),
                Some(Up::Question(lane, data)) => {
                    _ = leader.replica.append(term, lane, data).unwrap()
                }
                _ => {}
            },
        }
    }

    fn write(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        let mut batch = node.replica.unstored();
        batch.truncate(self.rng.random_range(1..20));
        if let Some(last) = batch.last() {
            node.disk.truncate(batch[0].index as usize - 1);
            node.replica.stored(last);
            node.disk.append(&mut batch);
        }
    }

    fn request(&mut self, at: usize) {
        let (node, mut began) = (&mut self.nodes[at], self.history.now());
        let (session, lock) = (SessionId(at as u64), lock_path("a").unwrap());
        self.serial += 1;
        let to = self.serial;
        let create = Create::new("/key", to.to_le_bytes().to_vec());
        let write = |op| Command::Write(Caller::default(), vec![op]);
        let (step, command) = match (self.rng.random_range(0..4), read(&node.store), node.role) {
            (0, seen, Role::Primary { term, opening, .. }) => {
                let current = node.applied >= node.replica.commit().max(opening);
                if current && term == self.lease.term && self.lease.holder == Some(at) {
                    self.history.record("key", began, Step::Read(seen.map(|it| it.0)), true);
                }
                return;
            }
            _ if node
                .outbox
                .waiting_since()
                .is_some_and(|since| self.now - since > Duration::from_millis(60)) =>
            {
                return;
            }
            (1, ..) => (Step::Put(to), write(Op::Put(create, Expect::Any))),
            (2, Some((from, revision)), _) => {
                let swap = write(Op::Put(create, Expect::Modified(revision)));
                (Step::Swap { from: Some(from), to, swapped: None }, swap)
            }
            _ if node.outbox.waiting_since().is_some() => return,
            _ if node.store.session(session).is_err() => {
                let (secret, timeout, client, member) = Default::default();
                (Step::Read(None), Command::Open { session, secret, timeout, client, member })
            }
            _ => match &mut self.held[at] {
                Some((token, releasing)) => {
                    let token = *token;
                    began = *releasing.get_or_insert(began);
                    (Step::Release { token }, Command::Unlock(session, lock, Some(token)))
                }
                None => (Step::Acquire { token: 0 }, Command::Lock(session, lock)),
            },
        };
        node.outbox.push(&command, (step, began), self.now).unwrap();
    }

    fn send_requests(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        match (node.role, node.outbox.next_proposal(), &mut node.link) {
            (Role::Primary { term, .. }, Some(data), _) => {
                node.replica.append(term, Lane::Sessions, data).unwrap();
            }
            (Role::Follower { .. }, Some(data), Some(link)) => {
                link.up.push_back(Up::Question(Lane::Sessions, data));
            }
            _ => {}
        }
    }

    fn apply(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        let mut settled = Vec::new();
        for entry in node.disk[node.applied as usize..]
            .iter()
            .take_while(|it| it.index <= node.replica.commit())
        {
            if self.committed.len() < entry.index as usize {
                self.committed.push(entry.clone());
            }
            assert_eq!(
                *entry,
                self.committed[entry.index as usize - 1],
                "a committed entry was replaced"
            );
            node.applied = entry.index;
            let Ok(proposal) = postcard::from_bytes::<Proposal>(&entry.data) else { continue };
            let is_ours = proposal.origin == Some(node.outbox.origin());
            let stamp = Stamp { term: entry.epoch.term, time: 0 };
            node.store.apply(stamp, proposal, &mut Vec::new(), |serial, outcome| {
                settled
                    .extend(is_ours.then(|| (node.outbox.settle(serial).unwrap(), outcome.result)));
            });
        }
        for ((step, began), result) in settled {
            let (object, step) = match (step, result) {
                (Step::Put(_), Ok(_)) => ("key", step),
                (Step::Swap { from, to, .. }, result) => {
                    ("key", Step::Swap { from, to, swapped: Some(result.is_ok()) })
                }
                (Step::Acquire { .. }, Ok(Reply::Queued(Place { token, behind: None, .. }))) => {
                    self.held[at] = Some((token, None));
                    ("lock", Step::Acquire { token })
                }
                (Step::Release { .. }, _) => {
                    self.held[at] = None;
                    ("lock", step)
                }
                _ => continue,
            };
            self.history.record(object, began, step, true);
        }
    }
}

/// `SIMULATION_SEEDS` sets how many runs there are.
#[test]
fn no_confirmed_write_is_lost_and_no_lock_has_two_holders() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(40, |count| count.parse().unwrap());
    let (mut swaps, mut grants) = (0, 0);
    for seed in 0..seeds {
        let mut world = World {
            rng: StdRng::seed_from_u64(seed),
            now: Instant::ZERO,
            nodes: (0..MEMBERS).map(|at| Node::boot(at, Vec::new(), at as u64)).collect(),
            lease: Lease { in_sync: [MemberId(0)].into(), ..Lease::default() },
            history: History::default(),
            committed: Vec::new(),
            held: [None; MEMBERS],
            serial: 0,
        };
        println!("seed {seed}");
        (0..6000).for_each(|_| world.step());
        (0..MEMBERS).for_each(|at| world.crash(at));
        for (token, releasing) in world.held.into_iter().flatten() {
            releasing.inspect(|began| {
                world.history.record("lock", *began, Step::Release { token }, false)
            });
        }
        assert_eq!(world.history.violation(), None);
        swaps += world.history.confirmed(|it| matches!(it, Step::Swap { swapped: Some(true), .. }));
        grants += world.history.confirmed(|it| matches!(it, Step::Acquire { .. }));
    }
    assert!(
        swaps.min(grants) as u64 > seeds,
        "too little happened: {swaps} swaps, {grants} grants"
    );
}
