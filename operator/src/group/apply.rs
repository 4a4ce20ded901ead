//! The writes of a reconciliation. None is made when nothing has changed.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::ObjectMeta;
use kube::runtime::events::Recorder;
use kube::runtime::reflector::ObjectRef;
use kube::{Resource, ResourceExt};
use serde_json::json;
use tracing::warn;
use understudy_core::digest;
use understudy_crds::ReplicationGroup;
use understudy_crds::lease::{Finding, LeaseRecord, RecordError, Report, Seat};
use understudy_crds::names::{ROLE_LABEL, object_name};
use understudy_crds::status::{GroupStatus, Role};

use super::objects::{Desired, metadata};
use super::observe::{Observed, is_injected, uid};
use super::{Error, GuardedGroup, Memo, Pass, Reconciler, status};
use crate::readiness;

/// What was last written to an object, and the version that came of it.
#[derive(Clone, PartialEq)]
pub(super) struct Applied {
    content: u64,
    version: Option<String>,
}

/// A kind with a generation changes it only with its spec, which spares us its status updates.
fn version(object: &ObjectMeta) -> Option<String> {
    object.generation.map(|it| it.to_string()).or_else(|| object.resource_version.clone())
}

pub(super) fn is_ours(object: &ObjectMeta) -> bool {
    object.owner_references.iter().flatten().any(|it| it.kind == ReplicationGroup::kind(&()))
}

impl Reconciler {
    /// Whether the object is no longer as we left it. If so, it will be applied again.
    pub(super) fn notice(
        &self,
        group: &ObjectRef<GuardedGroup>,
        kind: &str,
        object: &ObjectMeta,
        deleted: bool,
    ) -> bool {
        let mut memos = self.memos();
        let group = (group.namespace.clone().unwrap_or_default(), group.name.clone());
        let Some(Memo { applied, .. }) = memos.get_mut(&group) else { return false };
        let key = (kind.to_owned(), object.name.clone().unwrap_or_default());
        let changed = deleted || applied.get(&key).is_some_and(|it| it.version != version(object));
        if changed {
            applied.remove(&key);
        }
        changed
    }
}

