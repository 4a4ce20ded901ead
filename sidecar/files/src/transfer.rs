//! The connections that carry bulk content, on a thread of their own so that it delays no traffic.
//!
//! A replica opens two to its primary: one on which it is sent parcels, and one to ask for what it
//! lacks.

mod client;
mod courier;
mod parcels;
mod server;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use understudy_core::MemberId;
use understudy_peer::{Framed, Listener, conversation};

pub(crate) use self::client::ask_primary;
pub(crate) use self::courier::{Courier, Parcel};
pub(crate) use self::parcels::{discard_parcels, discard_parcels_before, open_parcel};
use crate::blocks::{Hash, Layout, Run};
use crate::change::{Change, ObjectId, ParcelId, Part, Position};
use crate::objects::Availability;
use crate::path::FilePath;
use crate::shared::Shared;

const MAX_MESSAGE_BYTES: usize = 4 << 20;
const DEAD_PEER: Duration = Duration::from_secs(30);

/// What a replica must get from its primary next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Need {
    #[default]
    Nothing,
    Manifest,
    Content,
}

/// Asks for those of `blocks` whose hashes differ from `have`, which leaves off trailing zeros.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Want {
    pub(crate) id: ObjectId,
    pub(crate) path: FilePath,
    pub(crate) layout: Layout,
    pub(crate) blocks: Range<u64>,
    pub(crate) have: Vec<Hash>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Request {
    /// Turns the connection over to parcels.
    Follow(MemberId),
    /// The last parcel is on disk.
    Stored,
    Manifest,
    /// `doubted` says that asking twice has not helped, so the primary's index may be wrong.
    Fetch {
        wants: Vec<Want>,
        doubted: bool,
    },
    Availability(FilePath),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Reply {
    Welcome(Position),
    Runs {
        parcel: ParcelId,
        layout: Layout,
        runs: Vec<Run>,
    },
    /// Ends a parcel, with the sum of the hashes of all that it held.
    Seal(Hash),
    Manifest(Bytes),
    Blocks(Vec<(ObjectId, Vec<Run>)>),
    Availability(Availability),
    Done,
}

type Connection<In, Out> = Framed<understudy_peer::Stream, In, Out>;

fn connection<In, Out>(stream: understudy_peer::Stream) -> io::Result<Connection<In, Out>> {
    conversation(stream, MAX_MESSAGE_BYTES, DEAD_PEER)
}

async fn receive<T>(messages: &mut (impl Stream<Item = io::Result<T>> + Unpin)) -> io::Result<T> {
    messages.next().await.ok_or(io::ErrorKind::UnexpectedEof)?
}

fn out_of_turn() -> crate::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a message came out of turn").into()
}

/// For the fuzzer: whether `bytes` are a message of these connections, or an entry of the log.
#[doc(hidden)]
pub fn decodes(bytes: &[u8]) -> bool {
    let changes = |(_, rest)| Change::decode_all(rest).is_ok();
    postcard::from_bytes::<Request>(bytes).is_ok()
        | postcard::from_bytes::<Reply>(bytes).is_ok()
        | Part::decode(bytes).is_ok_and(changes)
}

pub(crate) async fn run(shared: Arc<Shared>, listener: Listener) {
    tokio::join!(server::listen(shared.clone(), listener), client::follow(&shared));
}
