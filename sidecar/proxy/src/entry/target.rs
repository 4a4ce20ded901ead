use std::sync::Arc;

use understudy_core::{Instant, Member, MemberId, View};

use crate::balance::{Candidate, Preference, TASK, member_key};
use crate::link::{Link, others};
use crate::message::Duty;
use crate::port::PortState;
use crate::proxy::Shared;
use crate::{Destination, Policy};

/// The member that gets an attempt.
pub(super) struct Target {
    pub id: MemberId,
    pub duty: Duty,
    /// `None` if it is this member.
    pub link: Option<Arc<Link>>,
    /// Its key, if the balancer chose it.
    pub balanced: Option<u64>,
}

/// What one request asks of its target.
pub(super) struct Wish {
    pub destination: Destination,
    pub preference: Option<Preference>,
    pub work: u64,
    /// The members that have failed this request.
    pub tried: Vec<MemberId>,
    /// The workers that have just turned it away.
    pub refused: Vec<MemberId>,
}

impl Wish {
    /// With no worker the primary takes the job. With no primary either, nobody can yet.
    pub(super) fn target(
        &self,
        shared: &Shared,
        port: &PortState,
        policy: &Policy,
        view: &View,
    ) -> Option<Target> {
        let chosen = (self.destination != Destination::Primary).then(|| {
            let now = Instant::now();
            let mut balancer = port.balancer.lock();
            let candidate = |member: &Member| {
                let handicap = balancer.speeds.handicap(member.id, now);
                self.candidate(shared, policy, view, member, handicap, now)
            };
            let candidates = members(view).filter_map(candidate).collect();
            balancer.choose(candidates, policy.balancing, self.preference, &self.tried, now)
        });
        let (member, balanced) = match chosen.flatten() {
            Some(chosen) => (members(view).find(|it| it.id == chosen.id)?, Some(chosen.key)),
            None => (view.primary.as_ref()?, None),
        };
        Some(Target {
            id: member.id,
            duty: if leads(view, member) { Duty::Primary } else { Duty::Worker },
            link: (member.id != view.me.id).then(|| shared.links.to(member)),
            balanced,
        })
    }

    fn candidate(
        &self,
        shared: &Shared,
        policy: &Policy,
        view: &View,
        member: &Member,
        handicap: f64,
        now: Instant,
    ) -> Option<Candidate> {
        let (report, sent) = if member.id == view.me.id {
            (shared.app.report(0, view), 0)
        } else {
            let link = shared.links.to(member);
            (link.report(now)?, link.sent.get())
        };
        let willing = if leads(view, member) {
            self.destination == Destination::Any
        } else {
            report.worker && view.in_sync.contains(&member.id)
        };
        let more = sent + self.work + (handicap * TASK as f64) as u64;
        (willing && !self.refused.contains(&member.id)).then(|| Candidate {
            id: member.id,
            key: member_key(&member.name),
            load_factor: report.load_factor(more, policy.worker_threads),
        })
    }
}

fn leads(view: &View, member: &Member) -> bool {
    view.primary.as_ref().is_some_and(|primary| primary.id == member.id)
}

fn members(view: &View) -> impl Iterator<Item = &Member> {
    [&view.me].into_iter().chain(others(view))
}
