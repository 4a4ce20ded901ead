//! Compiles the roster.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use understudy_crds::names::DEFAULT_PRIORITY;
use understudy_crds::{ReplicationGroup, Roster, RosterMember};

use super::observe::{Observed, Workload, owner, uid};
use crate::inject::priority;

pub(super) fn roster(group: &ReplicationGroup, observed: &Observed) -> Roster {
    let member = |pod: &Pod| RosterMember {
        name: pod.name_any(),
        uid: uid(pod).into(),
        ip: pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse().ok()),
        claim: observed.claims.get(uid(pod)).cloned(),
        priority: priority(pod).unwrap_or(DEFAULT_PRIORITY),
        performance_factor: observed.factors.get(uid(pod)).and_then(|it| it.as_ref().ok().copied()),
        outdated: is_outdated(pod, observed),
        terminating: pod.metadata.deletion_timestamp.is_some(),
    };
    let asked_for = observed.workloads.values().map(|workload| match workload {
        Workload::StatefulSet { replicas, .. } | Workload::ReplicaSet { replicas, .. } => replicas,
    });
    let loose = observed.pods.iter().filter(|pod| workload(pod, observed).is_none());
    Roster {
        spec: group.spec.clone(),
        expected: asked_for.sum::<usize>() + loose.count(),
        members: observed.pods.iter().map(|pod| member(pod)).collect(),
        departed: observed.departed.clone(),
        policies: observed.policies.clone(),
    }
}

fn workload<'a>(pod: &Pod, observed: &'a Observed) -> Option<&'a Workload> {
    observed.workloads.get(&owner(pod)?.uid)
}

/// Whether a rollout or a scale-down is going to remove the pod.
fn is_outdated(pod: &Pod, observed: &Observed) -> bool {
    match workload(pod, observed) {
        None => false,
        Some(Workload::ReplicaSet { revision: own, .. }) => (observed.workloads.values())
            .any(|other| matches!(other, Workload::ReplicaSet { revision, .. } if revision > own)),
        Some(Workload::StatefulSet { replicas, first_ordinal, revision }) => {
            let label = |name| pod.labels().get(name);
            let ordinal = label("apps.kubernetes.io/pod-index").and_then(|it| it.parse().ok());
            label("controller-revision-hash") != revision.as_ref()
                || ordinal.is_some_and(|ordinal: usize| ordinal >= first_ordinal + replicas)
        }
    }
}
