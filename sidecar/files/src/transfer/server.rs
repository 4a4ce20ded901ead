//! The primary's end of the connections.

use std::io::Read;
use std::sync::Arc;

use futures::SinkExt;
use tokio::task::JoinSet;
use tracing::debug;
use understudy_core::MemberId;
use understudy_peer::{Listener, Stream};

use super::{Connection, Reply, Request, Want, connection, out_of_turn, receive};
use crate::blocks::SPAN_BYTES;
use crate::error::Result;
use crate::replica::write_manifest;
use crate::shared::Shared;
use crate::source::{self, Source};
use crate::survey::Hint;

/// Past this many, new connections are closed at once.
const MAX_CONNECTIONS: usize = 256;

type Replica = Connection<Request, Reply>;

pub(super) async fn listen(shared: Arc<Shared>, mut listener: Listener) {
    let mut connections = JoinSet::new();
    loop {
        let (stream, peer) = listener.accept().await;
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            let shared = shared.clone();
            connections.spawn(async move {
                if let Err(error) = serve(&shared, stream).await {
                    debug!(%peer, %error, "a replica's connection has ended");
                }
            });
        }
    }
}

async fn serve(shared: &Shared, stream: Stream) -> Result {
    let mut replica: Replica = connection(stream)?;
    loop {
        match receive(&mut replica).await? {
            Request::Follow(member) => return send_parcels(shared, &mut replica, member).await,
            Request::Manifest => send_manifest(shared, &mut replica).await?,
            Request::Fetch { wants, doubted } => {
                send_blocks(shared, &mut replica, wants, doubted).await?
            }
            Request::Availability(path) => {
                let availability = shared.call(move |engine| engine.availability(&path)).await?;
                replica.feed(Reply::Availability(availability)).await?;
            }
            Request::Stored => return Err(out_of_turn()),
        }
        replica.send(Reply::Done).await?;
    }
}

async fn send_parcels(shared: &Shared, replica: &mut Replica, member: MemberId) -> Result {
    let mut deliveries = shared.courier.enlist(member);
    let mut view = shared.view.clone();
    let forward = async {
        // Parcels must flow while the engine is too busy sending one to answer this.
        let mut welcome = Some(Box::pin(
            shared.call(|engine| engine.as_primary().map(|(_, store)| store.state.covers)),
        ));
        loop {
            tokio::select! {
                Some(covers) = futures::future::OptionFuture::from(welcome.as_mut()) => {
                    welcome = None;
                    replica.send(Reply::Welcome(covers?)).await?;
                }
                delivery = deliveries.recv() => {
                    let Some((message, stored)) = delivery else { return Ok(()) };
                    replica.send(message).await?;
                    if let Some(stored) = stored {
                        let Request::Stored = receive(replica).await? else { return Err(out_of_turn()) };
                        let _ = stored.send(());
                    }
                }
                // A replica says nothing unasked, so this is the end of the connection.
                message = receive(replica) => return message.map_err(Into::into).and(Err(out_of_turn())),
            }
        }
    };
    // Once the election has dropped a replica, parcels stop waiting for it.
    let dropped = async {
        let _ = view.wait_for(|view| view.relied.contains_key(&member)).await;
        let _ = view.wait_for(|view| !view.relied.contains_key(&member)).await;
    };
    tokio::select! {
        outcome = forward => outcome,
        () = dropped => Ok(()),
    }
}

async fn send_manifest(shared: &Shared, replica: &mut Replica) -> Result {
    let manifest = shared.call(|engine| write_manifest(engine.as_primary()?.1)).await?;
    loop {
        let mut chunk = Vec::with_capacity(SPAN_BYTES);
        if (&manifest).take(SPAN_BYTES as u64).read_to_end(&mut chunk)? == 0 {
            return Ok(());
        }
        replica.send(Reply::Manifest(chunk.into())).await?;
    }
}

async fn send_blocks(
    shared: &Shared,
    replica: &mut Replica,
    wants: Vec<Want>,
    doubted: bool,
) -> Result {
    let (mut blocks, mut weight, mut buffer) = (Vec::new(), 0, Vec::new());
    for want in &wants {
        // A file that has gone or cannot be read is left out. The replica asks again.
        let Some(mut source) = open(shared, want) else { continue };
        blocks.push((want.id, Vec::new()));
        for span in want.layout.spans(want.blocks.clone()) {
            let Ok((data, hashes)) = source.span(want.layout, span.clone(), &mut buffer) else {
                break;
            };
            let have =
                want.have.get((span.start - want.blocks.start) as usize..).unwrap_or_default();
            let runs = want.layout.differences(span.start, have, &hashes, data);
            weight += runs.iter().map(|run| run.weight()).sum::<usize>();
            match blocks.last_mut() {
                Some((id, earlier)) if *id == want.id => earlier.extend(runs),
                _ => blocks.push((want.id, runs)),
            }
            if weight >= SPAN_BYTES {
                replica.send(Reply::Blocks(std::mem::take(&mut blocks))).await?;
                weight = 0;
            }
            tokio::task::coop::consume_budget().await;
        }
    }
    replica.feed(Reply::Blocks(blocks)).await?;
    // What was sent may be ahead of the log, and only counts once a cut has caught up with it.
    shared.send(move |engine| {
        if let Ok((primary, store)) = engine.as_primary() {
            for want in wants.into_iter().filter(|want| doubted && want.blocks.start == 0) {
                store.survey.note(want.path, Hint { doubted, thorough: true, ..Hint::default() });
            }
            primary.cut_soon();
        }
    });
    Ok(())
}

fn open(shared: &Shared, want: &Want) -> Option<Box<dyn Source + Send>> {
    let root =
        shared.tree.load().owner(&want.path).filter(|root| !root.excludes(&want.path, false))?;
    let parent = root.directory(&want.path.parent()).ok()??;
    source::open(&parent, want.path.name(), want.layout).ok()?
}
