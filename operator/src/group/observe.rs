//! Reads all that a reconciliation decides on.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::{ApiResource, DynamicObject};
use kube::{Api, ResourceExt};
use understudy_crds::Claim;
use understudy_crds::lease::{LeaseRecord, Report, Seat};
use understudy_crds::names::{CLAIM_ANNOTATION, GROUP_LABEL, MEMBER_LABEL};
use understudy_crds::policy::LoadBalancingPolicySpec;

use super::cache::Cache;
use super::neighbours::Neighbour;
use super::{Error, Pass};
use crate::policy::BadFactor;

#[derive(Default)]
pub(super) struct Observed {
    /// The pods that have a sidecar and have not ended, by name.
    pub(super) pods: Vec<Arc<Pod>>,
    /// The names of pods that were labelled after they had been created.
    pub(super) uninjected: Vec<String>,
    pub(super) record: LeaseRecord,
    /// By pod UID.
    pub(super) reports: BTreeMap<String, Report>,
    /// By pod UID.
    pub(super) claims: HashMap<String, Claim>,
    /// By their own UID.
    pub(super) workloads: HashMap<String, Workload>,
    pub(super) departed: BTreeSet<String>,
    /// A claim that matters is missing, or has no pod and may be about to go.
    pub(super) awaits_volume: bool,
    /// Those that select one of `pods`.
    pub(super) users_services: Vec<Arc<Neighbour>>,
    pub(super) users_budgets: Vec<Arc<Neighbour>>,
    /// By the name of the port.
    pub(super) policies: BTreeMap<String, LoadBalancingPolicySpec>,
    /// By pod UID.
    pub(super) factors: BTreeMap<String, Result<f64, BadFactor>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Workload {
    StatefulSet { replicas: usize, first_ordinal: usize, revision: Option<String> },
    ReplicaSet { replicas: usize, revision: u64 },
}

pub(super) fn owner(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references().iter().find(|owner| owner.controller == Some(true))
}

pub(super) fn uid(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().unwrap_or_default()
}

pub(super) fn node(pod: &Pod) -> Option<&String> {
    pod.spec.as_ref()?.node_name.as_ref()
}

fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

pub(super) fn has_started(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.pod_ip.is_some())
}

pub(super) fn is_injected(pod: &Pod) -> bool {
    pod.labels().get(MEMBER_LABEL) == pod.labels().get(GROUP_LABEL)
}

