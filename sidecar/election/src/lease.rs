use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use understudy_core::{MemberId, Term};

/// Names one state of the Lease, for compare-and-swap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Revision {
    /// Stands for the object's UID: a Lease that is deleted and made again is another Lease.
    pub incarnation: u64,
    /// Rises with every write, even one that changes nothing else.
    pub counter: u64,
}

impl Revision {
    /// Whether `other` is this state of the Lease or an earlier one.
    pub fn includes(self, other: Self) -> bool {
        self.incarnation == other.incarnation && self.counter >= other.counter
    }
}

/// Why the holder took office.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cause {
    /// There was no in-sync member to succeed.
    #[default]
    Founding,
    Failover,
    Handover,
    Forced,
}

/// What the Lease says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Record {
    pub term: Term,
    /// Nobody, only in a Lease that has never been claimed.
    pub holder: Option<MemberId>,
    /// The members that hold all committed data, and so may succeed the holder.
    pub in_sync: BTreeSet<MemberId>,
    /// Anyone may take over once the Lease has not changed for this long.
    pub renewal: Option<Duration>,
    /// This unclaimed Lease takes the place of one whose holder may still be acting.
    pub replacement: bool,
    pub cause: Cause,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lease {
    pub revision: Revision,
    pub record: Record,
}

/// A request to the API server. At most one is under way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    Read,
    /// Stores `record` if the Lease is still at `base`.
    Write {
        base: Revision,
        record: Record,
    },
}

/// How a [`Call`] ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reply {
    Written(Lease),
    /// The Lease as it is now: the answer to a read, or to a write that lost.
    Current(Lease),
    /// An error or a timeout. A write may have landed, or may yet.
    Unknown,
}
