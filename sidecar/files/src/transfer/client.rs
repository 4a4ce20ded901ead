//! A replica's end of the connections.

use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use futures::SinkExt;
use tokio::time::sleep;
use tracing::debug;
use understudy_core::{Backoff, Instant, Term, View};
use understudy_peer::Service;

use super::parcels::Arriving;
use super::{Connection, Need, Reply, Request, connection, out_of_turn, receive};
use crate::error::Result;
use crate::objects::Availability;
use crate::path::FilePath;
use crate::shared::Shared;

const RECONNECT: Backoff = Backoff::doubling(Duration::from_millis(10), Duration::from_millis(500));
/// The pause after asking for everything once, for the cuts that complete it to arrive.
const REFETCH: Backoff = Backoff::doubling(Duration::from_millis(100), Duration::from_secs(10));
/// After this many rounds of asking in vain, the primary reads the files again too.
const DOUBT_AFTER: u32 = 2;

type Primary = Connection<Reply, Request>;

fn primary_of(view: &View) -> Option<(Term, IpAddr)> {
    view.primary.as_ref().filter(|_| !view.is_primary()).map(|primary| (view.term, primary.ip))
}

async fn connect(shared: &Shared, ip: IpAddr) -> Result<Primary> {
    Ok(connection(shared.network.connect(ip, Service::FILES).await?)?)
}

pub(super) async fn follow(shared: &Shared) {
    let mut view = shared.view.clone();
    loop {
        let primary = primary_of(&view.borrow_and_update());
        let follow = async {
            let Some((_, ip)) = primary else { return std::future::pending().await };
            tokio::join!(persist(|| take_parcels(shared, ip)), persist(|| fill(shared, ip)));
        };
        tokio::select! {
            () = follow => {}
            ended = async { view.wait_for(|view| primary_of(view) != primary).await.is_err() } => {
                if ended {
                    return;
                }
            }
        }
    }
}

async fn persist<F: Future<Output = Result>>(attempt: impl Fn() -> F) {
    let mut failures = 0;
    loop {
        let started = Instant::now();
        if let Err(error) = attempt().await {
            debug!(%error, "the connection to the primary has ended");
        }
        failures = if Instant::now() - started > RECONNECT.max { 0 } else { failures + 1 };
        sleep(RECONNECT.delay(failures)).await;
    }
}

async fn take_parcels(shared: &Shared, ip: IpAddr) -> Result {
    let mut primary = connect(shared, ip).await?;
    let me = shared.view.borrow().me.id;
    primary.send(Request::Follow(me)).await?;
    let mut arriving: Option<Arriving> = None;
    loop {
        match receive(&mut primary).await? {
            Reply::Welcome(covers) => {
                shared.send(move |engine| engine.replica.horizon = Some(covers))
            }
            Reply::Runs { parcel, layout, runs } => {
                arriving.take_if(|it| it.id != parcel).map(Arriving::abandon).transpose()?;
                let arriving = match &mut arriving {
                    Some(arriving) => arriving,
                    None => arriving
                        .insert(Arriving::new(shared.tree.load().root(parcel.root)?, parcel)?),
                };
                arriving.write(layout, &runs).await?;
            }
            Reply::Seal(sum) => {
                arriving.take().ok_or_else(out_of_turn)?.seal(sum).await?;
                primary.send(Request::Stored).await?;
            }
            _ => return Err(out_of_turn()),
        }
    }
}

/// Returns when this member lacks nothing, having first waited until it does.
async fn fill(shared: &Shared, ip: IpAddr) -> Result {
    let mut need = shared.need.subscribe();
    let _ = need.wait_for(|need| *need != Need::Nothing).await;
    let mut primary = connect(shared, ip).await?;
    let mut rounds = 0;
    loop {
        let next = *need.borrow_and_update();
        match next {
            Need::Nothing => return Ok(()),
            Need::Manifest => adopt_manifest(shared, &mut primary).await?,
            Need::Content => {
                fetch_round(shared, &mut primary, rounds >= DOUBT_AFTER).await?;
                let _ = tokio::time::timeout(REFETCH.delay(rounds), need.changed()).await;
                rounds += 1;
            }
        }
    }
}

async fn adopt_manifest(shared: &Shared, primary: &mut Primary) -> Result {
    // The cuts that follow the manifest must not be delivered, and dropped, before it is adopted.
    let _applying = shared.applying.lock().await;
    primary.send(Request::Manifest).await?;
    let mut manifest = tempfile::tempfile_in(&shared.directory)?;
    loop {
        match receive(primary).await? {
            Reply::Manifest(chunk) => manifest.write_all(&chunk)?,
            Reply::Done => break,
            _ => return Err(out_of_turn()),
        }
    }
    shared
        .call(|engine| engine.as_replica().and_then(|(it, store)| it.adopt(store, manifest)))
        .await
}

async fn fetch_round(shared: &Shared, primary: &mut Primary, doubted: bool) -> Result {
    loop {
        let wants = shared
            .call(|engine| engine.as_replica().and_then(|(it, store)| it.next_wants(store)))
            .await?;
        if wants.is_empty() {
            return Ok(());
        }
        primary.send(Request::Fetch { wants, doubted }).await?;
        // The engine stores one message while the next is received.
        let mut storing = None;
        loop {
            let reply = receive(primary).await?;
            futures::future::OptionFuture::from(storing.take()).await.transpose()?;
            match reply {
                Reply::Blocks(blocks) => {
                    storing = Some(shared.call(|engine| {
                        engine.as_replica().and_then(|(it, store)| it.fetched(store, blocks))
                    }));
                }
                Reply::Done => break,
                _ => return Err(out_of_turn()),
            }
        }
    }
}

/// What the primary says of `path`, or `None` if this member knows of no other primary.
pub(crate) async fn ask_primary(shared: &Shared, path: FilePath) -> Result<Option<Availability>> {
    let Some((_, ip)) = primary_of(&shared.view.borrow()) else { return Ok(None) };
    let mut primary = connect(shared, ip).await?;
    primary.send(Request::Availability(path)).await?;
    match receive(&mut primary).await? {
        Reply::Availability(availability) => Ok(Some(availability)),
        _ => Err(out_of_turn()),
    }
}
