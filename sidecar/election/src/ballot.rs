//! Counting a ballot: whether it is over, and who should claim the Lease.

use std::collections::{BTreeMap, BTreeSet};

use understudy_core::{Instant, MemberId, Term};

use crate::context::Context;
use crate::{Answer, Cause, Lease, Quorum, Record};

/// Why a ballot failed, which leaves the group read-only until the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Impasse {
    /// The Lease could not be read.
    NoApi,
    /// Too few of the known members answered a ballot at start-up.
    TooFewMembers { answered: BTreeSet<MemberId>, needed: usize },
    /// These members have the group's data, and too few of them answered.
    InSyncMissing { missing: BTreeSet<MemberId> },
    /// The members that may lead all have priority 0, are unfit, or cannot reach the API server.
    NoCandidate,
    /// These members arrived with different files.
    DifferentData { members: BTreeSet<MemberId> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Open,
    /// Somebody leads already, or may.
    Moot,
    /// Another member ranks higher, and will claim the Lease by a ballot of its own.
    Lost,
    Won(Record),
    Failed(Impasse),
}

/// One round of asking, about one revision of the Lease.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ballot {
    pub(crate) started: Instant,
    pub(crate) lease: Lease,
    pub(crate) answers: BTreeMap<MemberId, Answer>,
    /// Better members have had their chance and not taken it.
    pub(crate) impatient: bool,
}

impl Ballot {
    pub(crate) fn ends(&self, cx: &Context) -> Instant {
        self.started + cx.settings.timeout
    }

    pub(crate) fn count(&self, now: Instant, cx: &Context) -> Verdict {
        let record = &self.lease.record;
        if self.answers.values().any(|answer| answer.hears_primary) {
            return Verdict::Moot;
        }
        let heirs: BTreeSet<_> = record.in_sync.difference(&cx.census.departed).copied().collect();
        let unrenewed = record.renewal.is_some_and(|renewal| now >= cx.lease_seen + renewal);
        let heir_answered = heirs.iter().any(|heir| self.answers.contains_key(heir));

        let verdict = if cx.forced == Some(record.term) {
            self.force(now, cx)
        } else if heirs.is_empty() || (unrenewed && !heir_answered) {
            self.found(now, cx)
        } else {
            self.succeed(now, cx, &heirs)
        };
        match verdict {
            // A late answer can still change the outcome.
            Verdict::Failed(_) if now < self.ends(cx) => Verdict::Open,
            verdict => verdict,
        }
    }

    fn force(&self, now: Instant, cx: &Context) -> Verdict {
        if self.answers.len() < cx.census.pods && now < self.ends(cx) {
            return Verdict::Open;
        }
        self.win(cx, Cause::Forced, [cx.me].into())
    }

    /// Chooses among the in-sync members.
    fn succeed(&self, now: Instant, cx: &Context, heirs: &BTreeSet<MemberId>) -> Verdict {
        let lapsed = self.lease.record.holder;
        let (present, missing): (BTreeSet<_>, BTreeSet<_>) =
            heirs.iter().partition(|heir| self.answers.contains_key(heir));
        if self.at_startup(now, cx) {
            if let Some(verdict) = self.await_members(now, cx, cx.settings.startup_quorum) {
                return verdict;
            }
        } else if missing.iter().any(|&heir| Some(heir) != lapsed) {
            if now < self.ends(cx) {
                return Verdict::Open;
            }
            if present.len() < needed(cx.settings.quorum, heirs.len()) {
                return Verdict::Failed(Impasse::InSyncMissing { missing });
            }
        }

        let candidates = || self.candidates().filter(|(id, _)| heirs.contains(id));
        // A volume that was rolled back in place keeps its identity, so a member that has only
        // just started must show that it has as much as the others.
        let longest = present.iter().map(|id| self.answers[id].profile.holdings.log).max();
        let whole = |it: &Answer| it.has_seen_primary || Some(it.profile.holdings.log) == longest;
        let best = candidates()
            .max_by_key(|(id, it)| (whole(it), it.profile.position, it.profile.preference(), *id));
        match best {
            None if missing.is_empty() => Verdict::Failed(Impasse::NoCandidate),
            None => Verdict::Failed(Impasse::InSyncMissing { missing }),
            Some((best, _))
                if best == cx.me || (self.impatient && candidates().any(|(id, _)| id == cx.me)) =>
            {
                // A lapsed primary may have changes that it never shipped, so it joins afresh.
                let stays = |id: &MemberId| {
                    *id == cx.me || (Some(*id) != lapsed && self.answers[id].profile.can_follow())
                };
                let released = cx.released == self.lease.record.term;
                let cause = if released { Cause::Handover } else { Cause::Failover };
                self.win(cx, cause, present.into_iter().filter(stays).collect())
            }
            Some(_) => Verdict::Lost,
        }
    }

