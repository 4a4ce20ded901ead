use std::collections::BTreeMap;

use understudy_core::{Instant, MemberId, Progress, Reliance, Term};

use crate::context::Context;
use crate::follower::Follower;
use crate::leader::Leader;
use crate::{
    Answer, Call, Census, Heartbeat, Impasse, Lease, Memory, Message, Profile, Reply, Settings,
};

/// Something for the driver to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Send(MemberId, Message),
    Broadcast(Message),
    /// Must be answered, if only by a timeout, through [`Election::on_reply`].
    Call(Call),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Role {
    Follower(Follower),
    Leader(Leader),
}

/// One member's side of the election.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Election {
    cx: Context,
    role: Role,
}

/// Inputs. What is `set` takes effect at the next tick.
impl Election {
    pub fn new(now: Instant, me: MemberId, memory: Memory, settings: Settings) -> Self {
        let cx = Context::new(now, me, memory, settings);
        Self { cx, role: Role::Follower(Follower::new(now)) }
    }

    pub fn set_settings(&mut self, settings: Settings) {
        self.cx.settings = settings;
    }

    pub fn set_census(&mut self, census: Census) {
        self.cx.census = census;
    }

    pub fn set_profile(&mut self, profile: Profile) {
        self.cx.profile = profile;
    }

    pub fn set_progress(&mut self, progress: Progress) {
        self.cx.progress = progress;
    }

    /// A person's word that the primary of `term` is gone and that this member is to succeed it,
    /// in sync or not. Hearing that primary act voids it.
    pub fn set_forced(&mut self, term: Option<Term>) {
        self.cx.forced = term;
    }

    /// Has the followers report their positions, while a planned move is under way.
    pub fn set_handing_over(&mut self, handing_over: bool) {
        if let Role::Leader(leader) = &mut self.role {
            leader.handing_over = handing_over;
        }
    }

    /// Ends this member's term. Call it only once the app has stopped acting as primary.
    pub fn release(&mut self, now: Instant, successor: Option<MemberId>) {
        let Role::Leader(leader) = &self.role else { return };
        let leaving = !self.cx.profile.can_follow();
        self.cx.broadcast(Message::Release { term: leader.term, successor, leaving });
        self.cx.end_term(now);
        self.role = Role::Follower(Follower::after_release(now, &self.cx, successor));
        self.tick(now);
    }

    /// The Lease as a watch has shown it, which may be out of date.
    pub fn on_lease(&mut self, now: Instant, lease: Lease) {
        self.cx.observe(now, lease);
        self.tick(now);
    }

    pub fn on_reply(&mut self, now: Instant, reply: Reply) {
        self.cx.call_pending = false;
        self.cx.last_call_failed = reply == Reply::Unknown;
        if let Reply::Written(lease) | Reply::Current(lease) = &reply {
            self.cx.observe(now, lease.clone());
        }
        match &mut self.role {
            Role::Leader(leader) => leader.on_reply(now, &self.cx, reply),
            Role::Follower(follower) => {
                if let Some(leader) = follower.on_reply(now, &self.cx, reply) {
                    self.role = Role::Leader(leader);
                }
            }
        }
        self.tick(now);
    }

    pub fn on_message(&mut self, now: Instant, from: MemberId, message: Message) {
        let cx = &mut self.cx;
        match (message, &mut self.role) {
            (Message::Heartbeat(heartbeat), _) => self.on_heartbeat(now, from, heartbeat),
            (Message::Promise { term, sent, profile }, Role::Leader(leader)) => {
                if term == leader.term {
                    leader.on_promise(from, sent, profile);
                }
            }
            (Message::Outdated { term }, _) => cx.learn_term(term),
            (Message::Release { term, successor, leaving }, Role::Follower(follower)) => {
                if term == cx.memory.term {
                    follower.on_release(now, cx, from, successor, leaving);
                }
            }
            (Message::Ask { ballot }, _) => {
                if let Some(answer) = self.answer(now) {
                    self.cx.send(from, Message::Answer { ballot, answer });
                }
            }
            (Message::Answer { ballot, answer }, Role::Follower(follower)) => {
                follower.on_answer(from, ballot, answer);
            }
            (Message::Promise { .. } | Message::Release { .. } | Message::Answer { .. }, _) => {}
        }
        self.tick(now);
    }

