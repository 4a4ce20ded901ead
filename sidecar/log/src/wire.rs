//! What a follower and its primary say to each other. A change here needs a new version of
//! [`Service::LOG`](understudy_peer::Service::LOG).

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use understudy_core::{MemberId, Term};

pub use crate::disk::Manifest;
pub use crate::history::History;
use crate::{Entry, Index, Lane, MAX_ENTRY_BYTES};

/// Room for a batch that ends in the largest entry.
pub const MAX_MESSAGE_BYTES: usize = MAX_ENTRY_BYTES + (1 << 20);

/// A connection whose other end acknowledges nothing for this long is closed.
pub(crate) const DEAD_PEER: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub member: MemberId,
    pub term: Term,
    pub history: History,
    /// How much of its log the follower may have applied.
    pub commit: Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    /// Everything up to here is durable, with the content that it names.
    pub index: Index,
    pub impaired: bool,
}

/// From a follower.
#[derive(Debug, Serialize, Deserialize)]
pub enum Up {
    Hello(Hello),
    Ack(Ack),
    Question(Lane, Bytes),
}

/// From the primary.
#[derive(Debug, Serialize, Deserialize)]
pub enum Down {
    /// The logs agree up to `after`, and the primary's now ends at `last`.
    Resume {
        after: Index,
        last: Index,
    },
    Entries {
        entries: Vec<Entry>,
        commit: Index,
        short: bool,
    },
    /// Chunks of each of its files follow, and then the connection ends.
    Snapshot {
        manifest: Manifest,
        diverged: bool,
    },
    Chunk(Bytes),
    Answer(Lane, Bytes),
}

pub(crate) async fn receive<T>(
    messages: &mut (impl Stream<Item = io::Result<T>> + Unpin),
) -> io::Result<T> {
    messages.next().await.ok_or(io::ErrorKind::UnexpectedEof)?
}

pub(crate) fn out_of_turn() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer sent a message out of turn")
}
