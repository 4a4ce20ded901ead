use std::time::Duration;

use serde::{Deserialize, Serialize};
use understudy_core::{Instant, MemberId, Term};

use crate::{Lease, Profile};

/// What members say to each other. Any message may be lost, late or out of order.
///
/// An `Instant` is on the clock of the member that asked, and only echoed by the other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Message {
    Heartbeat(Heartbeat),
    /// "I will not act as primary for the duration of the heartbeat that you sent at `sent`."
    Promise {
        term: Term,
        sent: Instant,
        profile: Profile,
    },
    /// "Your term is over: I have seen this one."
    Outdated {
        term: Term,
    },
    /// "I have stopped acting in `term`, for good, so your promises are void."
    Release {
        term: Term,
        successor: Option<MemberId>,
        leaving: bool,
    },
    Ask {
        ballot: Instant,
    },
    Answer {
        ballot: Instant,
        answer: Answer,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Heartbeat {
    pub term: Term,
    pub sent: Instant,
    pub duration: Duration,
    /// The sender holds its mandate. One that cannot get it back must not block a successor.
    pub acting: bool,
    pub handing_over: bool,
    /// Keeps followers informed while the API server is away.
    pub lease: Lease,
}

/// One member's part in a ballot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Answer {
    pub term: Term,
    pub hears_primary: bool,
    /// Since its process started.
    pub has_seen_primary: bool,
    /// It neither leads nor is about to, and nobody can be acting on a promise of its.
    pub quiet: bool,
    /// It would claim the Lease if it won.
    pub stands: bool,
    pub profile: Profile,
}
