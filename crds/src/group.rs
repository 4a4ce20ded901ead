use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::GoDuration;
use crate::duration::between;
use crate::files::{Acknowledge, FilesPath};
use crate::sessions::{MinInSync, Sessions};
use crate::status::GroupStatus;
use crate::validation::rule;

/// Makes the pods labelled `understudy.dev/group: <name>` one highly available app. One of them is
/// the primary; the others pass traffic to it, and take over within seconds when it dies.
#[derive(CustomResource, JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "understudy.dev",
    version = "v1alpha1",
    kind = "ReplicationGroup",
    shortname = "rg",
    category = "understudy",
    namespaced,
    status = "GroupStatus",
    doc = "Makes the pods labelled `understudy.dev/group: <name>` one highly available app.",
    printcolumn = r#"{"name": "Primary", "type": "string", "jsonPath": ".status.primary"}"#,
    printcolumn = r#"{"name": "Term", "type": "integer", "jsonPath": ".status.term"}"#,
    printcolumn = r#"{"name": "In-Sync", "type": "string", "jsonPath": ".status.inSync"}"#,
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,50}[a-z0-9])?$')")
        .message("metadata.name also names Services, so it must have at most 52 lower-case letters, digits and dashes, and start with a letter"),
    // Otherwise the group would report as redundant an app whose data is in one place.
    validation = Rule::new("self.spec.standby == 'Hot' || !has(self.spec.hooks.follow) || size(self.spec.hooks.follow) == 0")
        .message("spec.hooks.follow runs beside the app on replicas, where a Cold app does not run: set spec.standby to Hot"),
)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicationGroupSpec {
    /// Cold: the app runs on the primary only. Hot: it runs on every member.
    pub standby: Standby,

    /// The container that holds the app. By default, the pod's first.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub container: Option<String>,

    /// The image's ENTRYPOINT, followed by its CMD unless the container has `args`. Needed when the
    /// container has no `command` of its own, because admission cannot look inside an image.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub command: Vec<String>,

    /// The ports on which the app serves. Every member accepts traffic for them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    #[schemars(transform = rule(
        "self.all(a, self.exists_one(b, a.name == b.name))",
        "each port needs a name of its own",
    ))]
    #[schemars(transform = rule(
        "self.all(a, self.exists_one(b, a.port == b.port))",
        "each port number may be listed only once",
    ))]
    pub ports: Vec<Port>,

    /// How a primary is chosen and replaced.
    pub election: Election,
    /// With fewer in-sync members, the primary included, no write is acknowledged. Two keeps every
    /// acknowledged write on two volumes, and stops writes while only one member is left.
    pub min_in_sync: MinInSync,

    /// The directories that follow the primary, SQLite databases included.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    #[schemars(transform = rule(
        "self.all(a, self.exists_one(b, a.path == b.path))",
        "each path may be listed only once",
    ))]
    pub files: Vec<FilesPath>,

    /// Replicated: a reply is held until every in-sync member has the changes to `files` that were
    /// made before it. Local: it goes at once, and a failover can lose those changes.
    pub acknowledge: Acknowledge,

    /// The pod's volume on which a member keeps its identity and its log. By default, the volume
    /// of the first `files` path, else an emptyDir. With one, a group whose in-sync members are all
    /// away waits for them instead of starting afresh.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub state_volume: Option<String>,

    /// Sessions, keys and locks, which every sidecar serves.
    pub sessions: Sessions,
    /// Commands that run in the app's container, for an app that replicates its own data.
    pub hooks: Hooks,

    /// Gateways that each new primary tells who it is.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub notify: Vec<Notify>,
}

impl ReplicationGroupSpec {
    /// Whether the members' data outlives their pods.
    pub fn is_stateful(&self) -> bool {
        self.state_volume.is_some() || self.has_files()
    }