    /// Chooses among all members, when no in-sync set says who has the data.
    fn found(&self, now: Instant, cx: &Context) -> Verdict {
        let record = &self.lease.record;
        let unclaimed = record.holder.is_none();
        let replaced = unclaimed && (record.replacement || self.highest_term() > Term::default());
        if replaced && !self.answers.values().all(|answer| answer.quiet) {
            return if now < self.ends(cx) { Verdict::Open } else { Verdict::Moot };
        }
        if replaced || cx.settings.stateful {
            let everyone = cx.census.expected.max(cx.census.pods);
            if self.answers.len() < everyone {
                return self.too_few(everyone);
            }
        } else {
            let Context { settings, .. } = cx;
            let startup = self.at_startup(now, cx);
            let quorum = if startup { settings.startup_quorum } else { settings.quorum };
            if let Some(verdict) = self.await_members(now, cx, quorum) {
                return verdict;
            }
        }

        let data = |answer: &Answer| {
            (answer.profile.holdings.log, answer.profile.holdings.files.is_some())
        };
        let most = self.answers.values().map(data).max().unwrap_or_default();
        let fullest = || self.answers.iter().filter(|(_, answer)| data(answer) == most);
        let digests: BTreeSet<_> = fullest().map(|(_, it)| it.profile.holdings.files).collect();
        if most.0 == Default::default() && digests.len() > 1 {
            let members = fullest().map(|(&id, _)| id).collect();
            return Verdict::Failed(Impasse::DifferentData { members });
        }
        // A stateless group would rather lose its sessions than wait for a member that cannot lead.
        let best = self
            .candidates()
            .filter(|(_, answer)| data(answer) == most || !cx.settings.stateful)
            .max_by_key(|(id, it)| (it.profile.position, data(it), it.profile.preference(), *id));
        match best {
            None => Verdict::Failed(Impasse::NoCandidate),
            Some((best, _)) if best == cx.me => self.win(cx, Cause::Founding, [cx.me].into()),
            Some(_) => Verdict::Lost,
        }
    }

    /// The verdict while the expected members have not answered in sufficient number.
    fn await_members(&self, now: Instant, cx: &Context, quorum: Quorum) -> Option<Verdict> {
        let needed = needed(quorum, cx.census.expected);
        if self.answers.len() >= cx.census.expected {
            None
        } else if now < self.ends(cx) {
            Some(Verdict::Open)
        } else {
            (self.answers.len() < needed).then(|| self.too_few(needed))
        }
    }

    fn at_startup(&self, now: Instant, cx: &Context) -> bool {
        let waited_enough = cx.settings.startup_timeout.is_some_and(|it| now >= cx.started + it);
        !waited_enough && !self.answers.values().any(|answer| answer.has_seen_primary)
    }

    fn candidates(&self) -> impl Iterator<Item = (MemberId, &Answer)> {
        self.answers.iter().filter(|(_, answer)| answer.stands).map(|(&id, answer)| (id, answer))
    }

    fn highest_term(&self) -> Term {
        self.answers.values().map(|answer| answer.term).fold(self.lease.record.term, Term::max)
    }

    fn too_few(&self, needed: usize) -> Verdict {
        let answered = self.answers.keys().copied().collect();
        Verdict::Failed(Impasse::TooFewMembers { answered, needed })
    }

    fn win(&self, cx: &Context, cause: Cause, in_sync: BTreeSet<MemberId>) -> Verdict {
        Verdict::Won(claim(cx, self.highest_term().next(), cause, in_sync))
    }
}

/// The record by which this member takes office.
pub(crate) fn claim(cx: &Context, term: Term, cause: Cause, in_sync: BTreeSet<MemberId>) -> Record {
    let renews = in_sync.len() == 1 && !cx.settings.stateful;
    let renewal = renews.then_some(cx.settings.lone_duration);
    Record { term, holder: Some(cx.me), in_sync, renewal, replacement: false, cause }
}

fn needed(quorum: Quorum, voters: usize) -> usize {
    match quorum {
        Quorum::Majority => voters.div_ceil(2),
        Quorum::All => voters,
        Quorum::One => 1,
    }
}