    pub fn tick(&mut self, now: Instant) {
        self.step_down_if_deposed(now);
        match &mut self.role {
            Role::Leader(leader) => leader.tick(now, &mut self.cx),
            Role::Follower(follower) => follower.tick(now, &mut self.cx),
        }
    }

    fn on_heartbeat(&mut self, now: Instant, from: MemberId, heartbeat: Heartbeat) {
        if heartbeat.term < self.cx.memory.term {
            return self.cx.send(from, Message::Outdated { term: self.cx.memory.term });
        }
        if heartbeat.term <= self.cx.released {
            return;
        }
        if heartbeat.acting {
            self.cx.forced = None;
        }
        self.cx.learn_term(heartbeat.term);
        self.cx.observe(now, heartbeat.lease.clone());
        self.step_down_if_deposed(now);
        if let Role::Follower(follower) = &mut self.role {
            follower.on_heartbeat(now, &mut self.cx, from, &heartbeat);
        }
    }

    fn step_down_if_deposed(&mut self, now: Instant) {
        if self.leader().is_some_and(|leader| leader.is_deposed(now, &self.cx)) {
            self.role = Role::Follower(Follower::new(self.cx.promised_until));
        }
    }

    fn answer(&self, now: Instant) -> Option<Answer> {
        match &self.role {
            Role::Follower(follower) => follower.answer(now, &self.cx),
            Role::Leader(leader) => Some(Answer {
                term: leader.term,
                hears_primary: now < leader.mandate(),
                has_seen_primary: true,
                quiet: false,
                stands: false,
                profile: self.cx.profile,
            }),
        }
    }
}

/// Outputs.
impl Election {
    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.cx.outputs)
    }

    pub fn memory(&self) -> Memory {
        self.cx.memory
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        match &self.role {
            Role::Leader(leader) => leader.wake_at(&self.cx),
            Role::Follower(follower) => follower.wake_at(now, &self.cx),
        }
    }

    /// The term that this member leads, and the moment at which it must stop acting.
    pub fn mandate(&self) -> Option<(Term, Instant)> {
        self.leader().map(|leader| (leader.term, leader.mandate()))
    }

    pub fn primary(&self) -> Option<MemberId> {
        match &self.role {
            Role::Leader(_) => Some(self.cx.me),
            Role::Follower(follower) => follower.primary(),
        }
    }

    pub fn profile(&self) -> Profile {
        self.cx.profile
    }

    pub fn has_seen_primary(&self) -> bool {
        self.cx.has_seen_primary
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.cx.lease.as_ref()
    }

    pub fn relied(&self) -> BTreeMap<MemberId, Reliance> {
        self.leader().into_iter().flat_map(Leader::relied).collect()
    }

    /// The followers that this primary could hand over to, the best first.
    pub fn successors(&self, now: Instant) -> Vec<(MemberId, Profile)> {
        self.leader().map(|leader| leader.successors(now, &self.cx)).unwrap_or_default()
    }

    /// Why the last ballot failed, until a primary is heard of.
    pub fn impasse(&self) -> Option<&Impasse> {
        self.follower()?.impasse.as_ref()
    }

    /// A change of primary is near, so the driver should keep [`Profile::position`] fresh.
    pub fn wants_position(&self, now: Instant) -> bool {
        self.follower().is_some_and(|follower| follower.wants_position(now))
    }

    fn leader(&self) -> Option<&Leader> {
        if let Role::Leader(leader) = &self.role { Some(leader) } else { None }
    }

    fn follower(&self) -> Option<&Follower> {
        if let Role::Follower(follower) = &self.role { Some(follower) } else { None }
    }
}