impl Pass<'_> {
    pub(super) fn pods(&self) -> Vec<Arc<Pod>> {
        let mut pods = self.reconciler.pods.state_filter(|pod| {
            pod.metadata.namespace == self.group.metadata.namespace
                && pod.labels().get(GROUP_LABEL) == self.group.metadata.name.as_ref()
                && !has_ended(pod)
        });
        // By length first, so that `vault-10` comes after `vault-9`.
        pods.sort_by_cached_key(|pod| (pod.name_any().len(), pod.name_any()));
        pods
    }

    pub(super) async fn observe(
        &self,
        pods: Vec<Arc<Pod>>,
        lease: &Lease,
        record: LeaseRecord,
    ) -> Result<Observed, Error> {
        let (pods, uninjected): (Vec<_>, Vec<_>) =
            pods.into_iter().partition(|pod| is_injected(pod));
        let (claims, workloads) = tokio::try_join!(self.claims(&pods), self.workloads(&pods))?;
        let selecting = |neighbours: &Cache<Neighbour>| {
            let mut neighbours = neighbours.within(&self.namespace);
            neighbours.retain(|neighbour| pods.iter().any(|pod| neighbour.selects(pod)));
            neighbours
        };
        let users_services = selecting(&self.reconciler.users_services);
        let users_budgets = selecting(&self.reconciler.users_budgets);

        let mut awaits_volume = pods.iter().any(|pod| {
            pod.annotations().contains_key(CLAIM_ANNOTATION) && !claims.contains_key(uid(pod))
        });
        let mut departed = BTreeSet::new();
        for seat in &record.in_sync {
            let in_use = pods.iter().any(|pod| uid(pod) == seat.volume())
                || claims.values().any(|claim| claim.uid == seat.volume());
            if in_use {
                continue;
            } else if self.has_departed(seat).await? {
                departed.insert(seat.volume().to_owned());
            } else {
                awaits_volume |= !pods.is_empty();
            }
        }
        let factor = |pod: &Arc<Pod>| Some((uid(pod).into(), self.reconciler.factors.of(pod)?));
        Ok(Observed {
            policies: self.reconciler.policies.in_force(self.group),
            factors: pods.iter().filter_map(factor).collect(),
            pods,
            uninjected: uninjected.iter().map(|pod| pod.name_any()).collect(),
            record,
            reports: Report::read_all(lease),
            claims,
            workloads,
            departed,
            awaits_volume,
            users_services,
            users_budgets,
        })
    }

    /// Asks the API server, because a cache that lags would declare a new member gone.
    async fn has_departed(&self, seat: &Seat) -> kube::Result<bool> {
        Ok(match &seat.claim {
            Some(claim) => self.claim(&claim.name).await?.as_ref() != Some(claim),
            None => (self.api::<Pod>().get_opt(&seat.pod).await?)
                .is_none_or(|pod| uid(&pod) != seat.pod_uid || has_ended(&pod)),
        })
    }

    async fn claim(&self, name: &str) -> kube::Result<Option<Claim>> {
        let claim = self.api::<PersistentVolumeClaim>().get_opt(name).await?;
        Ok(claim.and_then(|claim| claim.uid()).map(|uid| Claim { name: name.into(), uid }))
    }

    /// A claim cannot be replaced once its pod has a node, so each is looked up once.
    async fn claims(&self, pods: &[Arc<Pod>]) -> kube::Result<HashMap<String, Claim>> {
        let mut claims = self.memo(|memo| memo.claims.clone());
        claims.retain(|pod_uid, _| pods.iter().any(|pod| uid(pod) == pod_uid));
        for pod in pods.iter().filter(|pod| node(pod).is_some()) {
            if let Some(name) = pod.annotations().get(CLAIM_ANNOTATION)
                && !claims.contains_key(uid(pod))
            {
                claims.extend(self.claim(name).await?.map(|claim| (uid(pod).into(), claim)));
            }
        }
        self.memo(|memo| memo.claims = claims.clone());
        Ok(claims)
    }

    async fn workloads(&self, pods: &[Arc<Pod>]) -> kube::Result<HashMap<String, Workload>> {
        let owners: HashMap<_, _> =
            pods.iter().filter_map(|pod| owner(pod)).map(|it| (&it.uid, it)).collect();
        let mut workloads = HashMap::new();
        for (uid, owner) in owners {
            let kind = match (owner.api_version.as_str(), owner.kind.as_str()) {
                ("apps/v1", "StatefulSet") => ApiResource::erase::<StatefulSet>(&()),
                ("apps/v1", "ReplicaSet") => ApiResource::erase::<ReplicaSet>(&()),
                _ => continue,
            };
            let workload = self.dynamic_api(&kind).get_opt(&owner.name).await?;
            workloads.extend(workload.map(|it| (uid.clone(), Workload::new(&owner.kind, &it))));
        }
        Ok(workloads)
    }

    pub(super) fn dynamic_api(&self, kind: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(self.reconciler.operator.client.clone(), &self.namespace, kind)
    }
}

impl Workload {
    fn new(kind: &str, object: &DynamicObject) -> Self {
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let replicas = spec["replicas"].as_u64().unwrap_or(1) as usize;
        if kind == "StatefulSet" {
            let first_ordinal = spec["ordinals"]["start"].as_u64().unwrap_or(0) as usize;
            let revision = status["updateRevision"].as_str().map(str::to_owned);
            return Self::StatefulSet { replicas, first_ordinal, revision };
        }
        let revision = object.annotations().get("deployment.kubernetes.io/revision");
        Self::ReplicaSet {
            replicas,
            revision: revision.and_then(|it| it.parse().ok()).unwrap_or(0),
        }
    }
}
