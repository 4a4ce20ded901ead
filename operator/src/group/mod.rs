//! Reconciles a `ReplicationGroup`: observe, work out what should be (pure), and apply it.

mod apply;
mod cache;
mod credentials;
mod error;
mod findings;
mod members;
mod neighbours;
mod objects;
mod observe;
mod owned;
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
use understudy_crds::lease::Finding;
use understudy_crds::{Claim, ReplicationGroup, Roster};

use self::cache::Cache;
use self::error::Error;
use self::neighbours::Neighbour;
use self::objects::Desired;
use self::observe::Observed;
use self::owned::Owned;
pub(crate) use self::watch::control;
use crate::Operator;
use crate::policy::{Factors, Policies};

const RETRIES: Backoff = Backoff::doubling(Duration::from_millis(100), Duration::from_secs(30));
/// Claims and obstacles are not watched, so a group that may be waiting on one is looked at often.
const UNSETTLED_INTERVAL: Duration = Duration::from_secs(5);
/// Nor are Secrets, and a person may edit the token of exposed sessions.
const EXPOSED_INTERVAL: Duration = Duration::from_secs(30);
const SETTLED_INTERVAL: Duration = Duration::from_secs(300);

/// So that one object which cannot be parsed does not end the watch on all the others.
pub(crate) type GuardedGroup = DeserializeGuard<ReplicationGroup>;

struct Reconciler {
    operator: Arc<Operator>,
    pods: Store<Pod>,
    leases: Store<Lease>,
    /// By kind.
    owned: HashMap<String, Cache<Owned>>,
    users_services: Cache<Neighbour>,
    users_budgets: Cache<Neighbour>,
    policies: Arc<Policies>,
    factors: Factors,
    /// By namespace and name.
    memos: Mutex<HashMap<(String, String), Memo>>,
}

/// What is kept between reconciliations of a group, only to save calls.
#[derive(Default)]
struct Memo {
    failures: u32,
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
    /// Before this, an object that is missing from a cache may exist all the same.
    async fn caches_filled(&self) {
        _ = self.pods.wait_until_ready().await;
        _ = self.leases.wait_until_ready().await;
        _ = self.policies.store.wait_until_ready().await;
        self.users_services.filled().await;
        self.users_budgets.filled().await;
        for cache in self.owned.values() {
            cache.filled().await;
        }
    }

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
        let (pods, now) = (self.pods(), jiff::Timestamp::now());
        let (lease, record) = match self.ensure_lease(&pods).await {
            Ok(found) => found,
            Err(error) => {
                let findings = [error.into_finding()?];
                self.publish(status::obstructed(self.group, &findings, now), &findings).await?;
                return Ok(Action::requeue(UNSETTLED_INTERVAL));
            }
        };
        // First, because clients are being sent to a dead pod until it is done. Its failure must
        // not keep the roster from the other members.
        let mirrored = self.mirror_onto_pods(&pods, &record).await;

        let observed = self.observe(pods, &lease, record).await?;
        let roster = members::roster(self.group, &observed);
        let mut findings = self.provide(&roster, &observed).await?;
        let unsettled = observed.awaits_volume || !findings.is_empty();
        self.clear_orphaned_reports(&observed).await?;

        findings.extend(findings::all(self.group, &observed, &roster, &config.sidecar));
        let status = status::compose(self.group, &observed, roster.expected, &findings, now);
        self.publish(status, &findings).await?;
        mirrored?;

        let exposed = self.group.spec.sessions.expose;
        let settled = if exposed { EXPOSED_INTERVAL } else { SETTLED_INTERVAL };
        let settled = settled.min(config.credential_lifetime / 20);
        Ok(Action::requeue(if unsettled { UNSETTLED_INTERVAL } else { settled }))
    }

    /// Gives the group its objects, and returns the obstacles that a person must remove.
    async fn provide(&self, roster: &Roster, observed: &Observed) -> Result<Vec<Finding>, Error> {
        let mut outcomes = Vec::new();
        for name in &self.reconciler.operator.config.sidecar.pull_secrets {
            outcomes.push(self.copy_pull_secret(name).await);
        }
        let desired = objects::desired(self.group, roster, observed).into_iter();
        let (for_members, others): (Vec<_>, Vec<_>) = desired.partition(Desired::is_for_members);
        // These stop at the first obstacle, lest a token gain the rights of somebody else's Role.
        let equip_members = async {
            for object in for_members {
                self.apply(object).await?;
            }
            self.ensure_credentials(&observed.pods).await
        };
        outcomes.push(equip_members.await);
        for object in others {
            outcomes.push(self.apply(object).await);
        }
        outcomes.into_iter().filter_map(Result::err).map(Error::into_finding).collect()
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
    reconciler.caches_filled().await;
    reconciler.operator.metrics.reconciles.inc();
    let pass =
        Pass { reconciler: &reconciler, group, namespace: group.namespace().unwrap_or_default() };
    let action = tokio::time::timeout(Duration::from_secs(20), pass.run()).await;
    let action = action.map_err(|_| Error::Timeout)??;
    pass.memo(|memo| memo.failures = 0);
    Ok(action)
}

fn retry(group: Arc<GuardedGroup>, error: &Error, reconciler: Arc<Reconciler>) -> Action {
    if !error.is_overtaken() {
        warn!(namespace = group.namespace(), group = group.name_any(), %error, "cannot reconcile");
        reconciler.operator.metrics.reconcile_errors.inc();
    }
    Action::requeue(reconciler.memo(&*group, |memo| {
        memo.failures += 1;
        RETRIES.delay(memo.failures - 1)
    }))
}
