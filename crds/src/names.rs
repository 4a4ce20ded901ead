//! The labels, annotations, ports and paths that users and the programs agree on.

/// Joins a pod to a group, and marks what the operator made for that group.
pub const GROUP_LABEL: &str = "understudy.dev/group";
/// The same, but set by injection, so that Services select only pods that have a sidecar.
pub const MEMBER_LABEL: &str = "understudy.dev/member";
pub const ROLE_LABEL: &str = "understudy.dev/role";
pub const PRIORITY_ANNOTATION: &str = "understudy.dev/priority";
pub const DEFAULT_PRIORITY: u32 = 100;
/// On a pod or its node.
pub const PERFORMANCE_FACTOR_ANNOTATION: &str = "understudy.dev/performance-factor";
pub const LOG_LEVEL_ANNOTATION: &str = "understudy.dev/log-level";
/// A digest of the settings that the pod was injected with.
pub const INJECTED_ANNOTATION: &str = "understudy.dev/injected";
/// The claim that holds the pod's state.
pub const CLAIM_ANNOTATION: &str = "understudy.dev/state-claim";

pub const SIDECAR_CONTAINER: &str = "understudy";
/// The sidecar's API, on loopback.
pub const API_PORT: u16 = 7300;
/// Probes and metrics.
pub const ADMIN_PORT: u16 = 7301;
/// The two above, and those on which members talk.
pub const RESERVED_PORTS: std::ops::RangeInclusive<u16> = 7300..=7309;

/// Where the sidecar finds the group's Secret.
pub const CREDENTIALS_DIRECTORY: &str = "/var/run/secrets/understudy.dev";

/// Where the sidecar finds each of the app's volumes that it needs, by name.
pub const VOLUMES_DIRECTORY: &str = "/volumes";

/// The keys of the group's Secret.
pub mod secret {
    pub const AUTHORITIES: &str = "ca.crt";
    pub const CERTIFICATE: &str = "tls.crt";
    pub const KEY: &str = "tls.key";
    pub const API_TOKEN: &str = "token";
    /// Not in the Secret, but projected beside its keys.
    pub const API_AUTHORITY: &str = "kubernetes.crt";
}

/// The name of the group's Lease, roster, Secret, ServiceAccount, Role and budget.
pub fn object_name(group: &str) -> String {
    format!("{group}-understudy")
}

/// The name of the group's copy of one of the operator's image pull secrets.
pub fn pull_secret_name(group: &str, original: &str) -> String {
    format!("{}-{original}", object_name(group))
}