impl Pass<'_> {
    pub(super) async fn ensure_lease(
        &self,
        pods: &[Arc<Pod>],
    ) -> Result<(Lease, LeaseRecord), Error> {
        let (leases, name) = (self.api::<Lease>(), object_name(&self.group.name_any()));
        let mut term = self.group.status.as_ref().and_then(|status| status.term).unwrap_or(0);
        let cached = self.reconciler.leases.get(&ObjectRef::new(&name).within(&self.namespace));
        let found = match cached {
            Some(lease) => Some(Lease::clone(&lease)),
            None => leases.get_opt(&name).await?,
        };
        if let Some(lease) = found {
            match LeaseRecord::read(&lease) {
                Ok(record) => return Ok((lease, record)),
                Err(newer @ RecordError::Newer(_)) => return Err(newer.into()),
                Err(foreign) if !is_ours(&lease.metadata) && foreign == RecordError::Damaged => {
                    return Err(foreign.into());
                }
                Err(error) => {
                    warn!(lease = name, %error, "replacing the Lease");
                    if let RecordError::Copied { term: copied } = error {
                        term = term.max(copied);
                    }
                    leases.delete(&name, &only(&lease.metadata)).await?;
                }
            }
        }
        // A pod gets its address only once the group's Secret exists, which comes after the Lease.
        let has_run = |pod: &Arc<Pod>| {
            is_injected(pod) && pod.status.as_ref().is_some_and(|status| status.pod_ip.is_some())
        };
        let replacement = term > 0 || pods.iter().any(has_run);
        let record =
            LeaseRecord { format: LeaseRecord::FORMAT, term, replacement, ..Default::default() };
        let mut lease = Lease { metadata: metadata(self.group, &name), spec: None };
        lease.annotations_mut().insert(LeaseRecord::ANNOTATION.into(), json!(record).to_string());
        Ok((leases.create(&PostParams::default(), &lease).await?, record))
    }

    /// Makes the pods' role labels and readiness say what the Lease says.
    pub(super) async fn mirror_onto_pods(
        &self,
        pods: &[Arc<Pod>],
        record: &LeaseRecord,
    ) -> kube::Result<()> {
        let api = self.api::<Pod>();
        let mirror = async |pod: &Arc<Pod>| {
            let among = |seats: &[Seat]| seats.iter().any(|seat| seat.pod_uid == uid(pod));
            if among(&record.dropped) && readiness::is_ready(pod) {
                readiness::mark_unready(&api, pod).await?;
            } else if among(&record.in_sync) && readiness::is_marked(pod) {
                readiness::unmark(&api, pod).await?;
            }
            let role = Role::of(among(record.holder.as_slice())).label();
            if record.holder.is_some() && pod.labels().get(ROLE_LABEL).is_none_or(|it| it != role) {
                let patch = json!({"metadata": {"uid": uid(pod), "labels": {ROLE_LABEL: role}}});
                api.patch_metadata(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch))
                    .await?;
            }
            Ok(())
        };
        let members = pods.iter().filter(|pod| is_injected(pod));
        let mirrors: Vec<_> = members.map(mirror).collect();
        futures::future::join_all(mirrors).await.into_iter().collect()
    }

    /// Returns the objects that the group cannot do without, but whose names somebody else has.
    pub(super) async fn apply_objects(&self, desired: Vec<Desired>) -> kube::Result<Vec<String>> {
        let mut conflicts = Vec::new();
        for Desired { kind, object, wanted } in desired {
            let (api, name) = (self.dynamic_api(&kind), object.name_any());
            let key = (kind.kind.clone(), name.clone());
            let content = digest(json!([&object, wanted]).to_string().as_bytes());
            let last = self.memo(|memo| memo.applied.get(&key).cloned());
            if last.as_ref().is_some_and(|last| last.content == content) {
                continue;
            }
            let known_ours = wanted && last.is_some_and(|last| last.version.is_some());
            let existing = if known_ours { None } else { api.get_opt(&name).await? };
            let version = match existing {
                // A Service of the user's with the group's name stands in for ours.
                Some(foreign) if !is_ours(&foreign.metadata) => {
                    conflicts
                        .extend((kind.kind != "Service").then(|| format!("{} {name}", kind.kind)));
                    continue;
                }
                _ if wanted => {
                    let params = PatchParams::apply("understudy").force();
                    version(&api.patch(&name, &params, &Patch::Apply(&object)).await?.metadata)
                }
                Some(unwanted) => {
                    api.delete(&name, &only(&unwanted.metadata)).await.map(|_| None)?
                }
                None => None,
            };
            self.memo(|memo| memo.applied.insert(key, Applied { content, version }));
        }
        Ok(conflicts)
    }

    pub(super) async fn clear_orphaned_reports(&self, observed: &Observed) -> kube::Result<()> {
        for pod_uid in observed.reports.keys() {
            if !observed.pods.iter().any(|pod| uid(pod) == pod_uid) {
                let patch =
                    json!({"metadata": {"annotations": {Report::annotation(pod_uid): null}}});
                let name = object_name(&self.group.name_any());
                self.api::<Lease>()
                    .patch(&name, &PatchParams::default(), &Patch::Merge(patch))
                    .await?;
            }
        }
        Ok(())
    }

    /// The write names the version that was read, so each Event follows exactly one real change.
    pub(super) async fn publish(&self, new: GroupStatus, findings: &[Finding]) -> kube::Result<()> {
        let old = self.group.status.clone().unwrap_or_default();
        if old == new {
            return Ok(());
        }
        let events = status::events(&old, &new, findings);
        let group = ReplicationGroup { status: Some(new), ..self.group.clone() };
        self.api().replace_status(&group.name_any(), &PostParams::default(), &group).await?;
        for event in events {
            // A recorder of its own, since a shared one folds Events that differ only in their text.
            let recorder =
                Recorder::new(self.reconciler.operator.client.clone(), "understudy".into());
            recorder.publish(&event, &group.object_ref(&())).await?;
        }
        Ok(())
    }
}

pub(super) fn only(object: &ObjectMeta) -> DeleteParams {
    let (uid, resource_version) = (object.uid.clone(), object.resource_version.clone());
    DeleteParams::default().preconditions(Preconditions { uid, resource_version })
}
