//! Reconciles `LoadBalancingPolicy`: which policy governs which port, and each one's status.
//!
//! The groups' controller puts the policies in force into each group's roster.

mod factor;
mod status;
mod verdict;

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::core::DeserializeGuard;
use kube::runtime::reflector::Store;
use tokio::sync::Notify;
use understudy_crds::ReplicationGroup;
use understudy_crds::policy::{LoadBalancingPolicy, LoadBalancingPolicySpec};

pub(crate) use self::factor::{BadFactor, Factors};

pub(crate) type GuardedPolicy = DeserializeGuard<LoadBalancingPolicy>;

pub(crate) struct Policies {
    pub(crate) store: Store<GuardedPolicy>,
    /// To be told of every change to a policy or a group.
    pub(crate) changed: Notify,
}

impl Policies {
    /// By the name of the port.
    pub(crate) fn in_force(
        &self,
        group: &ReplicationGroup,
    ) -> BTreeMap<String, LoadBalancingPolicySpec> {
        let all = self.store.state();
        let own = all.iter().filter_map(|policy| policy.0.as_ref().ok()).filter(|policy| {
            policy.namespace() == group.namespace() && policy.spec.group == group.name_any()
        });
        let by_port = verdict::judge(Some(&group.spec), own.collect()).into_iter().flat_map(
            |(policy, ports)| ports.into_iter().flatten().map(|port| (port, policy.spec.clone())),
        );
        by_port.collect()
    }
}
