//! Feeds one lane's machine.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use crate::disk::{part_path, write_part};
use crate::shared::{Shared, State, blocking};
use crate::{Entry, Index, Lane, Machine, Source};

/// How far a machine has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cursor {
    /// The log was replaced, and the machine has yet to load its snapshot.
    Stale,
    At(Index),
}

impl Cursor {
    pub(crate) fn applied(&self) -> Index {
        match self {
            Self::Stale => 0,
            Self::At(index) => *index,
        }
    }
}

enum Job {
    Restore,
    Save(Index),
    Apply { after: Index, to: Index },
}

pub(crate) struct Feeder {
    pub(crate) shared: Arc<Shared>,
    pub(crate) lane: Lane,
    pub(crate) machine: Arc<dyn Machine>,
}

impl Feeder {
    pub(crate) async fn run(self) {
        let shared = &self.shared;
        loop {
            match shared.wait(|state| self.next_job(state)).await {
                Job::Restore => {
                    shared.persist("load a snapshot", || self.restore(Source::Primary)).await;
                }
                Job::Save(index) => self.save(index).await,
                Job::Apply { after, to } => {
                    shared.persist("read the log", || self.apply(after, to)).await;
                }
            }
        }
    }

    pub(crate) async fn restore(&self, source: Source) -> io::Result<()> {
        let (path, index) = {
            let disk = self.shared.lock_disk().await;
            let (saved, index) =
                (disk.manifest.parts.contains_key(&self.lane), disk.manifest.index());
            (saved.then(|| part_path(&disk.dir, self.lane, index)), index)
        };
        let machine = self.machine.clone();
        blocking(move || {
            let mut state = path.map(File::open).transpose()?.map(BufReader::new);
            machine.restore(state.as_mut().map(|state| state as &mut dyn Read), index, source)
        })
        .await?;
        self.shared.update(|state| state.cursors.insert(self.lane, Cursor::At(index)));
        Ok(())
    }

    fn next_job(&self, state: &State) -> Option<Job> {
        let Cursor::At(after) = state.cursors[&self.lane] else { return Some(Job::Restore) };
        match state.checkpoint.due(self.lane) {
            Some(index) if index == after => Some(Job::Save(index)),
            due => {
                let to = due.unwrap_or(state.replica.commit());
                (after < to).then_some(Job::Apply { after, to })
            }
        }
    }

    async fn apply(&self, after: Index, to: Index) -> io::Result<()> {
        let read = self.shared.read(after + 1, to).await;
        if self.shared.state().cursors[&self.lane] == Cursor::Stale {
            return Ok(());
        }
        let mut entries = read?;
        if entries.last().is_some_and(|last| last.index < to) {
            // A long catch-up shares its thread with the app's traffic.
            tokio::task::yield_now().await;
        }
        let last = entries.last().map_or(after, |entry| entry.index);
        entries.retain(|entry| entry.lane == Some(self.lane));
        if !entries.is_empty() {
            self.machine.apply(entries).await;
        }
        self.shared.update(|state| {
            if let Some(Cursor::At(applied)) = state.cursors.get_mut(&self.lane) {
                *applied = last;
            }
        });
        Ok(())
    }

    async fn save(&self, index: Index) {
        let path = part_path(&self.shared.lock_disk().await.dir, self.lane, index);
        let machine = self.machine.clone();
        let saved = blocking(move || write_part(&path, |out| machine.save(out))).await;
        self.shared.update(|state| state.checkpoint.saved(self.lane, saved));
    }
}

/// Shows each machine those of `entries` that are its own.
pub(crate) fn announce(machines: &crate::shared::Machines, entries: &[Entry]) {
    for run in entries.chunk_by(|a, b| a.lane == b.lane) {
        if let Some(machine) = run[0].lane.and_then(|lane| machines.get(&lane)) {
            machine.received(run);
        }
    }
}
