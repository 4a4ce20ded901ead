use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use understudy_core::Holdings;

/// How far the app's own replication has come.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum Position {
    /// Being measured. The member neither votes nor stands until it knows.
    Pending,
    /// The group has no `position` hook, or the hook failed.
    #[default]
    Unknown,
    At(u64),
}

/// What a member says of its own fitness to lead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Profile {
    /// Zero never leads.
    pub priority: u32,
    /// Its place among the members by name, which settles ties in favour of the first.
    pub ordinal: u32,
    pub position: Position,
    pub holdings: Holdings,
    /// Its app has failed lately, so it leads only if nobody else can.
    pub reluctant: bool,
    /// A rollout is about to replace its pod.
    pub outdated: bool,
    /// Its pod is terminating.
    pub departing: bool,
    /// It cannot store or has lost data.
    pub impaired: bool,
}

impl Profile {
    pub(crate) fn can_follow(&self) -> bool {
        !self.departing && !self.impaired
    }

    pub fn can_lead(&self) -> bool {
        self.can_follow() && self.priority > 0
    }

    /// Higher is better, data aside.
    pub(crate) fn preference(&self) -> impl Ord + use<> {
        (!self.reluctant, self.priority, !self.outdated, Reverse(self.ordinal))
    }
}
