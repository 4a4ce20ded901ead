use std::collections::{BTreeMap, BTreeSet};

use crate::{Member, MemberId, Term};

/// Names one unbroken spell in which a primary relies on a follower.
///
/// The log echoes it in [`Standing::Complete`](crate::Standing), so that a late report from an
/// earlier spell cannot admit a follower that has since missed a commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Reliance(pub u32);

/// What a member knows of its group. It says where to send things; only the
/// [`Mandate`](crate::Mandate) permits acting as primary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    pub me: Member,
    /// The highest term seen.
    pub term: Term,
    /// The primary of `term`, while this member is it or hears from it.
    pub primary: Option<Member>,
    /// The last primary, if it was lost by falling silent and not by handing over.
    pub lapsed: Option<MemberId>,
    /// The other members that this one has a connection to.
    pub peers: Vec<Member>,
    /// The in-sync set as last seen in the Lease, the primary included.
    pub in_sync: BTreeSet<MemberId>,
    /// On the primary, the followers that must hold an entry before it is committed: all that are,
    /// or by a write still in doubt may be, in the in-sync set. Empty elsewhere.
    pub relied: BTreeMap<MemberId, Reliance>,
}

impl View {
    /// The view of a member that has just started.
    pub fn alone(me: Member) -> Self {
        Self {
            me,
            term: Term::default(),
            primary: None,
            lapsed: None,
            peers: Vec::new(),
            in_sync: BTreeSet::new(),
            relied: BTreeMap::new(),
        }
    }

    pub fn is_primary(&self) -> bool {
        self.primary.as_ref().is_some_and(|primary| primary.id == self.me.id)
    }
}
