//! When a primary should give up its role, and to whom.

use std::time::Duration;

use understudy_core::{Instant, Member, Term};
use understudy_crds::lease::{Command, Request};
use understudy_supervisor::Duty;

use super::senses::Situation;
use super::temper::Temper;

/// Time for a workload to create the pod that replaces a terminating one.
const REPLACEMENT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Move {
    Requested {
        id: String,
        to: Option<String>,
    },
    /// The pod is terminating, so the move goes ahead whatever happens.
    Leaving,
    /// The app is failing, or this member cannot store its data.
    Unfit,
}

/// What a primary's decision depends on, beyond its [`Situation`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Mood {
    pub(super) temper: Temper,
    pub(super) leaving_since: Option<Instant>,
    pub(super) handing_over: bool,
    /// The id of the last request that could not be carried out, and why.
    pub(super) refused: Option<(String, String)>,
    /// A move that failed is not tried again by itself before then.
    pub(super) settle_until: Instant,
    pub(super) has_container: bool,
    /// The last term in which the app's container died while this member led.
    pub(super) lost_container_in: Option<Term>,
}

impl Mood {
    /// A new supervisor does not know that the app died in office, and would start it empty.
    pub(super) fn keeps_app_down(&self, it: &Situation) -> bool {
        self.lost_container_in == Some(it.view.term)
            && (it.outlook.leads.is_none() || it.yields_on_failure())
    }
}

impl Situation {
    pub(super) fn has_willing_successor(&self) -> bool {
        self.outlook.successors.iter().any(|(_, profile)| !profile.reluctant)
    }

    /// An app that has died in office is left down when another member should go on instead: with
    /// its own replication it may have come back empty, and a failed `promote` would fail again.
    pub(super) fn yields_on_failure(&self) -> bool {
        let hooks = super::upkeep::hooks(self);
        (hooks.replicate() && !self.outlook.successors.is_empty())
            || (hooks.promote.is_some() && self.has_willing_successor())
    }

    pub(super) fn serves_in(&self, term: Term) -> bool {
        let settled = self.app.as_ref().and_then(|app| app.settled.as_ref());
        matches!(settled, Some(Duty::Lead { term: own, .. }) if *own == term)
    }

    pub(super) fn successor(&self, wanted: Option<&str>) -> Result<Member, String> {
        let mut successors = self.outlook.successors.iter().map(|(member, _)| member);
        let found = successors.find(|member| wanted.is_none_or(|name| *member.name == *name));
        found.cloned().ok_or_else(|| match wanted {
            Some(name) => format!("{name} is not in sync, is terminating, or has priority 0"),
            None => "no other member is in sync and may lead".into(),
        })
    }
}

pub(super) fn decide(term: Term, grace: Duration, it: &Situation, mood: &Mood) -> Option<Move> {
    if let Some(since) = mood.leaving_since {
        let me = &*it.view.me.name;
        let others =
            it.roster.members.iter().any(|member| member.name != me && !member.terminating);
        let waits_until = since + if others { grace / 3 } else { REPLACEMENT.min(grace / 3) };
        return (it.has_willing_successor() || it.now >= waits_until).then_some(Move::Leaving);
    }
    if let Some(Request { id, term: ends, command: Command::Switchover { to } }) =
        Request::read(&it.lease)
        && ends == term.0
        && mood.refused.as_ref().is_none_or(|(refused, _)| *refused != id)
    {
        return Some(Move::Requested { id, to });
    }
    let unfit = match &it.app {
        _ if it.outlook.impaired => !it.outlook.successors.is_empty(),
        _ if mood.keeps_app_down(it) => true,
        Some(app) if app.fell_in == Some(term) => {
            it.yields_on_failure() || (mood.temper.strikes >= 2 && it.has_willing_successor())
        }
        Some(app) => it.serves_in(term) && !app.ready && it.has_willing_successor(),
        None => {
            mood.temper.is_reluctant(it.now)
                && (it.yields_on_failure() || it.has_willing_successor())
        }
    };
    (unfit && it.now >= mood.settle_until).then_some(Move::Unfit)
}
