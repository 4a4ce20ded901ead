//! Many groups whose pods are real objects that no kubelet runs. This plays their members' part.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::serde::de::DeserializeOwned;
use kube::ResourceExt;
use kube::api::{ListParams, Patch};
use serde_json::{Value, json};
use understudy_crds::ReplicationGroup;
use understudy_crds::lease::{LeaseRecord, Seat};
use understudy_crds::names::{GROUP_LABEL, object_name};
use understudy_e2e::{Site, secs, within, yaml};

pub(crate) const MEMBERS: usize = 3;
const AT_ONCE: usize = 8;

pub(crate) struct Fleet<'a> {
    pub(crate) site: &'a Site,
    /// By the name of the group.
    pub(crate) seats: BTreeMap<String, Vec<Seat>>,
}

/// An ordinary app's pod, which is never scheduled.
pub(crate) fn pod(group: Option<&str>) -> Value {
    let mut pod = yaml(
        "{apiVersion: v1, kind: Pod, metadata: {generateName: pod-, labels: {tier: web}}, spec: {
          schedulerName: nobody,
          securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}},
          containers: [{name: app, image: local.test/app, command: [/start, --listen, ':8080'],
            ports: [{name: web, containerPort: 8080}],
            env: [{name: MODE, value: production}, {name: LOG, value: info}],
            readinessProbe: {httpGet: {path: /health, port: web}},
            resources: {requests: {cpu: 100m, memory: 128Mi}},
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}]}}",
    );
    if let Some(group) = group {
        pod["metadata"]["labels"][GROUP_LABEL] = group.into();
    }
    pod
}

pub(crate) fn typed<K: DeserializeOwned>(object: Value) -> K {
    serde_json::from_value(object).expect("it fits its type")
}

pub(crate) async fn each<T>(items: impl IntoIterator<Item = T>, work: impl AsyncFn(T)) {
    stream::iter(items).for_each_concurrent(AT_ONCE, |item| work(item)).await;
}

impl<'a> Fleet<'a> {
    /// Also returns how long the operator took to give the groups their objects and a status.
    pub(crate) async fn create(site: &'a Site, size: u64) -> (Self, Duration) {
        let seats = (0..size).map(|number| (format!("g{number}"), Vec::new())).collect();
        let (mut fleet, start) = (Self { site, seats }, Instant::now());
        each(fleet.seats.keys(), async |name| {
            let spec = json!({"ports": [{"name": "http", "port": 8080}]});
            let group = ReplicationGroup::new(name, typed(spec));
            site.api().create(&Default::default(), &group).await.unwrap();
        })
        .await;
        fleet.all_have_reason("NoMembers").await;
        let provided = start.elapsed();

        each(fleet.seats.keys(), async |name| {
            let (metadata, selector) = (json!({"name": name}), json!({GROUP_LABEL: name}));
            let mut template = pod(Some(name));
            template["metadata"]["generateName"].take();
            let spec = json!({"replicas": MEMBERS, "podManagementPolicy": "Parallel", "selector": {"matchLabels": selector}, "template": template});
            let workload: StatefulSet = typed(json!({"metadata": metadata, "spec": spec}));
            site.api().create(&Default::default(), &workload).await.unwrap();
            let spec = json!({"selector": selector, "ports": [{"port": 80, "targetPort": "web"}]});
            let service: Service = typed(json!({"metadata": {"name": format!("own-{name}")}, "spec": spec}));
            site.api().create(&Default::default(), &service).await.unwrap();
        })
        .await;
        fleet.start_members().await;
        each(fleet.seats.keys(), async |name| fleet.elect(name, 1).await).await;
        fleet.all_have_reason("Serving").await;
        (fleet, provided)
    }

    async fn start_members(&mut self) {
        let (api, members) = (self.site.api::<Pod>(), ListParams::default().labels(GROUP_LABEL));
        let pods = within(secs(1800), "the StatefulSets to create their pods", async || {
            tokio::time::sleep(secs(15)).await;
            let pods = api.list_metadata(&members).await.ok()?.items;
            (pods.len() == self.seats.len() * MEMBERS).then_some(pods)
        })
        .await;
        let ready =
            Patch::Merge(json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
        each(&pods, async |pod| {
            _ = api.patch_status(&pod.name_any(), &Default::default(), &ready).await.unwrap()
        })
        .await;
        for (id, pod) in (1..).zip(pods) {
            let seat = Seat { id, pod: pod.name_any(), pod_uid: pod.uid().unwrap(), claim: None };
            self.seats.get_mut(&pod.labels()[GROUP_LABEL]).unwrap().push(seat);
        }
    }

    pub(crate) fn primary(&self, group: &str, term: u64) -> &Seat {
        &self.seats[group][term as usize % MEMBERS]
    }

    /// Writes to the Lease what the winner of an election would.
    pub(crate) async fn elect(&self, group: &str, term: u64) {
        let (holder, in_sync) =
            (Some(self.primary(group, term).clone()), self.seats[group].clone());
        let record = LeaseRecord {
            format: LeaseRecord::FORMAT,
            term,
            holder,
            in_sync,
            ..Default::default()
        };
        let patch = json!({"metadata": {"annotations": {LeaseRecord::ANNOTATION: json!(record).to_string()}}});
        let leases = self.site.api::<Lease>();
        leases.patch(&object_name(group), &Default::default(), &Patch::Merge(patch)).await.unwrap();
    }

    async fn all_have_reason(&self, reason: &str) {
        for name in self.seats.keys() {
            self.site.condition(name, "Ready", reason).await;
        }
    }
}
