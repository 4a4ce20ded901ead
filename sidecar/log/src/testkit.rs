//! A group in one process, on loopback, whose election is worked by hand.
//!
//! The test says who leads and who is cut off. A stand-in for the election admits and drops
//! followers by their [`Standing`], as the real one does.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use understudy_core::{
    Instant, Mandate, Member, MemberId, Progress, Reliance, Standing, Term, View,
};
use understudy_peer::{Credentials, Network};

use crate::{Lane, Log, Machine, Running, Settings};

/// What one member's parts are made from.
#[derive(Clone)]
pub struct Seat {
    pub me: Member,
    pub log: Log,
    pub network: Network,
    pub view: watch::Receiver<View>,
    pub mandate: Mandate,
    /// It outlives a restart. The log is in its subdirectory `log`.
    pub dir: PathBuf,
}

pub struct Group {
    pub settings: watch::Sender<Settings>,
    credentials: Credentials,
    election: Arc<Mutex<Election>>,
    running: BTreeMap<usize, (Seat, Running, AbortOnDropHandle<()>)>,
    dir: TempDir,
}

impl Group {
    /// A group of which no member runs yet.
    pub fn new(size: usize) -> Self {
        let voter = |number: usize| {
            let name = format!("member-{number}").into();
            let me = Member { id: MemberId(number as u64), name, ip: unique_loopback() };
            Voter::new(me)
        };
        let election = Election { voters: (0..size).map(voter).collect(), ..Election::default() };
        let expires = SystemTime::now() + Duration::from_secs(24 * 3600);
        Self {
            settings: watch::Sender::default(),
            credentials: Credentials::issue(&[Credentials::MEMBER.into()], expires).unwrap(),
            election: Arc::new(election.into()),
            running: BTreeMap::new(),
            dir: TempDir::new().unwrap(),
        }
    }

    /// Starts a member, or starts it again, with the machines that `build` makes.
    pub async fn boot<F>(&mut self, number: usize, build: impl FnOnce(Seat) -> F)
    where
        F: Future<Output = Vec<(Lane, Arc<dyn Machine>)>>,
    {
        self.stop(number).await;
        let (view, mandate) = {
            let voter = &self.election().voters[number];
            (voter.view.subscribe(), voter.mandate.clone())
        };
        let (me, dir) = (view.borrow().me.clone(), self.dir(number));
        let network = Network::new(me.ip, &self.credentials).unwrap();
        let settings = self.settings.subscribe();
        let log =
            Log::open(dir.join("log"), network.clone(), view.clone(), mandate.clone(), settings);
        let seat = Seat { me, log: log.await.unwrap(), network, view, mandate, dir };
        let running = seat.log.start(build(seat.clone()).await).await.unwrap();

        let (election, mut progress) = (self.election.clone(), seat.log.progress());
        self.change(|election| election.voters[number].progress = Some(progress.clone()));
        let reviews = tokio::spawn(async move {
            while progress.changed().await.is_ok() {
                election.lock().unwrap().review();
            }
        });
        self.running.insert(number, (seat, running, AbortOnDropHandle::new(reviews)));
    }

    /// Stops a member as a crash would. If it led, nobody does now.
    pub async fn stop(&mut self, number: usize) {
        if let Some((_, running, _)) = self.running.remove(&number) {
            running.stop().await;
        }
        self.change(|election| {
            election.voters[number].progress = None;
            election.primary.take_if(|primary| *primary == number);
        });
    }

    pub fn seat(&self, number: usize) -> &Seat {
        &self.running[&number].0
    }

    pub fn log(&self, number: usize) -> &Log {
        &self.seat(number).log
    }

    pub fn dir(&self, number: usize) -> PathBuf {
        self.dir.path().join(number.to_string())
    }

    /// Makes a member primary in a new term. If it is not in sync, this is a promotion by force.
    pub fn elect(&self, number: usize) -> Term {
        self.change(|election| {
            (election.term, election.primary) = (election.term.next(), Some(number));
            if election.in_sync.insert(number) {
                election.in_sync = [number].into();
            }
            let followers = election.in_sync.iter().filter(|member| **member != number);
            election.relied = followers.map(|member| (*member, Reliance(0))).collect();
        });
        self.election().term
    }

    /// Leaves the group with no primary.
    pub fn depose(&self) {
        self.change(|election| election.primary = None);
    }

    /// Cuts a member off. A primary loses its mandate, but believes that it leads until healed.
    pub fn isolate(&self, number: usize) {
        self.change(|election| election.voters[number].isolated = true);
    }

