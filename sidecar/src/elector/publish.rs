//! Tells the rest of the member how the election stands.

use tracing::{info, warn};
use understudy_core::{Instant, MemberId, Term, View};
use understudy_crds::Roster;
use understudy_crds::lease::Finding;

use super::mesh::Mesh;
use super::{Elector, Outlook, outlook};

impl Elector {
    pub(super) fn publish_view(&self, now: Instant, mesh: &Mesh, roster: &Roster, saved: bool) {
        let me = &self.me.member;
        let mut peers: Vec<_> = mesh.peers().into_values().map(|it| it.member.clone()).collect();
        peers.sort_by_key(|peer| peer.id);
        let previous = self.view.borrow().clone();
        // A connection can break and be made again well within one promise.
        let primary = self.election.primary().filter(|_| saved).and_then(|id| {
            peers.iter().chain([me]).chain(&previous.primary).find(|it| it.id == id).cloned()
        });
        let is_silent = |id: &MemberId| {
            let heard = self.last_heartbeats.get(id);
            heard.is_some_and(|&heard| now - heard >= roster.spec.election.lease_duration.0 / 2)
        };
        let lapsed = match &previous.primary {
            Some(old) if primary.as_ref() != Some(old) => Some(old.id).filter(is_silent),
            _ => previous.lapsed,
        };
        let view = View {
            lapsed,
            me: me.clone(),
            term: self.election.memory().term,
            primary,
            in_sync: self.election.lease().map(|it| it.record.in_sync.clone()).unwrap_or_default(),
            relied: self.election.relied(),
            peers,
        };
        if (view.term, &view.primary, &view.in_sync)
            != (previous.term, &previous.primary, &previous.in_sync)
        {
            let primary = view.primary.as_ref().map(|primary| &*primary.name);
            info!(
                term = view.term.0,
                primary,
                in_sync = view.in_sync.len(),
                "the group has changed"
            );
        }
        if view != previous {
            self.view.send_replace(view);
        }
    }

    pub(super) fn publish_outlook(
        &self,
        now: Instant,
        mesh: &Mesh,
        roster: &Roster,
        mandate: Option<(Term, Instant)>,
        unsaved: Option<Finding>,
    ) {
        let peers = mesh.peers();
        let successors = self.election.successors(now).into_iter();
        let impasse = self.election.impasse();
        let in_sync = self.view.borrow().in_sync.contains(&self.me.member.id);
        // An ordered StatefulSet creates no more pods until this one is ready. That is no reason
        // to be ready when the primary's pod exists and merely cannot be reached.
        let holder = self.stored.as_ref().and_then(|stored| stored.record.holder.as_ref());
        let holder = holder
            .filter(|it| it.pod_uid != self.me.pod_uid && roster.member(&it.pod_uid).is_some());
        let cut_off =
            holder.is_some_and(|holder| peers.values().all(|it| it.pod_uid != holder.pod_uid));
        let awaits_others = impasse.is_some() && !self.election.has_seen_primary() && !cut_off;
        let explain = |impasse| {
            outlook::explain(
                impasse,
                &self.group,
                roster,
                &[&self.present(mesh), self.listed()].concat(),
            )
        };
        let outlook = Outlook {
            leads: mandate.map(|(term, _)| term),
            acting: mandate.is_some_and(|(_, until)| now < until),
            successors: successors
                .filter_map(|(id, it)| Some((peers.get(&id)?.member.clone(), it)))
                .collect(),
            wants_position: self.election.wants_position(now),
            impaired: self.election.profile().impaired,
            ready: in_sync || awaits_others,
            finding: unsaved.or_else(|| impasse.map(explain)),
        };
        if let Some(finding) = &outlook.finding
            && self.outlook.borrow().finding.as_ref() != Some(finding)
        {
            warn!(reason = finding.reason, "{}", finding.message);
        }
        self.outlook.send_if_modified(|last| std::mem::replace(last, outlook.clone()) != outlook);
    }
}
