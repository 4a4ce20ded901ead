//! What the controller watches, and which groups each change wakes.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus};
use kube::core::{
    ApiResource, DynamicObject, NamespaceResourceScope, ObjectMeta, PartialObjectMeta,
};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{Controller, WatchStreamExt, controller, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use understudy_crds::names::GROUP_LABEL;
use understudy_crds::watching::persistently;

use super::apply::is_ours;
use super::{GuardedGroup, Reconciler, objects, reconcile, retry};
use crate::Operator;
use crate::policy::{Factors, GuardedPolicy, Policies};

/// Gathers the burst of changes that one event in a group causes.
const DEBOUNCE: Duration = Duration::from_millis(5);
const CONCURRENCY: u16 = 16;

/// Reconciles the groups of one namespace, or of all, for ever.
pub(crate) async fn control(operator: Arc<Operator>, scope: Option<String>) {
    let client = &operator.client;
    let (groups, group_changes) = cache::<GuardedGroup>(client, &scope, "", |group| {
        group.meta_mut().managed_fields = None;
    });
    let (pods, pod_changes) = cache(client, &scope, GROUP_LABEL, slim);
    let (leases, lease_changes) = cache::<Lease>(client, &scope, GROUP_LABEL, |lease| {
        lease.metadata.managed_fields = None;
    });
    let (store, policy_changes) = cache::<GuardedPolicy>(client, &scope, "", |policy| {
        policy.meta_mut().managed_fields = None;
    });
    let policies = Arc::new(Policies { store, changed: Default::default() });
    let (factors, factor_changes) = Factors::watch(client);
    let reconciler = Arc::new(Reconciler {
        operator: operator.clone(),
        pods,
        leases,
        policies: policies.clone(),
        factors,
        memos: Default::default(),
    });

    let mut wakers = vec![
        pod_changes.filter_map(async |pod| group_of(pod.meta())).boxed(),
        lease_changes.filter_map(async |lease| group_of(lease.meta())).boxed(),
    ];
    // An edited policy may have left one group for another, so its whole namespace is woken.
    let (judge, known) = (policies.clone(), groups.clone());
    let touched = policy_changes.inspect(move |_| judge.changed.notify_one());
    let touched = stream::select(touched.map(|it| it.namespace()), factor_changes.map(|()| None));
    wakers.push(touched.flat_map(move |within| stream::iter(groups_in(&known, &within))).boxed());
    for kind in objects::kinds() {
        wakers.push(watch_objects(&reconciler, &groups, &scope, kind));
    }
    let (forgetful, known) = (reconciler.clone(), groups.clone());
    let group_changes = group_changes.inspect(move |group| {
        forgetful.policies.changed.notify_one();
        if known.get(&ObjectRef::from_obj(group)).is_none() {
            forgetful.memos().remove(&(group.namespace().unwrap_or_default(), group.name_any()));
        }
    });

    let reconcile_when_cached = |group, reconciler: Arc<Reconciler>| async move {
        _ = tokio::join!(reconciler.pods.wait_until_ready(), reconciler.leases.wait_until_ready());
        _ = reconciler.policies.store.wait_until_ready().await;
        reconcile(group, reconciler).await
    };
    let controller = Controller::for_stream(group_changes.map(Ok), groups.clone())
        .reconcile_on(stream::select_all(wakers))
        .with_config(controller::Config::default().debounce(DEBOUNCE).concurrency(CONCURRENCY))
        .run(reconcile_when_cached, retry, reconciler)
        .for_each(async |_| {});
    tokio::join!(controller, policies.publish(client, &groups));
}

/// The groups of one namespace, or of all.
fn groups_in(
    groups: &Store<GuardedGroup>,
    namespace: &Option<String>,
) -> Vec<ObjectRef<GuardedGroup>> {
    (groups.state().iter())
        .filter(|group| namespace.is_none() || group.meta().namespace == *namespace)
        .map(|group| ObjectRef::from_obj(&**group))
        .collect()
}

/// A cache of the objects with `label`, and the stream of changes that keeps it filled.
fn cache<K>(
    client: &Client,
    scope: &Option<String>,
    label: &str,
    trim: fn(&mut K),
) -> (Store<K>, impl Stream<Item = K> + Send + use<K>)
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    K: Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let api = match scope {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let (store, writer) = reflector::store();
    let events = persistently(api, watcher::Config::default().labels(label)).map(Ok);
    // A list fills the cache only at its end, so its objects must not wake anything before then.
    let cached = store.clone();
    let changes = events.modify(trim).reflect(writer).flat_map(move |event| {
        stream::iter(match event {
            Ok(watcher::Event::Apply(object) | watcher::Event::Delete(object)) => vec![object],
            Ok(watcher::Event::InitDone) => cached.state().iter().map(|it| K::clone(it)).collect(),
            _ => Vec::new(),
        })
    });
    (store, changes)
}

/// Wakes a group when an object of its own has been tampered with, or when the user's Services or
/// budgets in its namespace change. Nothing is cached.
fn watch_objects(
    reconciler: &Arc<Reconciler>,
    groups: &Store<GuardedGroup>,
    scope: &Option<String>,
    kind: ApiResource,
) -> BoxStream<'static, ObjectRef<GuardedGroup>> {
    let client = reconciler.operator.client.clone();
    let api: Api<PartialObjectMeta<DynamicObject>> = match scope {
        Some(namespace) => Api::namespaced_with(client, namespace, &kind),
        None => Api::all_with(client, &kind),
    };
    let users_too = matches!(kind.kind.as_str(), "Service" | "PodDisruptionBudget");
    let config = watcher::Config::default().labels(if users_too { "" } else { GROUP_LABEL });
    let (reconciler, groups) = (reconciler.clone(), groups.clone());
    let woken = move |event| {
        let (object, deleted) = match event {
            watcher::Event::Apply(object) | watcher::Event::InitApply(object) => (object, false),
            watcher::Event::Delete(object) => (object, true),
            _ => return Vec::new(),
        };
        let PartialObjectMeta::<DynamicObject> { metadata, .. } = object;
        match group_of(&metadata).filter(|_| is_ours(&metadata)) {
            Some(group) if reconciler.notice(&group, &kind.kind, &metadata, deleted) => vec![group],
            Some(_) => Vec::new(),
            None => groups_in(&groups, &metadata.namespace),
        }
    };
    persistently(api, config).map(woken).flat_map(stream::iter).boxed()
}

fn group_of(object: &ObjectMeta) -> Option<ObjectRef<GuardedGroup>> {
    let name = object.labels.as_ref()?.get(GROUP_LABEL)?;
    Some(ObjectRef::new(name).within(object.namespace.as_ref()?))
}

/// Keeps only what reconciling reads, since pods are most of the operator's memory.
fn slim(pod: &mut Pod) {
    pod.metadata.managed_fields = None;
    pod.annotations_mut().retain(|key, _| key.starts_with("understudy.dev/"));
    pod.spec = pod.spec.take().map(|spec| PodSpec {
        node_name: spec.node_name,
        termination_grace_period_seconds: spec.termination_grace_period_seconds,
        ..PodSpec::default()
    });
    pod.status = pod.status.take().map(|mut status| {
        status.conditions.iter_mut().for_each(|all| all.retain(|it| it.type_.ends_with("Ready")));
        let PodStatus { phase, pod_ip, conditions, .. } = status;
        PodStatus { phase, pod_ip, conditions, ..PodStatus::default() }
    });
}
