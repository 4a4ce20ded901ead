//! Everything that is wrong with a group, each with its fix. The gravest comes first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use understudy_crds::lease::Finding;
use understudy_crds::names::{GROUP_LABEL, INJECTED_ANNOTATION};
use understudy_crds::status::{PODS_CURRENT, READY, REDUNDANT};
use understudy_crds::{Port, ReplicationGroup, Roster};

use super::neighbours::Neighbour;
use super::observe::{Observed, node, uid};
use crate::config::SidecarConfig;
use crate::inject::{fingerprint, grace_period, priority};
use crate::readiness::is_ready;

/// Time for Services to forget a pod, and for a short drain and stop.
const SHORTEST_GRACE: Duration = Duration::from_secs(5);
const OPEN_PORTS: &str = "allow TCP ports 7302 to 7305 between the group's pods";

pub(super) fn all(
    group: &ReplicationGroup,
    observed: &Observed,
    roster: &Roster,
    sidecar: &SidecarConfig,
) -> Vec<Finding> {
    let mut findings = Vec::from_iter(all_alone(observed, roster.expected));
    findings.extend(reported(observed));
    if !findings.iter().any(|finding| finding.condition == READY) {
        findings.extend(no_primary(group, observed));
    }
    findings.extend(not_redundant(observed, roster.expected));
    findings.extend(stale_pods(group, observed, sidecar));
    findings.extend(observed.users_services.iter().filter_map(|it| bypass(group, it)));

    // Several members often report the same thing.
    let mut seen = BTreeSet::new();
    findings.retain(|finding| seen.insert(finding.message.clone()));
    findings
}

impl Observed {
    pub(super) fn primary(&self) -> Option<&Pod> {
        let holder = self.record.holder.as_ref()?;
        self.pods.iter().find(|pod| uid(pod) == holder.pod_uid).map(|pod| &**pod)
    }

    pub(super) fn is_in_sync(&self, pod: &Pod) -> bool {
        self.record.in_sync.iter().any(|seat| seat.pod_uid == uid(pod))
    }

    fn names(&self, chosen: impl Fn(&Pod) -> bool) -> Option<String> {
        let names: Vec<_> =
            self.pods.iter().filter(|pod| chosen(pod)).map(|pod| pod.name_any()).collect();
        (!names.is_empty()).then(|| names.join(", "))
    }
}

/// Every member runs and reaches the API server, and yet each is waiting for the others.
fn all_alone(observed: &Observed, expected: usize) -> Option<Finding> {
    let waits = |pod: &Arc<Pod>| {
        let mut findings = observed.reports.get(uid(pod)).into_iter().flat_map(|it| &it.findings);
        findings.any(|finding| finding.reason == "WaitingForMembers")
    };
    (observed.pods.len() >= expected.max(2) && observed.pods.iter().all(waits)).then(|| {
        let message = format!("the members run but do not hear each other: {OPEN_PORTS}");
        Finding::new(READY, "PeersUnreachable", message)
    })
}

fn reported(observed: &Observed) -> Vec<Finding> {
    let mut findings = Vec::new();
    for pod in &observed.pods {
        let Some(report) = observed.reports.get(uid(pod)) else { continue };
        for finding in &report.findings {
            let led = observed.primary().is_some_and(is_ready);
            if finding.condition != READY {
                findings.push(finding.clone());
            } else if led && !observed.is_in_sync(pod) {
                // A live primary drops whom it cannot hear, so this is that member's trouble alone.
                let name = pod.name_any();
                let message =
                    format!("{name} cannot reach the primary: if its node is up, {OPEN_PORTS}");
                findings.push(Finding::new(REDUNDANT, "PeersUnreachable", message));
            } else if report.term >= observed.record.term {
                findings.push(finding.clone());
            }
        }
    }
    findings
}

