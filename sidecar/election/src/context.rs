use std::time::Duration;

use serde::{Deserialize, Serialize};
use understudy_core::{Instant, MemberId, Progress, Term};

use crate::{Call, Census, Lease, Message, Output, Profile, Record, Settings};

/// What a member must still know after a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Memory {
    /// The highest term seen.
    pub term: Term,
    /// No promise made so far lasts longer than this from now.
    pub promise: Duration,
}

/// The state that a member keeps whichever role it has.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Context {
    pub(crate) me: MemberId,
    pub(crate) settings: Settings,
    pub(crate) census: Census,
    pub(crate) profile: Profile,
    pub(crate) progress: Progress,
    pub(crate) memory: Memory,
    pub(crate) started: Instant,
    pub(crate) has_seen_primary: bool,
    /// This member claims nothing before then.
    pub(crate) promised_until: Instant,
    /// The last term that its primary gave up.
    pub(crate) released: Term,
    /// The term that a person told this member to end by force.
    pub(crate) forced: Option<Term>,
    pub(crate) lease: Option<Lease>,
    /// When `lease` was first seen at its revision.
    pub(crate) lease_seen: Instant,
    /// When the Lease last showed a term that this member had not heard of.
    pub(crate) term_seen: Instant,
    pub(crate) call_pending: bool,
    pub(crate) last_call_failed: bool,
    pub(crate) outputs: Vec<Output>,
}

impl Context {
    pub(crate) fn new(now: Instant, me: MemberId, memory: Memory, settings: Settings) -> Self {
        Self {
            me,
            // The process before this one may have promised just before it ended.
            promised_until: now + memory.promise.max(settings.lease_duration),
            settings,
            census: Census::default(),
            profile: Profile::default(),
            progress: Progress::default(),
            memory,
            started: now,
            has_seen_primary: false,
            released: Term::default(),
            forced: None,
            lease: None,
            lease_seen: now,
            term_seen: Instant::ZERO,
            call_pending: false,
            last_call_failed: false,
            outputs: Vec::new(),
        }
    }

    pub(crate) fn promise(&mut self, now: Instant, duration: Duration) {
        self.has_seen_primary = true;
        self.promised_until = self.promised_until.max(now + duration);
        let outlasts_older_promises = self.promised_until == now + duration;
        self.memory.promise =
            if outlasts_older_promises { duration } else { self.memory.promise.max(duration) };
    }

    /// Voids every promise, because the primary of the current term has stopped for good.
    pub(crate) fn end_term(&mut self, now: Instant) {
        self.released = self.memory.term;
        self.promised_until = now;
    }

    pub(crate) fn observe(&mut self, now: Instant, lease: Lease) {
        if !self.lease.as_ref().is_some_and(|known| known.revision.includes(lease.revision)) {
            if lease.record.term > self.memory.term {
                self.term_seen = now;
            }
            self.learn_term(lease.record.term);
            self.lease = Some(lease);
            self.lease_seen = now;
        }
    }

    pub(crate) fn learn_term(&mut self, term: Term) {
        self.memory.term = self.memory.term.max(term);
    }

    pub(crate) fn record(&self) -> Option<&Record> {
        self.lease.as_ref().map(|lease| &lease.record)
    }

    pub(crate) fn call(&mut self, call: Call) {
        self.call_pending = true;
        self.outputs.push(Output::Call(call));
    }

    pub(crate) fn send(&mut self, to: MemberId, message: Message) {
        self.outputs.push(Output::Send(to, message));
    }

    pub(crate) fn broadcast(&mut self, message: Message) {
        self.outputs.push(Output::Broadcast(message));
    }
}
