use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{MemberId, Reliance, Term};

/// How far a follower's copy of the data has come, as its primary sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Standing {
    /// Not worth waiting for yet. If it is relied on, nothing waits for it so far.
    #[default]
    Behind,
    /// Close enough that the primary can start to rely on it.
    Near,
    /// Holds everything committed, and nothing commits without it while this reliance lasts.
    Complete(Reliance),
    /// Holds up commits or cannot store them, so it should leave the in-sync set.
    Stalled,
}

/// The data that a member brings to a ballot which has no in-sync set to go by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Holdings {
    /// The term and index of its last log entry.
    pub log: (Term, u64),
    /// A digest of the files that it has, if it has any.
    pub files: Option<u64>,
}

/// What replication tells the election.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Progress {
    /// The term in which this member, as primary, judged `followers`.
    pub term: Term,
    pub followers: BTreeMap<MemberId, Standing>,
    pub holdings: Holdings,
    /// This member cannot store or has lost data, so it must neither lead nor stay in sync.
    pub impaired: bool,
}

/// Something wrong that a person should hear of, in the group's status and as an Event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// A fixed CamelCase word.
    pub reason: String,
    /// The cause and the fix. Keep it steady while the problem lasts: each change is an API write.
    pub message: String,
}
