//! Keeps each policy's Accepted condition true to the facts.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::api::PostParams;
use kube::core::DeserializeGuard;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, Client, ResourceExt};
use tokio::time::{sleep, timeout};
use tracing::warn;
use understudy_core::Backoff;
use understudy_crds::ReplicationGroup;
use understudy_crds::policy::{ACCEPTED, LoadBalancingPolicy, PolicyStatus};

use super::Policies;
use super::verdict::{Verdict, judge};

const RETRIES: Backoff = Backoff::doubling(Duration::from_millis(100), Duration::from_secs(30));
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

type Groups = Store<DeserializeGuard<ReplicationGroup>>;

impl Policies {
    /// Runs for ever. It is apart from the groups' controller, since a policy may have no group.
    pub(crate) async fn publish(&self, client: &Client, groups: &Groups) {
        _ = tokio::join!(self.store.wait_until_ready(), groups.wait_until_ready());
        let mut failures = 0;
        loop {
            let mut failed = false;
            for policy in self.with_new_status(groups) {
                failed |= !write(client, &policy).await;
            }
            failures = if failed { failures + 1 } else { 0 };
            tokio::select! {
                () = self.changed.notified() => {}
                () = sleep(RETRIES.delay(failures)), if failed => {}
            }
        }
    }

    fn with_new_status(&self, groups: &Groups) -> Vec<LoadBalancingPolicy> {
        let all = self.store.state();
        let mut by_group = BTreeMap::<_, Vec<_>>::new();
        for policy in all.iter().filter_map(|policy| policy.0.as_ref().ok()) {
            let namespace = policy.namespace().unwrap_or_default();
            by_group.entry((namespace, &policy.spec.group)).or_default().push(policy);
        }
        let verdicts = by_group.into_iter().flat_map(|((namespace, name), policies)| {
            let group = groups.get(&ObjectRef::new(name).within(&namespace));
            judge(group.as_ref().and_then(|group| Some(&group.0.as_ref().ok()?.spec)), policies)
        });
        let updated = verdicts.filter_map(|(policy, verdict)| {
            let status = Some(PolicyStatus { conditions: vec![accepted(policy, verdict)] });
            (status != policy.status).then(|| LoadBalancingPolicy { status, ..policy.clone() })
        });
        updated.collect()
    }
}

fn accepted(policy: &LoadBalancingPolicy, verdict: Verdict) -> Condition {
    let (status, reason, message) = match verdict {
        Ok(ports) => ("True", ACCEPTED, format!("in force on: {}", ports.join(", "))),
        Err(objection) => ("False", objection.reason(), objection.to_string()),
    };
    let mut previous = policy.status.iter().flat_map(|status| &status.conditions);
    let since = previous.find(|it| it.status == status).map(|it| it.last_transition_time.clone());
    Condition {
        type_: ACCEPTED.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        observed_generation: policy.metadata.generation,
        last_transition_time: since.unwrap_or_else(|| Time(jiff::Timestamp::now())),
    }
}

/// Returns whether there is nothing left to do for this version of the policy.
async fn write(client: &Client, policy: &LoadBalancingPolicy) -> bool {
    let (namespace, name) = (policy.namespace().unwrap_or_default(), policy.name_any());
    let api = Api::<LoadBalancingPolicy>::namespaced(client.clone(), &namespace);
    let params = PostParams::default();
    let error = match timeout(WRITE_TIMEOUT, api.replace_status(&name, &params, policy)).await {
        Ok(Ok(_)) => return true,
        // A newer version, or the deletion, is on its way through the watch.
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => return true,
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    warn!(namespace, policy = name, error, "cannot write the policy's status");
    false
}
