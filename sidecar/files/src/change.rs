//! What the primary writes to the log.
//!
//! The replicated state is like a filesystem's: objects, and names that lead to them. So a rename
//! or a hard link moves no content. It advances by cuts, each of which takes in every change that
//! the primary has seen and is applied whole or not at all.

use std::fmt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use understudy_core::Term;

use crate::Error;
use crate::blocks::{Hash, Layout, Run};
use crate::directory::Meta;
use crate::error::Result;
use crate::path::FilePath;
use crate::tree::RootId;

/// The version of the entries, the snapshot and the index.
pub(crate) const FORMAT: u8 = 1;

/// The lineage forgets older reigns. A member that was away for longer counts as diverged.
const MAX_REIGNS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ObjectId(pub(crate) i64);

impl ObjectId {
    /// Each process counts on from a random number, so ids neither collide nor scatter the index.
    pub(crate) fn next() -> Self {
        static NEXT: LazyLock<AtomicI64> =
            LazyLock::new(|| AtomicI64::new(rand::random_range(1..1 << 62)));
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// An object never changes its kind: the name is given to a new object instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Directory,
    Symlink(#[serde(with = "serde_bytes")] Vec<u8>),
    File(Layout),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub(crate) root: RootId,
    pub(crate) kind: Kind,
    pub(crate) meta: Meta,
    pub(crate) size: u64,
    pub(crate) digest: Hash,
}

impl Version {
    pub(crate) fn layout(&self) -> Option<Layout> {
        if let Kind::File(layout) = self.kind { Some(layout) } else { None }
    }
}

/// Blocks that were too many for the log, and went ahead on a connection of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ParcelId {
    pub(crate) root: RootId,
    pub(crate) term: Term,
    pub(crate) nonce: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Content {
    Inline(Vec<Run>),
    Parcel(ParcelId),
}

/// `settled` says that replicas may show the result at once.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    Write {
        id: ObjectId,
        version: Version,
        content: Content,
        settled: bool,
    },
    Name {
        path: FilePath,
        id: ObjectId,
        settled: bool,
    },
    /// Removes a name and all below it.
    Remove(FilePath),
    /// The path's delay has passed.
    Settle(FilePath),
    /// The delay of every removal so far has passed.
    SettleRemovals,
}

impl Change {
    /// An entry holds no more than this many.
    pub(crate) const MAX_IN_ENTRY: usize = 4096;

    /// Reads the rest of an entry, after its [`Part`].
    pub(crate) fn decode_all(bytes: &[u8]) -> Result<Vec<Self>> {
        let (count, mut rest): (usize, _) = postcard::take_from_bytes(bytes)?;
        if count > Self::MAX_IN_ENTRY.min(rest.len()) {
            return Err(postcard::Error::DeserializeBadEncoding.into());
        }
        let mut changes = Vec::with_capacity(count);
        for _ in 0..count {
            let (change, after) = postcard::take_from_bytes(rest)?;
            changes.push(change);
            rest = after;
        }
        Ok(changes)
    }
}

/// Names a cut, and so the state after it. A reign is one primary's spell, and begins with cut 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) reign: u64,
    pub(crate) cut: u64,
}

/// A place in the log. The term comes first, because a later term may reuse an index.
pub(crate) type Position = (Term, understudy_log::Index);

/// The last cut of each reign that led to a state, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lineage(Vec<Stamp>);

impl Lineage {
    pub(crate) fn head(&self) -> Option<Stamp> {
        self.0.last().copied()
    }

    pub(crate) fn includes(&self, stamp: Stamp) -> bool {
        self.0.iter().rev().any(|last| last.reign == stamp.reign && last.cut >= stamp.cut)
    }

    pub(crate) fn advance(&mut self, stamp: Stamp) {
        self.0.pop_if(|head| head.reign == stamp.reign);
        self.0.push(stamp);
        self.0.drain(..self.0.len().saturating_sub(MAX_REIGNS));
    }
}

/// The start of an entry. One or more entries make up a cut.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) stamp: Stamp,
    /// The state to which the cut applies. `None` founds a history, which replicas must fetch.
    pub(crate) parent: Option<Stamp>,
    pub(crate) number: u32,
    pub(crate) last: bool,
    pub(crate) parcels: Vec<ParcelId>,
}

impl Part {
    pub(crate) fn encode(&self, changes: &[Change], size: usize) -> Result<Bytes> {
        Ok(postcard::to_extend(&(FORMAT, self, changes), Vec::with_capacity(size + 128))?.into())
    }

    /// Also returns the entry's changes, still encoded.
    pub(crate) fn decode(entry: &[u8]) -> Result<(Self, &[u8])> {
        match entry.split_first() {
            Some((&FORMAT, rest)) => Ok(postcard::take_from_bytes(rest)?),
            _ => Err(Error::Config("the primary writes a newer format; upgrade this pod".into())),
        }
    }
}
