//! The primary's end of a connection with one follower.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::BytesMut;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::debug;
use understudy_peer::{Framed, Listener, Stream, conversation};

use crate::disk::{Seal, corrupt, part_path};
use crate::entry::BATCH_BYTES;
use crate::shared::{Machines, Shared, State};
use crate::wire::{DEAD_PEER, Down, MAX_MESSAGE_BYTES, Up, out_of_turn, receive};
use crate::{Admission, Index, LinkId, Role};

/// News of a commit waits this long for entries to travel with, unless the follower awaits it.
const COMMIT_DELAY: Duration = Duration::from_millis(2);
/// How long a follower may take to greet, and this member to learn that it leads.
const GREETING: Duration = Duration::from_secs(1);
/// Past this many unsent answers, the follower's messages are not read.
const MAX_ANSWERS: usize = 1024;
/// How often a primary that cannot commit looks at the clock and at its mandate.
const TICK: Duration = Duration::from_millis(25);

type Connection = Framed<Stream, Up, Down>;
type Sink = SplitSink<Connection, Down>;

pub(crate) async fn listen(shared: Arc<Shared>, machines: Machines, mut listener: Listener) {
    let mut links = JoinSet::new();
    loop {
        tokio::select! {
            (stream, follower) = listener.accept() => {
                let served = serve(shared.clone(), machines.clone(), stream);
                links.spawn(async move {
                    served.await.unwrap_or_else(|error| debug!(%follower, %error, "link lost"));
                });
            }
            Some(_) = links.join_next() => {}
        }
    }
}

pub(crate) async fn tick(shared: Arc<Shared>) {
    loop {
        let waiting = |State { replica, .. }: &State| {
            matches!(replica.role(), Role::Primary { .. }) && replica.commit() < replica.last()
        };
        shared.until(waiting).await;
        sleep(TICK).await;
        shared.update(|_| ());
    }
}

async fn serve(shared: Arc<Shared>, machines: Machines, stream: Stream) -> io::Result<()> {
    let mut connection: Connection = conversation(stream, MAX_MESSAGE_BYTES, DEAD_PEER)?;
    let Up::Hello(hello) = timeout(GREETING, receive(&mut connection)).await?? else {
        return Err(out_of_turn());
    };
    timeout(GREETING, shared.until(|state| state.replica.leading(hello.term).is_some())).await?;
    let Some(admission) = shared.update(|state| state.replica.admit(&hello)) else { return Ok(()) };

    let link = Link { shared, machines, id: admission.link, awaits: AtomicU64::new(0) };
    let (mut sink, stream) = connection.split();
    let (answers, unsent) = mpsc::channel(MAX_ANSWERS);
    tokio::select! {
        biased;
        () = link.shared.until(|state| !state.replica.is_linked(link.id)) => Ok(()),
        ended = link.hear(stream, answers) => ended,
        ended = link.feed(&mut sink, admission, unsent) => ended,
    }
}

struct Link {
    shared: Arc<Shared>,
    machines: Machines,
    id: LinkId,
    /// The follower has a client that waits for the commit of the entries up to here.
    awaits: AtomicU64,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.update(|state| state.replica.leadership.as_mut().map(|it| it.unlink(self.id)));
    }
}

impl Link {
    async fn hear(
        &self,
        mut stream: SplitStream<Connection>,
        answers: mpsc::Sender<Down>,
    ) -> io::Result<()> {
        loop {
            match receive(&mut stream).await? {
                Up::Ack(ack) => self.shared.update(|state| state.replica.acknowledge(self.id, ack)),
                Up::Question(lane, question) if self.shared.state().replica.is_linked(self.id) => {
                    let answer = self.machines.get(&lane).and_then(|it| it.answer(question));
                    self.awaits.store(self.shared.state().replica.last(), Relaxed);
                    if let Some(answer) = answer {
                        answers.send(Down::Answer(lane, answer)).await.map_err(io::Error::other)?;
                    }
                }
                _ => return Err(out_of_turn()),
            }
        }
    }

    async fn feed(
        &self,
        sink: &mut Sink,
        Admission { agreed, diverged, .. }: Admission,
        mut answers: mpsc::Receiver<Down>,
    ) -> io::Result<()> {
        if diverged {
            return self.send_snapshot(sink, true).await;
        }
        let last = self.shared.state().replica.last();
        let (mut sent, mut told) = (agreed, (0, false));
        let mut resume = Some(Down::Resume { after: agreed, last });
        loop {
            let entries = match self.shared.read(sent + 1, Index::MAX).await {
                Ok(entries) => entries,
                Err(_) if sent < self.shared.lock_disk().await.manifest.index() => {
                    return self.send_snapshot(sink, false).await;
                }
                Err(error) => return Err(self.unreadable(error)),
            };
            let (commit, short) = {
                let state = self.shared.state();
                // What was read after the term ended may belong to another primary's log.
                if !state.replica.is_linked(self.id) {
                    return Ok(());
                }
                (state.replica.commit(), state.replica.short)
            };
            if let Some(resume) = resume.take() {
                sink.feed(resume).await?;
            }
            if !entries.is_empty() || (commit, short) != told {
                (sent, told) = (sent + entries.len() as Index, (commit, short));
                sink.feed(Down::Entries { entries, commit, short }).await?;
            }
            while let Ok(answer) = answers.try_recv() {
                sink.feed(answer).await?;
            }
            sink.flush().await?;
            tokio::select! {
                biased;
                Some(answer) = answers.recv() => sink.feed(answer).await?,
                () = self.news(sent, told) => {}
            }
        }
    }

    /// Resolves when there is something to send.
    async fn news(&self, sent: Index, (told, short): (Index, bool)) {
        let urgent = |State { replica, .. }: &State| {
            replica.last() > sent
                || replica.short != short
                || (replica.commit() > told && self.awaits.load(Relaxed) > told)
        };
        let overdue = async {
            self.shared.until(|state| state.replica.commit() > told).await;
            sleep(COMMIT_DELAY).await;
        };
        tokio::select! {
            biased;
            () = self.shared.until(urgent) => {}
            () = overdue => {}
        }
    }

    async fn send_snapshot(&self, sink: &mut Sink, diverged: bool) -> io::Result<()> {
        let disk = self.shared.lock_disk().await;
        let manifest = disk.manifest.clone();
        let mut parts = Vec::new();
        // Once open, the files outlive a compaction.
        for (lane, seal) in &manifest.parts {
            let path = part_path(&disk.dir, *lane, manifest.index());
            let file =
                tokio::fs::File::open(&path).await.map_err(|error| self.unreadable(error))?;
            parts.push((path, file, *seal));
        }
        drop(disk);
        sink.feed(Down::Snapshot { manifest, diverged }).await?;
        for (path, mut file, seal) in parts {
            let mut found = Seal::default();
            loop {
                let mut chunk = BytesMut::with_capacity(BATCH_BYTES);
                if file.read_buf(&mut chunk).await.map_err(|error| self.unreadable(error))? == 0 {
                    break;
                }
                found.add(&chunk);
                sink.feed(Down::Chunk(chunk.freeze())).await?;
            }
            if found != seal {
                return Err(self.unreadable(corrupt(&path)));
            }
        }
        sink.flush().await?;
        // Closing first could reset the connection and take the unread chunks with it.
        std::future::pending().await
    }

    /// The machines still hold the state, so a new snapshot mends the disk.
    fn unreadable(&self, error: io::Error) -> io::Error {
        tracing::warn!(%error, "cannot read the log for a follower; taking a new snapshot");
        self.shared.update(|state| state.checkpoint.wanted = true);
        error
    }
}
