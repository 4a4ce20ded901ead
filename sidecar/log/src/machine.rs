use std::io::{self, Read, Write};

use bytes::Bytes;
use futures::future::BoxFuture;

use crate::{Entry, Index};

/// What the entries of one lane are applied to, on every member.
///
/// `apply`, `save` and `restore` never overlap. Each lane has a task of its own, so a slow machine
/// delays neither another lane nor an acknowledgement.
pub trait Machine: Send + Sync + 'static {
    /// Applies committed entries, in order. After a restart, those since the last snapshot come
    /// again.
    fn apply(&self, entries: Vec<Entry>) -> BoxFuture<'_, ()>;

    /// Writes the state after the last applied entry, on a thread that may block. The log then
    /// drops the entries up to there, so their effects elsewhere must be durable on return.
    fn save(&self, out: &mut dyn Write) -> io::Result<()>;

    /// Replaces the state with what was saved at `index`, or with an empty one, on a thread that
    /// may block.
    fn restore(&self, state: Option<&mut dyn Read>, index: Index, source: Source)
    -> io::Result<()>;

    /// Entries, perhaps uncommitted, have come from the primary or were found on disk at start.
    /// They are not acknowledged before this returns, so it can report [`Condition::lacks_from`].
    fn received(&self, _entries: &[Entry]) {}

    /// The uncommitted entries from this index on were dropped.
    fn discarded(&self, _from: Index) {}

    /// On the primary: a follower's machine has called [`Log::ask`](crate::Log::ask).
    fn answer(&self, _question: Bytes) -> Option<Bytes> {
        None
    }

    /// On a follower: the primary's answer.
    fn answered(&self, _answer: Bytes) {}
}

/// Where a snapshot comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This member's disk, at start.
    Own,
    /// The primary, because this member was too far behind or had diverged.
    Primary,
}

/// What a machine says of the data that it keeps outside the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    /// The first entry whose content is not durable here. Only those before it are acknowledged.
    pub lacks_from: Option<Index>,
    /// For [`Holdings::files`](understudy_core::Holdings).
    pub digest: Option<u64>,
    /// It cannot store, so this member must leave the in-sync set.
    pub impaired: bool,
}
