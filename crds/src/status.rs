//! What the operator says of a group.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::lease::Transition;

/// The group has a primary whose app serves.
pub const READY: &str = "Ready";
/// The group would survive the loss of the primary's node.
pub const REDUNDANT: &str = "Redundant";
/// Every file is replicated as promised, and nothing waits for a person.
pub const FILES_CURRENT: &str = "FilesCurrent";
/// Every pod has the current settings, and nothing about the pods undoes the group's promises.
pub const PODS_CURRENT: &str = "PodsCurrent";

/// The state of the group, as its members last recorded it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,

    /// The pod that leads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub primary: Option<String>,

    /// Rises with every change of primary, so it can serve as a fencing token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub term: Option<u64>,

    /// How many members are in sync, out of how many are expected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_sync: Option<String>,

    /// The group's pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<MemberStatus>,

    /// The latest changes of primary, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Transition>,

    /// Each one that is not True says why, and what to do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

impl GroupStatus {
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MemberStatus {
    /// The pod's name.
    pub name: String,
    /// Primary or Replica.
    pub role: Role,
    /// It holds everything that was acknowledged, so it may take over.
    pub in_sync: bool,
    /// The node that the pod runs on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Role {
    Primary,
    Replica,
}

impl Role {
    pub fn of(is_primary: bool) -> Self {
        if is_primary { Self::Primary } else { Self::Replica }
    }

    /// The value of the role label.
    pub fn label(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Replica => "replica",
        }
    }
}
