//! Keeps the election's record in the group's Lease object.

use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::coordination::v1 as coordination;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use understudy_core::{MemberId, Term, digest};
use understudy_crds::lease::{LeaseRecord, Seat, Transition};
use understudy_crds::{GoDuration, Roster};
use understudy_election::{Cause, Lease, Record, Revision};

use crate::kubernetes::Kubernetes;

/// One version of the Lease object.
#[derive(Clone)]
pub(super) struct Stored {
    uid: String,
    text: String,
    pub(super) record: LeaseRecord,
}

impl Stored {
    pub(super) fn read(lease: &coordination::Lease) -> anyhow::Result<Self> {
        let record = LeaseRecord::read(lease)?;
        let text = lease.annotations()[LeaseRecord::ANNOTATION].clone();
        Ok(Self { uid: lease.uid().context("the Lease has no UID")?, text, record })
    }

    pub(super) async fn fetch(kubernetes: &Kubernetes) -> anyhow::Result<Self> {
        Self::read(&kubernetes.leases.get(&kubernetes.name).await?)
    }

    pub(super) fn revision(&self) -> Revision {
        Revision { incarnation: digest(self.uid.as_bytes()), counter: self.record.counter }
    }

    pub(super) fn for_election(&self) -> Lease {
        let LeaseRecord { term, holder, in_sync, renewal, replacement, history, .. } = &self.record;
        let cause = history.last().and_then(|last| serde_json::from_value(json!(last.cause)).ok());
        let record = Record {
            term: Term(*term),
            holder: holder.as_ref().map(|seat| MemberId(seat.id)),
            in_sync: in_sync.iter().map(|seat| MemberId(seat.id)).collect(),
            renewal: renewal.map(|renewal| renewal.0),
            replacement: *replacement,
            cause: cause.unwrap_or(Cause::Founding),
        };
        Lease { revision: self.revision(), record }
    }

    /// What to store for `record`, with the names that people and the operator need.
    pub(super) fn followed_by(
        &self,
        record: &Record,
        names: &Names,
    ) -> anyhow::Result<LeaseRecord> {
        let old = &self.record;
        let seat = |id: &MemberId| {
            let seat = names.seats.iter().chain(&old.in_sync).find(|seat| seat.id == id.0);
            seat.cloned().with_context(|| format!("member {id} has gone away"))
        };
        let holder = record.holder.as_ref().map(seat).transpose()?;
        let in_sync: Vec<_> = record.in_sync.iter().map(seat).collect::<Result<_, _>>()?;

        let mut dropped = [&old.dropped[..], &old.in_sync].concat();
        dropped.retain(|seat| {
            names.roster.member(&seat.pod_uid).is_some()
                && in_sync.iter().all(|present| present.pod_uid != seat.pod_uid)
        });
        let mut history = old.history.clone();
        if let Some(holder) = holder.as_ref().filter(|_| old.term != record.term.0) {
            history.push(Transition {
                term: record.term.0,
                primary: holder.pod.clone(),
                cause: format!("{:?}", record.cause),
                time: Time(jiff::Timestamp::now()),
                gap_milliseconds: names.gap.map(|gap| gap.as_millis() as u64),
            });
            history.drain(..history.len().saturating_sub(LeaseRecord::MAX_HISTORY));
        }
        Ok(LeaseRecord {
            format: LeaseRecord::FORMAT,
            lease_uid: Some(self.uid.clone()),
            counter: old.counter + 1,
            term: record.term.0,
            holder,
            in_sync,
            dropped,
            renewal: record.renewal.map(GoDuration),
            replacement: record.replacement,
            history,
        })
    }

    /// The compare-and-swap. It tests the record and not the object's version, so that reports and
    /// requests in other annotations never make a failover try again.
    pub(super) async fn swap(
        &self,
        kubernetes: &Kubernetes,
        record: LeaseRecord,
    ) -> anyhow::Result<Swap> {
        let path = format!("/metadata/annotations/{}", LeaseRecord::ANNOTATION.replace('/', "~1"));
        let holder = record.holder.as_ref().map(|seat| &seat.pod);
        let patch = serde_json::from_value(json!([
            {"op": "test", "path": "/metadata/uid", "value": self.uid},
            {"op": "test", "path": path, "value": self.text},
            {"op": "replace", "path": path, "value": json!(record).to_string()},
            {"op": "add", "path": "/spec", "value": {"holderIdentity": holder}},
        ]))?;
        let (params, patch) = (PatchParams::default(), Patch::<()>::Json(patch));
        match kubernetes.leases.patch(&kubernetes.name, &params, &patch).await {
            Ok(lease) => Ok(Swap::Written(Self::read(&lease)?)),
            Err(kube::Error::Api(status)) if matches!(status.code, 409 | 422) => {
                let current = Self::fetch(kubernetes).await?;
                ensure!(current.revision() != self.revision(), "refused: {}", status.message);
                Ok(Swap::Current(current))
            }
            Err(error) => Err(error.into()),
        }
    }
}

pub(super) enum Swap {
    Written(Stored),
    /// Another member wrote first, or this was only a read.
    Current(Stored),
}

/// What a write needs beyond the election's own record.
pub(super) struct Names {
    pub(super) seats: Vec<Seat>,
    pub(super) roster: std::sync::Arc<Roster>,
    /// The time since this member last heard from a primary.
    pub(super) gap: Option<Duration>,
}
