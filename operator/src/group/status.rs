//! Words a group's state as its status, and a change of status as Events.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::ResourceExt;
use kube::runtime::events::{Event, EventType};
use understudy_crds::ReplicationGroup;
use understudy_crds::lease::Finding;
use understudy_crds::status::{
    FILES_CURRENT, GroupStatus, MemberStatus, PODS_CURRENT, READY, REDUNDANT, Role,
};

use super::observe::{Observed, node, uid};

/// The API server's limits on an Event's note and a condition's message.
const MAX_NOTE: usize = 1024;
const MAX_MESSAGE: usize = 32 * 1024;
/// These are how every group starts, and no cause for alarm.
const ORDINARY: [&str; 6] = [
    "NoMembers",
    "Electing",
    "AppStarting",
    "PrimaryNotReady",
    "MembersOutOfSync",
    "MembersMissing",
];
const SERVING: (&str, &str, &str) = (READY, "Serving", "the primary serves");

pub(super) fn compose(
    group: &ReplicationGroup,
    observed: &Observed,
    expected: usize,
    findings: &[Finding],
    now: Timestamp,
) -> GroupStatus {
    let primary = observed.primary();
    let members: Vec<_> = (observed.pods.iter())
        .map(|pod| MemberStatus {
            name: pod.name_any(),
            role: Role::of(primary.is_some_and(|primary| uid(primary) == uid(pod))),
            in_sync: observed.is_in_sync(pod),
            node: node(pod).cloned(),
        })
        .collect();
    let conditions = [
        SERVING,
        (REDUNDANT, "InSync", "every member is in sync, on more than one node"),
        (PODS_CURRENT, "Current", "every pod has the current settings"),
    ];
    let files = (FILES_CURRENT, "Current", "every file is replicated");
    let conditions = conditions.into_iter().chain(group.spec.has_files().then_some(files));
    GroupStatus {
        observed_generation: group.metadata.generation,
        primary: primary.map(ResourceExt::name_any),
        term: Some(observed.record.term).filter(|&term| term > 0),
        in_sync: Some(format!("{}/{expected}", members.iter().filter(|it| it.in_sync).count())),
        members,
        history: observed.record.history.clone(),
        conditions: conditions.map(|it| condition(group, it, findings, now)).collect(),
    }
}

/// For a group that cannot even have its Lease. The rest stays as it was last known.
pub(super) fn obstructed(
    group: &ReplicationGroup,
    findings: &[Finding],
    now: Timestamp,
) -> GroupStatus {
    let mut status = group.status.clone().unwrap_or_default();
    status.observed_generation = group.metadata.generation;
    status.conditions.retain(|condition| condition.type_ != READY);
    status.conditions.insert(0, condition(group, SERVING, findings, now));
    status
}

fn condition(
    group: &ReplicationGroup,
    (name, reason, message): (&str, &str, &str),
    findings: &[Finding],
    now: Timestamp,
) -> Condition {
    let findings: Vec<_> = findings.iter().filter(|finding| finding.condition == name).collect();
    let (status, reason, message) = match findings.first() {
        None => ("True", reason, message.into()),
        Some(gravest) => {
            let messages: Vec<_> =
                findings.iter().map(|finding| finding.message.as_str()).collect();
            ("False", gravest.reason.as_str(), messages.join("\n"))
        }
    };
    let previous = group.status.as_ref().and_then(|status| status.condition(name));
    let since = previous.filter(|it| it.status == status).map(|it| it.last_transition_time.clone());
    Condition {
        type_: name.into(),
        status: status.into(),
        reason: reason.into(),
        message: cut(&message, MAX_MESSAGE),
        observed_generation: group.metadata.generation,
        last_transition_time: since.unwrap_or(Time(now)),
    }
}

pub(super) fn events(old: &GroupStatus, new: &GroupStatus, findings: &[Finding]) -> Vec<Event> {
    let event = |alarming, reason: &str, note: String| Event {
        type_: if alarming { EventType::Warning } else { EventType::Normal },
        reason: reason.into(),
        note: Some(cut(&note, MAX_NOTE)),
        action: "Reconcile".into(),
        secondary: None,
    };
    let mut events = Vec::new();
    for change in new.history.iter().filter(|change| Some(change.term) > old.term) {
        let note = format!("{} is the primary of term {}", change.primary, change.term);
        events.push(event(matches!(&*change.cause, "Failover" | "Forced"), &change.cause, note));
    }
    for member in &new.members {
        let was_in_sync = old.members.iter().any(|old| old.name == member.name && old.in_sync);
        match (was_in_sync, member.in_sync) {
            (false, true) => {
                events.push(event(false, "InSync", format!("{} is in sync", member.name)))
            }
            (true, false) => events.push(event(
                true,
                "OutOfSync",
                format!("{} has left the in-sync set", member.name),
            )),
            _ => {}
        }
    }
    for finding in findings.iter().filter(|finding| !ORDINARY.contains(&finding.reason.as_str())) {
        let known = old
            .condition(&finding.condition)
            .is_some_and(|it| it.message.contains(&finding.message));
        if !known {
            events.push(event(true, &finding.reason, finding.message.clone()));
        }
    }
    events
}

fn cut(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].into()
}
