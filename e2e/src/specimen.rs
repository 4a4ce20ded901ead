//! Runs the app in `e2e/specimen` as the group `app`, and reads the record that it keeps.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use understudy_core::Instant;

use crate::{Outcome, Site, cluster, yaml};

const WORKLOAD: &str = "
apiVersion: apps/v1
metadata: {name: app}
spec:
  selector: {matchLabels: {app: specimen}}
  template:
    metadata: {labels: {app: specimen, understudy.dev/group: app}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule,
           nodeTaintsPolicy: Honor, labelSelector: {matchLabels: {app: specimen}}}
      volumes: [{name: shared, persistentVolumeClaim: {claimName: shared}}]
      containers:
        - name: app
          image: local.test/specimen:1
          command: [/specimen]
          ports: [{name: web, containerPort: 8080}]
          volumeMounts: [{name: shared, mountPath: /shared}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
";

/// One line of the record.
#[derive(Clone, Debug)]
pub struct Entry {
    pub at: Instant,
    pub pod: String,
    pub term: u64,
    pub event: String,
}

/// Its `group`, `workload` and `container` methods merge YAML into the defaults.
pub struct Specimen {
    pub port: u16,
    directory: PathBuf,
    group: Value,
    workload: Value,
}

impl Specimen {
    pub fn deployment(site: &Site, replicas: usize) -> Self {
        let directory = cluster::state().join("shared").join(&site.namespace);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("record"), "").unwrap();
        fs::set_permissions(directory.join("record"), Permissions::from_mode(0o666)).unwrap();
        let group = yaml("ports: [{name: http, port: 8080}]");
        let specimen = Self { port: 28080, directory, group, workload: yaml(WORKLOAD) };
        specimen.workload(&format!("{{kind: Deployment, spec: {{replicas: {replicas}}}}}"))
    }

    /// Its pods start all at once.
    pub fn stateful_set(site: &Site, replicas: usize) -> Self {
        Self::deployment(site, replicas)
            .workload("{kind: StatefulSet, spec: {podManagementPolicy: Parallel}}")
    }

    /// Gives each pod of a StatefulSet a claim for its state.
    pub async fn with_state_volume(self) -> Self {
        cluster::control(&["volumes", "2"]).await;
        let claim = "{metadata: {name: state}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}";
        self.group("stateVolume: state")
            .workload(&format!("spec: {{volumeClaimTemplates: [{claim}]}}"))
    }

    pub fn group(mut self, spec: &str) -> Self {
        json_patch::merge(&mut self.group, &yaml(spec));
        self
    }

    pub fn workload(mut self, changes: &str) -> Self {
        json_patch::merge(&mut self.workload, &yaml(changes));
        self
    }

    pub fn container(mut self, changes: &str) -> Self {
        json_patch::merge(
            &mut self.workload["spec"]["template"]["spec"]["containers"][0],
            &yaml(changes),
        );
        self
    }

    /// Also makes the Service `own`, as a user would have had it before.
    pub async fn apply(self, site: &Site) -> Self {
        let storage = json!({"storage": "1Gi"});
        let items = json!([
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": site.namespace}, "spec": {
                "capacity": storage, "accessModes": ["ReadWriteMany"], "hostPath": {"path": self.directory},
                "claimRef": {"namespace": site.namespace, "name": "shared"}}},
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}, "spec": {
                "storageClassName": "", "accessModes": ["ReadWriteMany"], "resources": {"requests": storage}}},
            {"apiVersion": "understudy.dev/v1alpha1", "kind": "ReplicationGroup", "metadata": {"name": "app"},
             "spec": self.group},
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "own"}, "spec": {
                "selector": {"app": "specimen"}, "ports": [{"port": 80, "targetPort": "web"}]}},
            self.workload,
        ]);
        site.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await;
        self
    }

    /// Gives or withdraws an instruction, such as `fail-promote-app-0`.
    pub fn tell(&self, instruction: &str, on: bool) {
        let path = self.directory.join(instruction);
        if on { fs::write(path, "") } else { fs::remove_file(path) }.unwrap();
    }

    pub fn record(&self) -> Vec<Entry> {
        let text = fs::read_to_string(self.directory.join("record")).unwrap();
        let entry = |line: &str| {
            let mut words = line.strip_suffix('\n')?.splitn(4, ' ');
            Some(Entry {
                at: Instant::ZERO + Duration::from_micros(words.next()?.parse().ok()?),
                pod: words.next()?.into(),
                term: words.next()?.parse().unwrap_or(0),
                event: words.next()?.trim_end().into(),
            })
        };
        text.split_inclusive('\n').filter_map(entry).collect()
    }

    /// The entries whose event starts with `prefix`.
    pub fn events(&self, prefix: &str) -> Vec<Entry> {
        self.record().into_iter().filter(|entry| entry.event.starts_with(prefix)).collect()
    }

    /// A Cold app ticks for as long as it runs, so two at once would interleave their terms.
    pub fn assert_never_ran_twice(&self) {
        let ticks = self.events("tick");
        assert!(!ticks.is_empty(), "the app never ran");
        for [before, after] in ticks.array_windows() {
            let in_order =
                after.term > before.term || (after.term, &after.pod) == (before.term, &before.pod);
            assert!(in_order, "two copies ran at once: {before:?}, then {after:?}");
        }
    }

    /// For a Hot app whose `promote` hook is the specimen's.
    pub fn assert_only_the_last_promoted_took_writes(&self) {
        let mut primary = None;
        for entry in self.record() {
            match entry.event.split(' ').next() {
                Some("promote") => primary = Some(entry.pod),
                Some("demote") => assert_eq!(primary.take(), Some(entry.pod)),
                Some("write") => assert_eq!(primary.as_ref(), Some(&entry.pod), "{entry:?}"),
                _ => {}
            }
        }
    }

    /// Every confirmed write reached the app, and no write reached it twice.
    pub fn assert_delivered_once(&self, outcome: &Outcome) {
        let mut deliveries = HashMap::<_, u32>::new();
        for entry in self.events("write ") {
            *deliveries.entry(entry.event["write ".len()..].to_owned()).or_default() += 1;
        }
        let repeated: BTreeMap<_, _> = deliveries.iter().filter(|(_, count)| **count > 1).collect();
        assert!(repeated.is_empty(), "delivered more than once: {repeated:?}");
        assert!(!outcome.confirmed.is_empty(), "no write was confirmed");
        assert!(outcome.confirmed.iter().all(|(_, id, _)| deliveries.contains_key(id)));
    }
}