fn no_primary(group: &ReplicationGroup, observed: &Observed) -> Option<Finding> {
    let (reason, message) = match (&observed.record.holder, observed.primary()) {
        _ if observed.pods.is_empty() => {
            let label = format!("{GROUP_LABEL}: {}", group.name_any());
            let message = format!(
                "no pod has joined: add the label `{label}` to a pod template; if that is done, \
                 `kubectl get events --field-selector reason=FailedCreate` says why its pods are refused"
            );
            ("NoMembers", message)
        }
        (None, _) => {
            ("Electing", "the members are starting and have yet to elect a primary".into())
        }
        (Some(holder), None) => {
            ("Electing", format!("{} is gone and has no successor yet", holder.pod))
        }
        (Some(holder), Some(pod)) if !is_ready(pod) => (
            "PrimaryNotReady",
            format!("the primary is not ready: see `kubectl describe pod {}`", holder.pod),
        ),
        _ => return None,
    };
    Some(Finding::new(READY, reason, message))
}

fn not_redundant(observed: &Observed, expected: usize) -> Option<Finding> {
    let staying = |pod: &Pod| pod.metadata.deletion_timestamp.is_none();
    let in_sync: Vec<_> = observed.pods.iter().filter(|pod| observed.is_in_sync(pod)).collect();
    let leaders = || in_sync.iter().filter(|pod| priority(pod) != Ok(0));
    let nodes: BTreeSet<_> = leaders().filter_map(|pod| node(pod)).collect();
    let (reason, message) = if observed.pods.is_empty() {
        ("NoMembers", "the group has no pods".into())
    } else if expected < 2 {
        ("TooFewMembers", "nobody could take over: scale the workload to two or more".into())
    } else if let Some(pods) = observed.names(|pod| staying(pod) && !observed.is_in_sync(pod)) {
        (
            "MembersOutOfSync",
            format!("not in sync: {pods}; if that lasts, see their nodes and logs"),
        )
    } else if in_sync.len() < expected {
        ("MembersMissing", "some of the workload's pods do not exist yet: see its Events".into())
    } else if leaders().count() < 2 {
        ("NoSuccessor", "every other member has priority 0: raise the priority of one".into())
    } else if nodes.len() < 2 {
        let message = "every member that may lead is on one node: add topologySpreadConstraints or \
            podAntiAffinity on kubernetes.io/hostname";
        ("MembersOnOneNode", message.into())
    } else {
        return None;
    };
    Some(Finding::new(REDUNDANT, reason, message))
}

fn stale_pods(
    group: &ReplicationGroup,
    observed: &Observed,
    sidecar: &SidecarConfig,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut find = |reason, message| findings.push(Finding::new(PODS_CURRENT, reason, message));
    if !observed.uninjected.is_empty() {
        let pods = observed.uninjected.join(", ");
        find(
            "NotInjected",
            format!("running unprotected, with no sidecar of this group: {pods}; delete them"),
        );
    }
    let current = fingerprint(&group.spec, sidecar);
    if let Some(pods) =
        observed.names(|pod| pod.annotations().get(INJECTED_ANNOTATION) != Some(&current))
    {
        find(
            "RestartNeeded",
            format!(
                "made before the group or the operator changed: {pods}; run `kubectl rollout restart`"
            ),
        );
    }
    let hasty =
        |pod: &Pod| pod.spec.as_ref().is_some_and(|spec| grace_period(spec) < SHORTEST_GRACE);
    if observed.names(hasty).is_some() {
        let least = SHORTEST_GRACE.as_secs();
        find(
            "GracePeriodTooShort",
            format!(
                "a planned move has no time to drain: set terminationGracePeriodSeconds to {least} or more"
            ),
        );
    }
    for refusal in observed.pods.iter().filter_map(|pod| priority(pod).err()) {
        find("BadPriority", refusal.to_string());
    }
    for bad in observed.factors.values().filter_map(|factor| factor.as_ref().err()) {
        find("BadPerformanceFactor", bad.to_string());
    }
    findings
}

fn bypass(group: &ReplicationGroup, service: &Neighbour) -> Option<Finding> {
    let targeted = |port: &&Port| service.numbered_ports.contains(&port.port.into());
    let port = group.spec.ports.iter().find(targeted)?;
    let fix = if service.headless {
        format!(
            "it is headless, so remove that port, and send clients to Service {}",
            group.name_any()
        )
    } else {
        format!("set its targetPort to the container port's name, or to {}", port.listen_port())
    };
    let message =
        format!("Service {} goes around the sidecar to port {}: {fix}", service.name, port.port);
    Some(Finding::new(PODS_CURRENT, "ServiceBypassesSidecar", message))
}
