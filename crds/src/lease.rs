//! What a group keeps in the annotations of its Lease.
//!
//! The [`LeaseRecord`] is the group's consensus, and changes only by compare-and-swap on its own
//! text. [`Request`]s and [`Report`]s ride along without disturbing that.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Claim, GoDuration};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("the Lease's record is missing or damaged")]
    Damaged,
    #[error("the Lease was copied from another, so its record may be out of date")]
    Copied { term: u64 },
    #[error("the Lease has format {0}, which needs a newer Understudy")]
    Newer(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LeaseRecord {
    pub format: u32,
    /// The Lease that this was written to. Absent until the first claim.
    pub lease_uid: Option<String>,
    pub counter: u64,
    pub term: u64,
    pub holder: Option<Seat>,
    pub in_sync: Vec<Seat>,
    /// Pods that have dropped out of the in-sync set, which Services should not send to.
    pub dropped: Vec<Seat>,
    pub renewal: Option<GoDuration>,
    pub replacement: bool,
    pub history: Vec<Transition>,
}

/// A member, and where it was last seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Seat {
    pub id: u64,
    pub pod: String,
    pub pod_uid: String,
    pub claim: Option<Claim>,
}

impl Seat {
    /// The UID of whatever the member's data lasts as long as.
    pub fn volume(&self) -> &str {
        self.claim.as_ref().map_or(&self.pod_uid, |claim| &claim.uid)
    }
}

/// One change of primary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Transition {
    /// The term that began.
    pub term: u64,
    /// The pod that took over.
    pub primary: String,
    /// Founding, Failover, Handover or Forced.
    pub cause: String,
    /// When it took over.
    pub time: Time,
    /// How long it had then been without a primary, if it had seen the one before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap_milliseconds: Option<u64>,
}

impl LeaseRecord {
    pub const ANNOTATION: &str = "understudy.dev/record";
    pub const FORMAT: u32 = 1;
    pub const MAX_HISTORY: usize = 10;

    pub fn read(lease: &Lease) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let text = lease.annotations().get(Self::ANNOTATION).ok_or(RecordError::Damaged)?;
        let header: Header = serde_json::from_str(text).map_err(|_| RecordError::Damaged)?;
        if header.format > Self::FORMAT {
            return Err(RecordError::Newer(header.format));
        }
        let record: Self = serde_json::from_str(text).map_err(|_| RecordError::Damaged)?;
        if record.lease_uid.is_some() && record.lease_uid != lease.metadata.uid {
            return Err(RecordError::Copied { term: record.term });
        }
        Ok(record)
    }
}

/// A person's command. It names the term that it ends, so it cannot take effect twice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    pub term: u64,
    pub command: Command,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Command {
    Switchover { to: Option<String> },
    Promote { pod: String },
}

impl Request {
    pub const ANNOTATION: &str = "understudy.dev/request";

    pub fn read(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.annotations().get(Self::ANNOTATION)?).ok()
    }
}

/// What is wrong, as one member sees it. A member with nothing to say has no report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// The highest term that the member has seen.
    pub term: u64,
    pub findings: Vec<Finding>,
    /// The id of a request that it could not carry out, and why.
    pub refused: Option<(String, String)>,
}

/// A reason for one of the group's conditions to be False.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub condition: String,
    pub reason: String,
    pub message: String,
}

impl Finding {
    pub fn new(condition: &str, reason: &str, message: impl Into<String>) -> Self {
        Self { condition: condition.into(), reason: reason.into(), message: message.into() }
    }
}

impl Report {
    const PREFIX: &str = "report.understudy.dev/";

    pub fn annotation(pod_uid: &str) -> String {
        format!("{}{pod_uid}", Self::PREFIX)
    }

    /// By the UID of the pod that made each.
    pub fn read_all(lease: &Lease) -> BTreeMap<String, Self> {
        let read = |(key, text): (&String, &String)| {
            Some((key.strip_prefix(Self::PREFIX)?.into(), serde_json::from_str(text).ok()?))
        };
        lease.annotations().iter().filter_map(read).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<LeaseRecord, RecordError> {
        let mut lease = Lease::default();
        lease.metadata.uid = Some("here".into());
        lease.annotations_mut().insert(LeaseRecord::ANNOTATION.into(), text.into());
        LeaseRecord::read(&lease)
    }

    #[test]
    fn a_record_counts_only_in_the_lease_that_it_was_written_to() {
        assert_eq!(read(r#"{"format": 1, "leaseUid": "here", "term": 4}"#).unwrap().term, 4);
        let restored = read(r#"{"format": 1, "leaseUid": "backup", "term": 4}"#);
        assert_eq!(restored, Err(RecordError::Copied { term: 4 }));
    }

    #[test]
    fn a_newer_record_is_not_taken_for_a_damaged_one() {
        assert_eq!(read(r#"{"format": 2, "term": "four"}"#), Err(RecordError::Newer(2)));
        assert_eq!(read(r#"{"format": 1, "term": "four"}"#), Err(RecordError::Damaged));
        assert_eq!(read("{}"), Err(RecordError::Damaged));
    }
}