    pub fn has_files(&self) -> bool {
        !self.files.is_empty()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Standby {
    #[default]
    Cold,
    Hot,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    /// The port's name in the group's Services.
    #[schemars(length(max = 15), pattern("^[a-z]([-]?[a-z0-9])*$"))]
    pub name: String,

    /// The port on which the app listens. It must accept connections on 127.0.0.1.
    #[schemars(range(min = 1, max = 65535))]
    #[schemars(transform = rule(
        "self < 7300 || self > 7309",
        "ports 7300 to 7309 are the sidecar's; move the app to another",
    ))]
    pub port: u16,

    /// HTTP includes WebSocket, and GRPC is any HTTP/2 without TLS. Use TCP for all else, TLS too.
    #[serde(default)]
    pub protocol: Protocol,

    /// The port on which the sidecar listens in the app's place. By default, 20000 plus the last
    /// four digits of `port`. Set it only if something in the pod needs that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1024, max = 65535))]
    pub proxy_port: Option<u16>,
}

impl Port {
    /// It follows from this port alone, so that pods injected before an edit still agree on it.
    pub fn listen_port(&self) -> u16 {
        let usual = 20_000 + self.port % 10_000;
        self.proxy_port.unwrap_or(if usual == self.port { usual - 10_000 } else { usual })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Http,
    Grpc,
    Tcp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Election {
    /// The silence after which the primary is replaced.
    #[schemars(transform = between("500ms", "10m"))]
    pub lease_duration: GoDuration,

    /// How long a ballot waits for members that have not answered.
    #[schemars(transform = between("100ms", "1h"))]
    pub timeout: GoDuration,

    /// The pause after a failed ballot, during which the group is read-only.
    #[schemars(transform = between("100ms", "1h"))]
    pub retry: GoDuration,

    /// How many in-sync members must have answered when a ballot times out. Majority means at
    /// least half, and All leaves out the primary that has lapsed.
    pub quorum: Quorum,

    /// The same, but of all the members that the workload asks for, while no member has seen a
    /// primary since it started.
    pub startup_quorum: Quorum,

    /// After this long, `quorum` is enough at start-up too. By default, never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup_timeout: Option<GoDuration>,
}

impl Default for Election {
    fn default() -> Self {
        Self {
            lease_duration: GoDuration::secs(2),
            timeout: GoDuration::secs(2),
            retry: GoDuration::secs(1),
            quorum: Quorum::Majority,
            startup_quorum: Quorum::Majority,
            startup_timeout: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Quorum {
    Majority,
    All,
    One,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Hooks {
    /// Makes the running app the primary. No traffic reaches it before this has succeeded, and if
    /// it fails, the member gives up the role.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub promote: Vec<String>,

    /// Points a Hot replica at $UNDERSTUDY_PRIMARY_IP. It runs at each change of primary and after
    /// each start of the app, until it succeeds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub follow: Vec<String>,

    /// Stops the primary's app from taking writes in a planned move, so that a Hot app needs no
    /// restart. If it fails, the app is killed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub demote: Vec<String>,

    /// Prints a whole number: how far the app's own replication has come. The furthest member wins
    /// a failover, and a planned move waits for its successor to catch up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub position: Vec<String>,

    /// Tells a Hot replica's app that files have arrived, so that it can reload them. Commits to a
    /// SQLite database do not run it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files_changed: Vec<String>,

    /// How long each hook may take.
    #[schemars(transform = between("100ms", "1h"))]
    pub timeout: GoDuration,
}

impl Default for Hooks {
    fn default() -> Self {
        Self {
            promote: Vec::new(),
            follow: Vec::new(),
            demote: Vec::new(),
            position: Vec::new(),
            files_changed: Vec::new(),
            timeout: GoDuration::secs(10),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Notify {
    /// Gets a POST of `{"namespace", "group", "primary", "ip", "term"}`, until it answers with 2xx.
    #[schemars(length(max = 2048))]
    #[schemars(transform = rule(
        "self.startsWith('http://') && isURL(self)",
        "must be an http:// URL",
    ))]
    pub url: String,
}
