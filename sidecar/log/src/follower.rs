//! A follower's end of its connection with the primary.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio::sync::MutexGuard;
use tokio::time::sleep;
use tracing::{debug, info};
use understudy_core::{Backoff, Term};
use understudy_peer::{Framed, Service, Stream, conversation};

use crate::Role;
use crate::checkpoint::Checkpoint;
use crate::disk::{Disk, Manifest, part_path};
use crate::lanes::{Cursor, announce};
use crate::ledger::Ledger;
use crate::shared::{Machines, Shared, blocking};
use crate::wire::{DEAD_PEER, Down, MAX_MESSAGE_BYTES, Up, out_of_turn, receive};

const RECONNECT: Backoff = Backoff::doubling(Duration::from_millis(2), Duration::from_millis(500));
pub(crate) const FETCH: &str = "store the primary's snapshot";

type Connection = Framed<Stream, Down, Up>;

/// The primary's snapshot, on disk but not yet in force.
pub(crate) struct Fetched<'a> {
    manifest: Manifest,
    diverged: bool,
    _alone: MutexGuard<'a, ()>,
}

pub(crate) struct Follower<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) machines: &'a Machines,
    pub(crate) term: Term,
    pub(crate) primary: IpAddr,
}

impl<'a> Follower<'a> {
    /// Follows until the primary sends a snapshot. Safe to cancel, which installing that is not.
    pub(crate) async fn run(&self) -> Fetched<'a> {
        let shared = self.shared;
        shared.until(|state| !state.cursors.values().any(|it| *it == Cursor::Stale)).await;
        let mut retry = 0u32;
        loop {
            match self.converse().await {
                Ok(fetched) => return fetched,
                Err(error) => debug!(primary = %self.primary, %error, "link lost"),
            }
            shared.update(|state| {
                let was_well = state.replica.role() != Role::Adrift && state.failures.is_empty();
                retry = if was_well { 0 } else { retry.saturating_add(1) };
                state.replica.drift();
            });
            sleep(RECONNECT.delay(retry)).await;
        }
    }

    async fn converse(&self) -> io::Result<Fetched<'a>> {
        let stream = self.shared.network.connect(self.primary, Service::LOG).await?;
        let mut connection: Connection = conversation(stream, MAX_MESSAGE_BYTES, DEAD_PEER)?;
        let hello = self.shared.state().replica.hello(self.term);
        let (own_last, own_commit) = (hello.history.last(), hello.commit);
        connection.send(Up::Hello(hello)).await?;
        let (sink, mut stream) = connection.split();
        let mut message = receive(&mut stream).await?;
        if let Down::Resume { after, last } = message {
            if !(own_commit..=own_last).contains(&after) {
                return Err(out_of_turn());
            }
            self.shared.update(|state| {
                state.questions.clear();
                state.failures.remove(FETCH);
                state.replica.follow(self.term, after, last);
            });
            if after < own_last {
                self.machines.values().for_each(|machine| machine.discarded(after + 1));
            }
            message = tokio::select! {
                biased;
                message = self.hear(&mut stream) => message?,
                ended = self.speak(sink) => match ended? {},
            };
        }
        let Down::Snapshot { manifest, diverged } = message else { return Err(out_of_turn()) };
        self.shared.update(|state| state.replica.drift());
        let alone = self.shared.snapshotting.lock().await;
        self.fetch(&mut stream, &manifest).await?;
        Ok(Fetched { manifest, diverged, _alone: alone })
    }

    /// Takes entries and answers, and returns the first message that is neither.
    async fn hear(&self, stream: &mut SplitStream<Connection>) -> io::Result<Down> {
        loop {
            match receive(stream).await? {
                Down::Entries { entries, commit, short } => {
                    self.shared.until(|state| state.replica.ledger.has_room()).await;
                    announce(self.machines, &entries);
                    let continues = self.shared.update(|state| {
                        state.replica.short = short;
                        state.replica.accept(entries, commit)
                    });
                    if !continues {
                        return Err(out_of_turn());
                    }
                }
                Down::Answer(lane, answer) => {
                    self.machines.get(&lane).ok_or_else(out_of_turn)?.answered(answer);
                }
                other => return Ok(other),
            }
        }
    }

    async fn speak(&self, mut sink: SplitSink<Connection, Up>) -> io::Result<Infallible> {
        let mut acked = None;
        loop {
            let news = self.shared.wait(|state| {
                let ack = state.replica.ack();
                let any = Some(ack) != acked || !state.questions.is_empty();
                any.then(|| (ack, std::mem::take(&mut state.questions)))
            });
            let (ack, questions) = news.await;
            if acked.replace(ack) != Some(ack) {
                sink.feed(Up::Ack(ack)).await?;
            }
            for (lane, question) in questions {
                sink.feed(Up::Question(lane, question)).await?;
            }
            sink.flush().await?;
        }
    }

    async fn fetch(
        &self,
        stream: &mut SplitStream<Connection>,
        manifest: &Manifest,
    ) -> io::Result<()> {
        let failed = |error: &io::Error| self.shared.note_failure(FETCH, error);
        let root = self.shared.root.clone();
        let dir = blocking(move || Disk::incoming(&root)).await.inspect_err(failed)?;
        for (lane, seal) in &manifest.parts {
            let path = part_path(&dir, *lane, manifest.index());
            let mut file = tokio::fs::File::create(path).await.inspect_err(failed)?;
            let mut written = 0;
            while written < seal.bytes {
                let Down::Chunk(chunk) = receive(stream).await? else { return Err(out_of_turn()) };
                file.write_all(&chunk).await.inspect_err(failed)?;
                written += chunk.len() as u64;
            }
            file.flush().await.inspect_err(failed)?;
            file.sync_data().await.inspect_err(failed)?;
        }
        Ok(())
    }
}

impl Fetched<'_> {
    /// Replaces the log, and has every machine load the snapshot.
    pub(crate) async fn install(self, shared: &Shared) {
        let Self { manifest, diverged, _alone } = self;
        let mut disk = shared.lock_disk().await;
        match blocking(move || disk.install(manifest, diverged).map(|()| disk)).await {
            Ok(disk) => {
                let index = disk.manifest.index();
                info!(index, diverged, "took the primary's snapshot");
                shared.update(|state| {
                    state.replica.ledger = Ledger::new(disk.manifest.history.clone(), index);
                    state.checkpoint = Checkpoint::new(&disk);
                    state.cursors.values_mut().for_each(|cursor| *cursor = Cursor::Stale);
                    state.diverged |= diverged;
                });
            }
            Err(error) => {
                shared.note_failure(FETCH, &error);
                sleep(RECONNECT.max).await;
            }
        }
    }
}
