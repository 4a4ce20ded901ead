use std::collections::BTreeMap;
use std::time::Duration;

use understudy_core::{Instant, MemberId, Reliance, Standing, View};

use crate::wire::Ack;
use crate::{Epoch, Index};

/// A follower that takes no longer than this to store what the primary has is near.
const NEAR: Duration = Duration::from_millis(250);

/// Names one connection between a follower and a primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkId(pub(crate) u64);

/// What a primary knows of its followers during one term.
#[derive(Debug)]
pub(crate) struct Leadership {
    pub(crate) epoch: Epoch,
    /// The entry that opened the term. Whatever earlier terms committed lies before it.
    pub(crate) opening: Index,
    /// False while the role is being handed over.
    pub(crate) open: bool,
    followers: BTreeMap<MemberId, Follower>,
}

#[derive(Debug, Default)]
struct Follower {
    link: Option<LinkId>,
    acked: Index,
    impaired: bool,
    /// An index that it had yet to reach at some moment. The time that it takes is its lag.
    goal: Option<(Index, Instant)>,
    near: bool,
    /// Nothing commits without it while this reliance lasts.
    awaited: Option<Reliance>,
    complete: bool,
    stalled: bool,
}

impl Follower {
    fn measure_lag(&mut self, last: Index, patience: Duration, now: Instant) {
        if let Some((_, since)) = self.goal.take_if(|goal| self.acked >= goal.0) {
            self.near = now - since <= NEAR;
        }
        if self.acked < last {
            self.goal.get_or_insert((last, now));
        } else {
            self.near = true;
        }
        let lag = self.goal.map_or(Duration::ZERO, |(_, since)| now - since);
        self.near &= lag <= NEAR && self.link.is_some();
        self.stalled = lag > patience;
    }

    fn standing(&self, commit: Index) -> Standing {
        let lost_data = self.complete && self.acked < commit;
        match self.awaited {
            Some(_) if self.stalled || self.impaired || lost_data => Standing::Stalled,
            Some(reliance) if self.complete => Standing::Complete(reliance),
            _ if self.near && !self.impaired => Standing::Near,
            _ => Standing::Behind,
        }
    }
}

impl Leadership {
    pub(crate) fn new(epoch: Epoch, opening: Index) -> Self {
        Self { epoch, opening, open: true, followers: BTreeMap::new() }
    }

    /// `member` has connected anew, and shares the first `agreed` entries.
    pub(crate) fn link(&mut self, member: MemberId, link: LinkId, agreed: Index) {
        let follower = self.followers.entry(member).or_default();
        follower.link = Some(link);
        follower.acked = follower.acked.min(agreed);
    }

    pub(crate) fn unlink(&mut self, link: LinkId) {
        if let Some(follower) = self.linked(link) {
            follower.link = None;
        }
    }

    /// Followers repeat what the primary had to refuse once they have a new link.
    pub(crate) fn unlink_all(&mut self) {
        self.followers.values_mut().for_each(|follower| follower.link = None);
    }

    pub(crate) fn is_linked(&self, link: LinkId) -> bool {
        self.followers.values().any(|follower| follower.link == Some(link))
    }

    pub(crate) fn acknowledge(&mut self, link: LinkId, ack: Ack) {
        if let Some(follower) = self.linked(link) {
            follower.acked = ack.index;
            follower.impaired = ack.impaired;
        }
    }

    /// Follows the election's choice of whom to rely on, and judges every follower.
    pub(crate) fn review(
        &mut self,
        view: &View,
        (last, commit): (Index, Index),
        patience: Duration,
        now: Instant,
    ) {
        for member in view.relied.keys() {
            self.followers.entry(*member).or_default();
        }
        self.followers.retain(|member, follower| {
            let reliance = view.relied.get(member).copied();
            follower.measure_lag(last, patience, now);
            if follower.awaited != reliance {
                follower.complete = false;
                follower.awaited =
                    reliance.filter(|_| follower.near || view.in_sync.contains(member));
            }
            follower.complete |=
                follower.awaited.is_some() && follower.acked >= commit.max(self.opening);
            reliance.is_some() || follower.link.is_some()
        });
    }

    /// The highest index that may be committed, given how much the primary itself has stored.
    pub(crate) fn committable(&self, durable: Index) -> Index {
        let awaited = self.followers.values().filter(|follower| follower.awaited.is_some());
        let stored = awaited.map(|follower| follower.acked).fold(durable, Index::min);
        if stored >= self.opening { stored } else { 0 }
    }

    /// How many members hold everything committed and are in the in-sync set, the primary included.
    pub(crate) fn in_sync(&self, view: &View) -> usize {
        1 + self.awaited().filter(|member| view.in_sync.contains(member)).count()
    }

    pub(crate) fn awaited(&self) -> impl Iterator<Item = MemberId> {
        self.followers.iter().filter_map(|(member, follower)| follower.awaited.map(|_| *member))
    }

    pub(crate) fn standings(&self, commit: Index) -> impl Iterator<Item = (MemberId, Standing)> {
        self.followers.iter().map(move |(member, follower)| (*member, follower.standing(commit)))
    }

    fn linked(&mut self, link: LinkId) -> Option<&mut Follower> {
        self.followers.values_mut().find(|follower| follower.link == Some(link))
    }
}
