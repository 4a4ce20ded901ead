//! Writes to the Lease, the pods and the status. None is made when nothing has changed.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::events::Recorder;
use kube::runtime::reflector::ObjectRef;
use kube::{Resource, ResourceExt};
use serde_json::json;
use tracing::warn;
use understudy_crds::ReplicationGroup;
use understudy_crds::lease::{Finding, LeaseRecord, RecordError, Report, Seat};
use understudy_crds::names::{ROLE_LABEL, object_name};
use understudy_crds::status::{GroupStatus, Role};

use super::objects::metadata;
use super::observe::{Observed, has_started, is_injected, uid};
use super::{Error, Pass, status};
use crate::readiness;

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
            if !self.is_ours(&lease.metadata) {
                return Err(Error::NameTaken(format!("Lease {name}")));
            }
            match LeaseRecord::read(&lease) {
                Ok(record) if self.is_adopted(&lease.metadata) => return Ok((lease, record)),
                // The members of an earlier group of this name may be using it still.
                Ok(record) => {
                    let owners = metadata(self.group, &name).owner_references;
                    let patch =
                        json!({"metadata": {"uid": lease.uid(), "ownerReferences": owners}});
                    let params = PatchParams::default();
                    return Ok((leases.patch(&name, &params, &Patch::Merge(patch)).await?, record));
                }
                Err(newer @ RecordError::Newer(_)) => return Err(Error::NewerLease(newer)),
                Err(error) => {
                    warn!(lease = name, %error, "replacing the Lease");
                    if let RecordError::Copied { term: copied } = error {
                        term = term.max(copied);
                    }
                    let (uid, resource_version) = (lease.uid(), lease.resource_version());
                    let unchanged = Preconditions { uid, resource_version };
                    leases.delete(&name, &DeleteParams::default().preconditions(unchanged)).await?;
                }
            }
        }
        // A pod gets its address only once the group's Secret exists, which comes after the Lease.
        let replacement = term > 0 || pods.iter().any(|pod| is_injected(pod) && has_started(pod));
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
