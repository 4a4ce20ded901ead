//! A member that does not lead: it promises while it hears a primary, and stands when it does not.

use std::collections::BTreeMap;
use std::time::Duration;

use understudy_core::{Instant, MemberId, Term};

use crate::ballot::{self, Ballot, Verdict};
use crate::context::Context;
use crate::leader::Leader;
use crate::{Answer, Call, Cause, Heartbeat, Impasse, Message, Position, Record, Reply, Revision};

/// After losing this many ballots in a row to members that never claim, a candidate claims anyway.
const PATIENCE: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Follower {
    primary: Option<Primary>,
    stage: Stage,
    ballots_lost: u8,
    pub(crate) impasse: Option<Impasse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Primary {
    id: MemberId,
    term: Term,
    duration: Duration,
    heard: Instant,
    heard_acting: Instant,
    handing_over: bool,
}

impl Primary {
    /// Half a duration, so that voters whose promises end a heartbeat apart still agree.
    fn suspect_at(&self) -> Instant {
        self.heard_acting + self.duration / 2
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Stage {
    Waiting {
        until: Instant,
    },
    Reading,
    Asking {
        ballot: Ballot,
        ask_again: Instant,
    },
    /// Has won, and lets its own promise run out.
    Elected {
        base: Revision,
        record: Record,
    },
    Claiming {
        sent: Instant,
    },
}

impl Follower {
    pub(crate) fn new(first_ballot: Instant) -> Self {
        let stage = Stage::Waiting { until: first_ballot };
        Self { primary: None, stage, ballots_lost: 0, impasse: None }
    }

    pub(crate) fn primary(&self) -> Option<MemberId> {
        self.primary.map(|primary| primary.id)
    }

    pub(crate) fn wants_position(&self, now: Instant) -> bool {
        self.primary.is_none_or(|primary| primary.handing_over || now >= primary.suspect_at())
    }

    pub(crate) fn on_heartbeat(
        &mut self,
        now: Instant,
        cx: &mut Context,
        from: MemberId,
        heartbeat: &Heartbeat,
    ) {
        let &Heartbeat { term, sent, duration, acting, handing_over, .. } = heartbeat;
        let known = self.primary.filter(|primary| primary.term == term);
        // A new term has one duration in which to gather its promises.
        let heard_acting = known.filter(|_| !acting).map_or(now, |primary| primary.heard_acting);
        match self.stage {
            // The claim may be landing, so a promise now could be broken at once.
            Stage::Claiming { .. } => return,
            Stage::Elected { .. } if !acting => return,
            _ if acting || known.is_none() => *self = Self::new(now + duration),
            _ => {}
        }
        self.primary =
            Some(Primary { id: from, term, duration, heard: now, heard_acting, handing_over });
        cx.promise(now, duration);
        cx.send(from, Message::Promise { term, sent, profile: cx.profile });
    }

    pub(crate) fn on_release(
        &mut self,
        now: Instant,
        cx: &mut Context,
        from: MemberId,
        successor: Option<MemberId>,
        leaving: bool,
    ) {
        cx.end_term(now);
        if matches!(self.stage, Stage::Claiming { .. }) {
            return;
        }
        *self = Self::after_release(now, cx, successor);
        let Some(lease) = &cx.lease else { return };
        let may_succeed = lease.record.term == cx.released && lease.record.in_sync.contains(&cx.me);
        if successor == Some(cx.me) && may_succeed && cx.profile.can_lead() {
            let mut in_sync = lease.record.in_sync.clone();
            in_sync.retain(|&id| id != from || !leaving);
            let record = ballot::claim(cx, cx.released.next(), Cause::Handover, in_sync);
            self.stage = Stage::Elected { base: lease.revision, record };
        }
    }

    /// Gives a named successor time to claim, and otherwise holds a ballot at once.
    pub(crate) fn after_release(now: Instant, cx: &Context, successor: Option<MemberId>) -> Self {
        let named_another = successor.is_some_and(|successor| successor != cx.me);
        Self::new(if named_another { now + cx.settings.retry } else { now })
    }

    pub(crate) fn on_answer(&mut self, from: MemberId, started: Instant, answer: Answer) {
        if let Stage::Asking { ballot, .. } = &mut self.stage
            && ballot.started == started
        {
            ballot.answers.insert(from, answer);
        }
    }

    /// This member's vote, once it has one.
    pub(crate) fn answer(&self, now: Instant, cx: &Context) -> Option<Answer> {
        let hears_primary = self.primary.is_some_and(|primary| now < primary.suspect_at());
        let claiming = matches!(self.stage, Stage::Claiming { .. });
        (hears_primary || cx.profile.position != Position::Pending).then(|| Answer {
            term: cx.memory.term,
            hears_primary,
            has_seen_primary: cx.has_seen_primary,
            quiet: !claiming && now >= cx.promised_until,
            stands: cx.profile.can_lead() && !cx.last_call_failed,
            profile: cx.profile,
        })
    }

    pub(crate) fn on_reply(&mut self, now: Instant, cx: &Context, reply: Reply) -> Option<Leader> {
        match (&self.stage, reply) {
            (&Stage::Claiming { sent }, Reply::Written(lease)) => {
                return Some(Leader::new(now, cx.me, lease.record, sent));
            }
            (Stage::Reading | Stage::Claiming { .. }, Reply::Unknown) => {
                self.fail(now, cx, Impasse::NoApi);
            }
            // A ballot now would take the winner of a moment ago for a primary that has lapsed.
            (Stage::Reading, Reply::Current(_))
                if cx.released < cx.memory.term
                    && now < cx.term_seen + cx.settings.lease_duration / 2 =>
            {
                self.make_way(now, cx);
            }
            (Stage::Reading, Reply::Current(lease)) => {
                let impatient = self.ballots_lost >= PATIENCE;
                let ballot = Ballot { started: now, lease, answers: BTreeMap::new(), impatient };
                self.stage = Stage::Asking { ballot, ask_again: now };
            }
            (Stage::Claiming { .. }, Reply::Current(_)) => self.make_way(now, cx),
            _ => {}
        }
        None
    }

    pub(crate) fn tick(&mut self, now: Instant, cx: &mut Context) {
        self.primary.take_if(|it| now >= it.heard + it.duration || it.term < cx.memory.term);
        if matches!(self.stage, Stage::Asking { .. }) {
            self.ask(now, cx);
        }
        if cx.call_pending {
            return;
        }
        match &self.stage {
            Stage::Waiting { until } if now >= *until => {
                self.stage = Stage::Reading;
                cx.call(Call::Read);
            }
            Stage::Elected { base, record } if now >= cx.promised_until => {
                cx.call(Call::Write { base: *base, record: record.clone() });
                self.stage = Stage::Claiming { sent: now };
            }
            _ => {}
        }
    }

    fn ask(&mut self, now: Instant, cx: &mut Context) {
        let own = self.answer(now, cx);
        let Stage::Asking { ballot, ask_again } = &mut self.stage else { return };
        let base = ballot.lease.revision;
        if cx.lease.as_ref().is_some_and(|lease| lease.revision != base) {
            return self.make_way(now, cx);
        }
        if now >= *ask_again {
            *ask_again = now + cx.settings.heartbeat_interval();
            cx.broadcast(Message::Ask { ballot: ballot.started });
        }
        let Some(own) = own else { return };
        ballot.answers.insert(cx.me, own);
        match ballot.count(now, cx) {
            Verdict::Open => {}
            Verdict::Moot => {
                self.ballots_lost = 0;
                self.impasse = None;
                self.stage = Stage::Waiting { until: now + cx.settings.retry };
            }
            Verdict::Lost => {
                self.ballots_lost = self.ballots_lost.saturating_add(1);
                self.stage = Stage::Waiting { until: now + cx.settings.retry };
            }
            Verdict::Won(record) => self.stage = Stage::Elected { base, record },
            Verdict::Failed(impasse) => self.fail(now, cx, impasse),
        }
    }

    /// Somebody else has written the Lease, and if that is a new primary it is about to say so.
    fn make_way(&mut self, now: Instant, cx: &Context) {
        self.ballots_lost = 0;
        self.stage = Stage::Waiting { until: now + cx.settings.lease_duration / 2 };
    }

    fn fail(&mut self, now: Instant, cx: &Context, impasse: Impasse) {
        self.ballots_lost = 0;
        self.impasse = Some(impasse);
        self.stage = Stage::Waiting { until: now + cx.settings.retry };
    }

    pub(crate) fn wake_at(&self, now: Instant, cx: &Context) -> Instant {
        let stage = match &self.stage {
            Stage::Waiting { until } => [*until; 2],
            Stage::Asking { ballot, ask_again } => [ballot.ends(cx), *ask_again],
            Stage::Elected { .. } => [cx.promised_until; 2],
            Stage::Reading | Stage::Claiming { .. } => [Instant::NEVER; 2],
        };
        let primary = self.primary.iter().flat_map(|it| [it.suspect_at(), it.heard + it.duration]);
        primary.chain(stage).filter(|&at| at > now).min().unwrap_or(Instant::NEVER)
    }
}