    pub fn heal(&self, number: usize) {
        self.change(|election| election.voters[number].isolated = false);
    }

    pub fn primary(&self) -> Option<usize> {
        self.election().primary
    }

    pub fn in_sync_members(&self) -> BTreeSet<usize> {
        self.election().in_sync.clone()
    }

    /// Waits until exactly `count` members, the primary included, are in sync.
    pub async fn in_sync(&self, count: usize) {
        eventually("the in-sync set has its size", || self.in_sync_members().len() == count).await;
    }

    fn election(&self) -> MutexGuard<'_, Election> {
        self.election.lock().unwrap()
    }

    fn change<T>(&self, change: impl FnOnce(&mut Election) -> T) {
        let mut election = self.election();
        change(&mut election);
        election.review();
    }
}

/// Waits for `condition`, and panics if it takes longer than any loaded machine would.
pub async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// An address that no other group of this or a concurrent test process has.
fn unique_loopback() -> IpAddr {
    static TAKEN: AtomicU32 = AtomicU32::new(1);
    let (process, serial) = (std::process::id() % (1 << 13), TAKEN.fetch_add(1, Ordering::Relaxed));
    Ipv4Addr::from_bits(0x7f80_0000 | process << 10 | (serial % (1 << 10))).into()
}

struct Voter {
    view: watch::Sender<View>,
    mandate: Mandate,
    /// While it runs.
    progress: Option<watch::Receiver<Progress>>,
    isolated: bool,
}

impl Voter {
    fn new(me: Member) -> Self {
        let view = watch::Sender::new(View::alone(me));
        Self { view, mandate: Mandate::default(), progress: None, isolated: false }
    }

    fn is_heard(&self) -> bool {
        self.progress.is_some() && !self.isolated
    }

    fn member(&self) -> Member {
        self.view.borrow().me.clone()
    }
}

#[derive(Default)]
struct Election {
    voters: Vec<Voter>,
    term: Term,
    primary: Option<usize>,
    in_sync: BTreeSet<usize>,
    relied: BTreeMap<usize, Reliance>,
    reliances: u32,
}

impl Election {
    fn review(&mut self) {
        let acting = self.primary.filter(|primary| self.voters[*primary].is_heard());
        if let Some(primary) = acting {
            (0..self.voters.len())
                .filter(|it| *it != primary)
                .for_each(|it| self.judge(primary, it));
        }
        let id = |number: &usize| MemberId(*number as u64);
        let heard: Vec<_> =
            self.voters.iter().filter(|it| it.is_heard()).map(Voter::member).collect();
        let primary = acting.map(|number| self.voters[number].member());
        for (number, voter) in self.voters.iter().enumerate() {
            let leads = acting == Some(number);
            voter.mandate.set(self.term, if leads { Instant::NEVER } else { Instant::ZERO });
            let mut view = voter.view.borrow().clone();
            if voter.is_heard() {
                (view.term, view.primary) = (self.term, primary.clone());
                view.peers = heard.iter().filter(|peer| **peer != view.me).cloned().collect();
                view.in_sync = self.in_sync.iter().map(id).collect();
                let relied = self.relied.iter().filter(|_| leads);
                view.relied = relied.map(|(member, reliance)| (id(member), *reliance)).collect();
            } else {
                view.primary.take_if(|primary| *primary != view.me || voter.progress.is_none());
                view.peers.clear();
            }
            voter.view.send_if_modified(|shown| std::mem::replace(shown, view) != *shown);
        }
    }

    fn judge(&mut self, primary: usize, follower: usize) {
        let judged = self.voters[primary].progress.iter().find_map(|progress| {
            let progress = progress.borrow();
            let standing = progress.followers.get(&MemberId(follower as u64));
            standing.copied().filter(|_| progress.term == self.term)
        });
        let voter = &self.voters[follower];
        let fit = voter.is_heard() && voter.progress.iter().all(|it| !it.borrow().impaired);
        match (
            if fit { judged.unwrap_or_default() } else { Standing::Stalled },
            self.relied.get(&follower),
        ) {
            (Standing::Stalled, _) => {
                self.in_sync.remove(&follower);
                self.relied.remove(&follower);
            }
            (Standing::Near, None) => {
                self.reliances += 1;
                self.relied.insert(follower, Reliance(self.reliances));
            }
            (Standing::Complete(reliance), Some(current)) if reliance == *current => {
                self.in_sync.insert(follower);
            }
            _ => {}
        }
    }
}
