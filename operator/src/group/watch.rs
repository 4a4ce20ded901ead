//! What the controller watches, and which groups each change wakes.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus};
use kube::core::{NamespaceResourceScope, ObjectMeta};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{Controller, WatchStreamExt, controller, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use understudy_crds::names::{GROUP_LABEL, MEMBER_LABEL};
use understudy_crds::watching::persistently;

use super::cache::{Cache, Change};
use super::neighbours::Neighbour;
use super::owned::Owned;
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
    let users = format!("!{MEMBER_LABEL}");
    let (users_services, service_changes) =
        Cache::watch(scoped(client, &scope), &users, Neighbour::service);
    let (users_budgets, budget_changes) =
        Cache::watch(scoped(client, &scope), &users, Neighbour::budget);
    let members = pods.clone();
    let neighbour_changes = stream::select(service_changes, budget_changes);

    let mut wakers = vec![
        pod_changes.filter_map(async |pod| group_of(pod.meta())).boxed(),
        lease_changes.filter_map(async |lease| group_of(lease.meta())).boxed(),
        neighbour_changes.flat_map(move |change| stream::iter(concerned(&members, change))).boxed(),
    ];
    let owned = objects::kinds().map(|kind| {
        let api = match &scope {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind),
            None => Api::all_with(client.clone(), &kind),
        };
        let (cache, changes) = Cache::watch(api, MEMBER_LABEL, Owned::new);
        wakers.push(
            changes.map(|(namespace, it)| ObjectRef::new(&it.group).within(&namespace)).boxed(),
        );
        (kind.kind, cache)
    });
    let reconciler = Arc::new(Reconciler {
        operator: operator.clone(),
        pods,
        leases,
        owned: owned.into(),
        users_services,
        users_budgets,
        policies: policies.clone(),
        factors,
        memos: Default::default(),
    });
    // An edited policy may have left one group for another, so its whole namespace is woken.
    let (judge, known) = (policies.clone(), groups.clone());
    let touched = policy_changes.inspect(move |_| judge.changed.notify_one());
    let touched = stream::select(touched.map(|it| it.namespace()), factor_changes.map(|()| None));
    wakers.push(touched.flat_map(move |within| stream::iter(groups_in(&known, &within))).boxed());
    let (forgetful, known) = (reconciler.clone(), groups.clone());
    let group_changes = group_changes.inspect(move |group| {
        forgetful.policies.changed.notify_one();
        if known.get(&ObjectRef::from_obj(group)).is_none() {
            forgetful.memos().remove(&(group.namespace().unwrap_or_default(), group.name_any()));
        }
    });

    let _shown = operator.metrics.show_conditions(groups.clone());
    let controller = Controller::for_stream(group_changes.map(Ok), groups.clone())
        .reconcile_on(stream::select_all(wakers))
        .with_config(controller::Config::default().debounce(DEBOUNCE).concurrency(CONCURRENCY))
        .run(reconcile, retry, reconciler)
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
    let (store, writer) = reflector::store();
    let events =
        persistently(scoped(client, scope), watcher::Config::default().labels(label)).map(Ok);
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

fn scoped<K>(client: &Client, scope: &Option<String>) -> Api<K>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
{
    match scope {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

/// The groups whose pods a Service or budget of the user's selects, or whose name it may have.
fn concerned(
    pods: &Store<Pod>,
    (namespace, neighbour): Change<Neighbour>,
) -> Vec<ObjectRef<GuardedGroup>> {
    let selected = pods.state_filter(|pod| {
        pod.metadata.namespace.as_ref() == Some(&namespace) && neighbour.selects(pod)
    });
    let stem = neighbour.name.rsplit_once('-').map(|(stem, _)| stem);
    let named = stem
        .into_iter()
        .chain([neighbour.name.as_str()])
        .map(|name| ObjectRef::new(name).within(&namespace));
    selected.iter().filter_map(|pod| group_of(pod.meta())).chain(named).collect()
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
