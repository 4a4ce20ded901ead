use std::collections::BTreeSet;
use std::time::Duration;

use understudy_core::MemberId;

/// How many voters must have answered when a ballot times out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quorum {
    /// At least half: the Lease breaks an even split.
    Majority,
    All,
    One,
}

/// The group's configuration. Members may disagree about it for a while, and stay safe.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Settings {
    pub lease_duration: Duration,
    pub timeout: Duration,
    pub retry: Duration,
    pub quorum: Quorum,
    pub startup_quorum: Quorum,
    pub startup_timeout: Option<Duration>,
    /// The members' data outlives their pods. So the group waits for it and never starts afresh,
    /// and hears every member before it chooses a founder.
    pub stateful: bool,
    /// How long the lone primary of a stateless group may leave the Lease unrenewed.
    pub lone_duration: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            lease_duration: Duration::from_secs(2),
            timeout: Duration::from_secs(2),
            retry: Duration::from_secs(1),
            quorum: Quorum::Majority,
            startup_quorum: Quorum::Majority,
            startup_timeout: None,
            stateful: false,
            lone_duration: Duration::from_secs(15),
        }
    }
}

impl Settings {
    pub(crate) fn heartbeat_interval(&self) -> Duration {
        self.lease_duration / 10
    }
}

/// The part of a promise that a primary uses. The rest covers clock drift and pausing the app.
pub(crate) fn less_margin(promise: Duration) -> Duration {
    promise - promise / 10
}

/// What Kubernetes knows of the membership.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Census {
    /// How many members the workloads ask for, including those yet to be created.
    pub expected: usize,
    /// How many pods exist, including those on dead nodes.
    pub pods: usize,
    /// Members whose data no longer exists.
    pub departed: BTreeSet<MemberId>,
}
