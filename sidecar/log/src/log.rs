use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::task::JoinSet;
use understudy_core::{Mandate, MemberId, Problem, Progress, Term, View};
use understudy_peer::{Network, Service};

use crate::disk::{Disk, Mark};
use crate::follower::{FETCH, Follower};
use crate::lanes::{Feeder, announce};
use crate::shared::{Machines, Shared, State, blocking};
use crate::{
    Condition, Epoch, Index, Lane, Machine, Refused, Replica, Role, Settings, Source, checkpoint,
    primary, writer,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this member is no longer the primary of that term")]
pub struct Deposed;

/// One member's log. Clones share it.
#[derive(Clone)]
pub struct Log {
    shared: Arc<Shared>,
    view: watch::Receiver<View>,
    settings: watch::Receiver<Settings>,
}

/// The log's tasks, which end when this is dropped.
#[must_use]
pub struct Running {
    tasks: JoinSet<()>,
    shared: Arc<Shared>,
}

impl Running {
    /// Returns once the port is free and nothing more is written to the log's directory.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        self.shared.update(|state| state.replica.drift());
        self.shared.lock_disk().await;
    }
}

impl Log {
    /// Recovers the log in `dir`, or starts one. Nothing runs before [`start`](Self::start).
    pub async fn open(
        dir: impl Into<PathBuf>,
        network: Network,
        view: watch::Receiver<View>,
        mandate: Mandate,
        settings: watch::Receiver<Settings>,
    ) -> io::Result<Self> {
        let root = dir.into();
        let (root, (disk, history)) = blocking(|| Disk::open(&root).map(|it| (root, it))).await?;
        let commit = match disk.mark {
            Mark::Committed(commit) => commit.max(disk.manifest.index()),
            Mark::Damaged => disk.manifest.index(),
        };
        let mut replica = Replica::new(view.borrow().clone(), *settings.borrow(), history, commit);
        replica.damaged = disk.mark == Mark::Damaged;
        let shared = Arc::new(Shared::new(root, network, mandate, disk, replica));
        shared.update(|_| ());
        Ok(Self { shared, view, settings })
    }

    /// Restores the machines, and then follows the election.
    pub async fn start(&self, machines: Vec<(Lane, Arc<dyn Machine>)>) -> io::Result<Running> {
        let shared = &self.shared;
        let machines: Machines = Arc::new(machines.into_iter().collect());
        let listener = shared.network.listen(Service::LOG)?;
        let mut feeders = Vec::new();
        for (&lane, machine) in machines.iter() {
            let feeder = Feeder { shared: shared.clone(), lane, machine: machine.clone() };
            feeder.restore(Source::Own).await?;
            feeders.push(feeder);
        }
        let mut shown = shared.lock_disk().await.manifest.index();
        while shown < self.last() {
            let entries = shared.read(shown + 1, Index::MAX).await?;
            announce(&machines, &entries);
            shown += entries.len() as Index;
        }

        let mut tasks = JoinSet::new();
        for feeder in feeders {
            tasks.spawn(feeder.run());
        }
        tasks.spawn(writer::run(shared.clone()));
        tasks.spawn(checkpoint::run(shared.clone()));
        tasks.spawn(primary::tick(shared.clone()));
        tasks.spawn(primary::listen(shared.clone(), machines.clone(), listener));
        tasks.spawn(self.clone().observe());
        tasks.spawn(play_roles(shared.clone(), machines));
        Ok(Running { tasks, shared: shared.clone() })
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.shared.progress.subscribe()
    }

    pub fn problems(&self) -> watch::Receiver<Vec<Problem>> {
        self.shared.problems.subscribe()
    }

    pub fn role(&self) -> watch::Receiver<Role> {
        self.shared.role.subscribe()
    }

    /// The index of this member's newest entry.
    pub fn last(&self) -> Index {
        self.shared.state().replica.last()
    }

    /// The index up to which this member knows its entries to be committed.
    pub fn commit(&self) -> Index {
        self.shared.state().replica.commit()
    }

    /// Whether too few members are in sync for a client to be told of a commit.
    pub fn is_short(&self) -> bool {
        self.shared.state().replica.short
    }

    /// Whether entries wait for a disk that refuses them. Meanwhile this member commits nothing.
    pub fn is_jammed(&self) -> bool {
        self.shared.state().is_jammed()
    }

    /// Resolves once the log [`is_jammed`](Self::is_jammed).
    pub async fn jammed(&self) {
        self.shared.until(State::is_jammed).await;
    }

    /// The size of the snapshot and of the entries that are kept beside it.
    pub fn disk_bytes(&self) -> u64 {
        let checkpoint = &self.shared.state().checkpoint;
        checkpoint.snapshot_bytes + checkpoint.segment_bytes
    }

    /// Whether this member may act as the primary of `term` at this very moment.
    pub fn is_mandated(&self, term: Term) -> bool {
        self.shared.mandate.holds(term)
    }

    pub fn report(&self, lane: Lane, condition: Condition) {
        self.shared.update(|state| state.replica.conditions.insert(lane, condition));
    }

    /// Resolves when the lane's machine on this member has applied everything up to `index`.
    pub async fn applied(&self, lane: Lane, index: Index) {
        self.shared
            .until(|state| state.cursors.get(&lane).is_some_and(|it| it.applied() >= index))
            .await;
    }

