//! Reconciles a `ReplicationGroup`: observe, work out what should be (pure), and apply it.

mod apply;
mod credentials;
mod findings;
mod members;
mod objects;
mod observe;
mod sessions;
mod status;
mod watch;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::core::{DeserializeGuard, NamespaceResourceScope};
use kube::runtime::controller::Action;
use kube::runtime::reflector::Store;
use kube::{Api, Resource, ResourceExt};
use tracing::warn;
use understudy_core::Backoff;
use understudy_crds::{Claim, ReplicationGroup};

pub(crate) use self::watch::control;
use crate::Operator;
use crate::policy::{Factors, Policies};

const RETRIES: Backoff = Backoff::doubling(Duration::from_millis(100), Duration::from_secs(30));
/// Claims and workloads are not watched, so a group that may be waiting for one is looked at often.
const UNSETTLED_INTERVAL: Duration = Duration::from_secs(5);
const SETTLED_INTERVAL: Duration = Duration::from_secs(300);

/// So that one object which cannot be parsed does not end the watch on all the others.
type GuardedGroup = DeserializeGuard<ReplicationGroup>;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Api(#[from] kube::Error),
    #[error(transparent)]
    Credentials(#[from] understudy_peer::CredentialsError),
    #[error(transparent)]
    Lease(#[from] understudy_crds::lease::RecordError),
    #[error("the API server did not answer in time")]
    Timeout,
}

struct Reconciler {
    operator: Arc<Operator>,
    pods: Store<Pod>,
    leases: Store<Lease>,
    policies: Arc<Policies>,
    factors: Factors,
    /// By namespace and name.
    memos: Mutex<HashMap<(String, String), Memo>>,
}

/// What is kept between reconciliations of a group, only to save calls.
#[derive(Default)]
struct Memo {
    failures: u32,
    /// By kind and name.
    applied: HashMap<(String, String), apply::Applied>,
    /// By the UID of the pod that mounts each.
    claims: HashMap<String, Claim>,
}

/// One reconciliation of one group.
struct Pass<'a> {
    reconciler: &'a Reconciler,
    group: &'a ReplicationGroup,
    namespace: String,
}

impl Reconciler {
    fn memos(&self) -> MutexGuard<'_, HashMap<(String, String), Memo>> {
        self.memos.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn memo<T>(&self, group: &impl Resource, with: impl FnOnce(&mut Memo) -> T) -> T {
        let key = (group.namespace().unwrap_or_default(), group.name_any());
        with(self.memos().entry(key).or_default())
    }
}

impl Pass<'_> {
    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.reconciler.operator.client.clone(), &self.namespace)
    }

    fn memo<T>(&self, with: impl FnOnce(&mut Memo) -> T) -> T {
        self.reconciler.memo(self.group, with)
    }

    async fn run(&self) -> Result<Action, Error> {
        let config = &self.reconciler.operator.config;
        let pods = self.pods();
        let (lease, record) = self.ensure_lease(&pods).await?;
        // First, because clients are being sent to a dead pod until it is done. Its failure must
        // not keep the roster from the other members.
        let mirrored = self.mirror_onto_pods(&pods, &record).await;

        let observed = self.observe(pods, &lease, record).await?;
        let roster = members::roster(self.group, &observed);
        let mut conflicts =
            self.apply_objects(objects::desired(self.group, &roster, &observed)).await?;
        if conflicts.is_empty() {
            conflicts.extend(self.ensure_credentials().await?);
        }
        self.clear_orphaned_reports(&observed).await?;

        let findings = findings::all(self.group, &observed, &roster, &conflicts, &config.sidecar);
        let now = jiff::Timestamp::now();
        let status = status::compose(self.group, &observed, roster.expected, &findings, now);
        self.publish(status, &findings).await?;
        mirrored?;

        let settled = SETTLED_INTERVAL.min(config.credential_lifetime / 20);
        Ok(Action::requeue(if observed.awaits_volume { UNSETTLED_INTERVAL } else { settled }))
    }
}

async fn reconcile(
    guarded: Arc<GuardedGroup>,
    reconciler: Arc<Reconciler>,
) -> Result<Action, Error> {
    let group = match &guarded.0 {
        Ok(group) if group.metadata.deletion_timestamp.is_none() => group,
        Ok(_) => return Ok(Action::await_change()),
        Err(invalid) => {
            warn!(group = guarded.name_any(), error = invalid.error, "cannot read the group");
            return Ok(Action::await_change());
        }
    };
    reconciler.operator.metrics.reconciles.inc();
    let pass =
        Pass { reconciler: &reconciler, group, namespace: group.namespace().unwrap_or_default() };
    let action = tokio::time::timeout(Duration::from_secs(20), pass.run()).await;
    let action = action.map_err(|_| Error::Timeout)??;
    pass.memo(|memo| memo.failures = 0);
    Ok(action)
}

fn retry(group: Arc<GuardedGroup>, error: &Error, reconciler: Arc<Reconciler>) -> Action {
    // A conflict only means that a newer version is on its way through the watch.
    if !matches!(error, Error::Api(kube::Error::Api(status)) if status.code == 409) {
        warn!(namespace = group.namespace(), group = group.name_any(), %error, "cannot reconcile");
        reconciler.operator.metrics.reconcile_errors.inc();
    }
    Action::requeue(reconciler.memo(&*group, |memo| {
        memo.failures += 1;
        RETRIES.delay(memo.failures - 1)
    }))
}
