//! What the election means for the rest of the member, and for people.

use understudy_core::{Member, MemberId, Term};
use understudy_crds::lease::{Finding, Seat};
use understudy_crds::status::READY;
use understudy_crds::{Quorum, ReplicationGroupSpec, Roster};
use understudy_election::{self as election, Impasse, Position, Profile};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Outlook {
    /// The term that this member leads, even while its mandate has lapsed.
    pub(crate) leads: Option<Term>,
    pub(crate) acting: bool,
    /// Who could take over from this primary, the best first.
    pub(crate) successors: Vec<(Member, Profile)>,
    pub(crate) wants_position: bool,
    /// This member cannot store its data.
    pub(crate) impaired: bool,
    /// Whether Services and rollouts may count on this member.
    pub(crate) ready: bool,
    pub(crate) finding: Option<Finding>,
}

/// What the conductor tells the election.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Stance {
    pub(crate) position: Position,
    pub(crate) reluctant: bool,
    pub(crate) departing: bool,
    pub(crate) handing_over: bool,
}

pub(super) fn settings(spec: &ReplicationGroupSpec) -> election::Settings {
    let quorum = |quorum| match quorum {
        Quorum::Majority => election::Quorum::Majority,
        Quorum::All => election::Quorum::All,
        Quorum::One => election::Quorum::One,
    };
    election::Settings {
        lease_duration: spec.election.lease_duration.0,
        timeout: spec.election.timeout.0,
        retry: spec.election.retry.0,
        quorum: quorum(spec.election.quorum),
        startup_quorum: quorum(spec.election.startup_quorum),
        startup_timeout: spec.election.startup_timeout.map(|timeout| timeout.0),
        stateful: spec.is_stateful(),
        ..election::Settings::default()
    }
}

/// Says who the group is waiting for, and what a person can do.
pub(super) fn explain(impasse: &Impasse, group: &str, roster: &Roster, seats: &[Seat]) -> Finding {
    let name =
        |id: &MemberId| seats.iter().find(|seat| seat.id == id.0).map(|seat| seat.pod.as_str());
    let names = |ids: &std::collections::BTreeSet<_>| {
        let mut names: Vec<_> = ids.iter().filter_map(name).collect();
        names.sort_unstable();
        names
    };
    let force = format!("`kubectl understudy promote {group} POD --force`");
    let (reason, message) = match impasse {
        Impasse::NoApi => {
            ("NoApiServer", "a member cannot read or write the group's Lease: see its log".into())
        }
        Impasse::TooFewMembers { answered, needed } => {
            let (answered, pods) = (names(answered), roster.members.iter());
            let mut absent: Vec<_> = pods.map(|it| it.name.clone()).collect();
            absent.retain(|pod| !answered.contains(&pod.as_str()));
            let unborn = roster.expected.saturating_sub(roster.members.len());
            absent.extend((unborn > 0).then(|| format!("{unborn} not yet created")));
            let absent = absent.join(", ");
            (
                "WaitingForMembers",
                format!("the ballot needs {needed} members; waiting for {absent}"),
            )
        }
        Impasse::InSyncMissing { missing } => {
            let missing = names(missing).join(", ");
            let message = format!(
                "waiting for the in-sync members {missing}; if they are gone for good, run {force}"
            );
            ("WaitingForInSync", message)
        }
        Impasse::NoCandidate => {
            let message = format!(
                "the members that have the data are terminating, have priority 0, or cannot reach \
                 their disk or the API server: mend one, or run {force}"
            );
            ("NoCandidate", message)
        }
        Impasse::DifferentData { members } => {
            let members = names(members).join(", ");
            let message = format!(
                "{members} arrived with different files: choose with {force}; the others' files \
                 are set aside"
            );
            ("DifferentData", message)
        }
    };
    Finding::new(READY, reason, message)
}
