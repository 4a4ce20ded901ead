use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};

use crate::ReplicationGroupSpec;
use crate::policy::LoadBalancingPolicySpec;

/// All that a sidecar needs to know from Kubernetes, in the one ConfigMap that it may read.
///
/// Sidecars outlive operator upgrades, so fields may be added but not changed. A change that old
/// sidecars cannot read goes under a new key, beside this one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Roster {
    pub spec: ReplicationGroupSpec,
    /// How many members the workloads ask for.
    pub expected: usize,
    /// By the name's length and then by name, so that `app-10` follows `app-9`.
    pub members: Vec<RosterMember>,
    /// The volumes of in-sync members that are known to exist no more.
    pub departed: BTreeSet<String>,
    /// The policies in force, by the name of the port.
    pub policies: BTreeMap<String, LoadBalancingPolicySpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RosterMember {
    pub name: String,
    pub uid: String,
    pub ip: Option<IpAddr>,
    /// The claim that holds its state, if that outlives the pod.
    pub claim: Option<Claim>,
    pub priority: u32,
    pub performance_factor: Option<f64>,
    /// A rollout is going to replace it.
    pub outdated: bool,
    pub terminating: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub name: String,
    pub uid: String,
}

impl Roster {
    pub const KEY: &str = "roster.v1.json";

    pub fn read(object: &ConfigMap) -> Option<Self> {
        serde_json::from_str(object.data.as_ref()?.get(Self::KEY)?).ok()
    }

    pub fn member(&self, pod_uid: &str) -> Option<&RosterMember> {
        self.members.iter().find(|member| member.uid == pod_uid)
    }
}
