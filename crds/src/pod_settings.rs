use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::files::Mount;
use crate::{Port, Standby};

/// What injection fixes for the life of a pod, and hands to its sidecar.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSettings {
    pub group: String,
    pub standby: Standby,
    pub ports: Vec<Port>,
    pub state_directory: PathBuf,
    /// The claim that `state_directory` lies on, if it outlives the pod.
    pub state_claim: Option<String>,
    /// The app's mounts, if the group has files.
    pub mounts: Vec<Mount>,
    pub grace_period: Duration,
    /// How long a terminating pod goes on taking traffic, while Services forget it.
    pub linger: Duration,
}

impl PodSettings {
    /// The sidecar's variable that holds these, as JSON.
    pub const VARIABLE: &str = "UNDERSTUDY_SETTINGS";
}