    /// Sends `question` to the primary's [`Machine::answer`], if `role` is still this member's.
    /// Questions arrive in order until the role changes. The caller bounds how many are open.
    pub fn ask(&self, role: Role, lane: Lane, question: Bytes) {
        self.shared.update(|state| {
            if matches!(role, Role::Follower { .. }) && role == state.replica.role() {
                state.questions.push((lane, question));
            }
        });
    }

    async fn observe(mut self) {
        loop {
            let (view, settings) =
                (self.view.borrow_and_update().clone(), *self.settings.borrow_and_update());
            self.shared.update(|state| {
                state.diverged &= view.term == state.replica.view.term;
                (state.replica.view, state.replica.settings) = (view, settings);
                // The view of a later term must not commit entries of this one.
                if let Role::Primary { term, .. } = state.replica.role()
                    && cast(state) != Cast::Lead(term)
                {
                    state.replica.drift();
                }
            });
            tokio::select! {
                Ok(()) = self.view.changed() => {}
                Ok(()) = self.settings.changed() => {}
                else => return,
            }
        }
    }
}

/// As primary.
impl Log {
    /// Resolves when an entry of `term` is committed and every machine has applied all before it.
    /// This also undoes a [`hand_over`](Self::hand_over).
    pub async fn take_office(&self, term: Term) -> Result<(), Deposed> {
        let begun = self.shared.wait(|state| match state.replica.leading(term) {
            Some(leadership) => Some(Ok(leadership.opening)),
            None => (state.replica.view.term > term).then_some(Err(Deposed)),
        });
        let opening = begun.await?;
        self.shared.update(|state| state.replica.set_open(term, true));
        self.while_leading(term, |state| state.applied() >= opening).await
    }

    /// Refuses appends and resolves when all is committed. Dropped sooner, it takes appends again.
    pub async fn hand_over(&self, term: Term) -> Result<(), Deposed> {
        struct Reopen<'a>(&'a Shared, Option<Term>);
        impl Drop for Reopen<'_> {
            fn drop(&mut self) {
                if let Some(term) = self.1 {
                    self.0.update(|state| state.replica.set_open(term, true));
                }
            }
        }
        self.shared.update(|state| state.replica.set_open(term, false));
        let mut reopen = Reopen(&self.shared, Some(term));
        let last = self.last();
        let result = self.while_leading(term, |state| state.replica.commit() >= last).await;
        reopen.1 = None;
        result
    }

    /// Adds an entry, once there is room for it in memory.
    pub async fn append(&self, term: Term, lane: Lane, data: Bytes) -> Result<Index, Refused> {
        let room = self.while_leading(term, |state| state.replica.ledger.has_room());
        room.await.map_err(|Deposed| Refused::Deposed)?;
        self.append_now(term, lane, data)
    }

    /// Adds an entry, room or not. The caller bounds how much it has uncommitted.
    pub fn append_now(&self, term: Term, lane: Lane, data: Bytes) -> Result<Index, Refused> {
        self.shared.update(|state| state.replica.append(term, lane, data))
    }

    /// Resolves when the entry that this primary has at `index` is committed and enough members
    /// are in sync, so that a client may be told of it.
    pub async fn committed(&self, term: Term, index: Index) -> Result<(), Deposed> {
        self.while_leading(term, |State { replica, .. }| {
            replica.commit() >= index && !replica.short
        })
        .await
    }

    /// The followers without which nothing commits.
    pub fn awaited(&self) -> Vec<MemberId> {
        self.shared.state().replica.leadership.iter().flat_map(|it| it.awaited()).collect()
    }

    async fn while_leading(
        &self,
        term: Term,
        condition: impl Fn(&State) -> bool,
    ) -> Result<(), Deposed> {
        let outcome = self.shared.wait(|state| match state.replica.leading(term) {
            Some(_) => condition(state).then_some(Ok(())),
            None => Some(Err(Deposed)),
        });
        outcome.await
    }
}

/// The part that the election gives this member.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cast {
    Wait,
    Lead(Term),
    Follow(Term, IpAddr),
}

fn cast(state: &State) -> Cast {
    let view = &state.replica.view;
    match &view.primary {
        None => Cast::Wait,
        Some(_) if view.is_primary() => Cast::Lead(view.term),
        Some(primary) => Cast::Follow(view.term, primary.ip),
    }
}

async fn play_roles(shared: Arc<Shared>, machines: Machines) {
    loop {
        let part = shared.update(|state| {
            let part = cast(state);
            state.replica.drift();
            if let Cast::Lead(term) = part {
                state.replica.lead(Epoch { term, nonce: rand::random() });
            }
            if !matches!(part, Cast::Follow(..)) {
                state.failures.remove(FETCH);
            }
            part
        });
        let recast = shared.until(|state| {
            let stepped_down = matches!(part, Cast::Lead(_)) && state.replica.leadership.is_none();
            cast(state) != part || stepped_down
        });
        if let Cast::Follow(term, primary) = part {
            let follower = Follower { shared: &shared, machines: &machines, term, primary };
            tokio::select! {
                biased;
                () = recast => {}
                fetched = follower.run() => fetched.install(&shared).await,
            }
        } else {
            recast.await;
        }
    }
}
