//! The `LoadBalancingPolicy` resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::GoDuration;
use crate::duration::between;
use crate::validation::rule;

/// The policy is in force.
pub const ACCEPTED: &str = "Accepted";

/// The name of a header or a cookie.
const TOKEN: &str = "^[-!#$%&'*+.^_`|~0-9A-Za-z]+$";

#[derive(CustomResource, JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "understudy.dev",
    version = "v1alpha1",
    kind = "LoadBalancingPolicy",
    plural = "loadbalancingpolicies",
    shortname = "lbp",
    category = "understudy",
    namespaced,
    status = "PolicyStatus",
    doc = "Says which of a group's members serve which requests, and how failures are retried. \
        A port with no policy sends everything to the primary, with the default retries and timeouts.",
    printcolumn = r#"{"name": "Group", "type": "string", "jsonPath": ".spec.group"}"#,
    printcolumn = r#"{"name": "Port", "type": "string", "jsonPath": ".spec.port"}"#,
    printcolumn = r#"{"name": "Method", "type": "string", "jsonPath": ".spec.method"}"#,
    printcolumn = r#"{"name": "Accepted", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Accepted\")].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Accepted\")].reason"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct LoadBalancingPolicySpec {
    /// The ReplicationGroup, in the same namespace.
    #[schemars(length(min = 1, max = 63))]
    pub group: String,

    /// The name of one of the group's ports. By default, all of them. Of two policies for one port,
    /// the older wins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 15))]
    pub port: Option<String>,

    /// If false, the routes are ignored and everything goes to the primary.
    #[serde(default = "enabled")]
    pub enabled: bool,

    /// How a worker is chosen: in turn, or the one with the lowest load factor.
    #[serde(default)]
    pub method: Method,

    /// The first match wins. What matches nothing goes to the primary.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub routes: Vec<Route>,

    /// How many tasks one member can work on at once, which divides its load factor. By default, 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub worker_threads: Option<u32>,

    /// Keeps a client with one worker. Set one of its fields.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rule(
        "[has(self.cookie), has(self.header), has(self.clientIP) && self.clientIP].exists_one(set, set)",
        "set exactly one of cookie, header and clientIP",
    ))]
    pub affinity: Option<Affinity>,

    /// When a failed attempt is repeated. One that may have reached the app is repeated only if
    /// its method is idempotent.
    #[serde(default)]
    pub retry: Retry,

    /// How long things may take.
    #[serde(default)]
    pub timeouts: Timeouts,

    /// Logs a line for each request, in the sidecar where it came in.
    #[serde(default)]
    pub access_log: bool,
}

fn enabled() -> bool {
    true
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    #[default]
    RoundRobin,
    LoadFactor,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    /// HTTP methods, in upper case. By default, any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 32), pattern("^[A-Z][-A-Z]*$")))]
    pub methods: Vec<String>,

    /// Matches whole segments: `/a` matches `/a/b`, but not `/ab`. A TCP connection matches only a
    /// route with no methods and the prefix `/`.
    #[serde(default = "root")]
    #[schemars(length(max = 1024))]
    #[schemars(transform = rule(
        "self.matches('^/[^?#*; ]*$') && !self.matches('//|/[.][.]?(/|$)')",
        "must be a plain path that starts with /, with no wildcard, query, or empty or dot segment",
    ))]
    pub path_prefix: String,

    /// Workers are the ready replicas, or the primary when there is none. Any is both alike. These
    /// two need `standby: Hot`.
    pub to: Destination,
}

fn root() -> String {
    "/".into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Destination {
    Primary,
    Workers,
    Any,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Affinity {
    /// The name of a cookie, which the sidecar sets unless the app does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), pattern(TOKEN))]
    pub cookie: Option<String>,

    /// The name of a header. Requests with the same value go to the same worker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), pattern(TOKEN))]
    pub header: Option<String>,

    /// Connections from the same address go to the same worker.
    #[serde(default, rename = "clientIP", skip_serializing_if = "Option::is_none")]
    pub client_ip: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = rule(
    "duration(self.initialDelay) <= duration(self.maxDelay)",
    "initialDelay must not be longer than maxDelay",
))]
pub struct Retry {
    /// The failures that are retried. Timeout means `timeouts.attempt`.
    #[schemars(length(max = 3))]
    pub retry_on: Vec<RetryOn>,

    /// The app's status codes that are retried too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(range(min = 400, max = 599)))]
    pub status_codes: Vec<u16>,

    /// The pause before the first retry.
    #[schemars(transform = between("1ms", "1h"))]
    pub initial_delay: GoDuration,

    /// Each pause is this many times the one before.
    #[schemars(range(min = 1, max = 100))]
    pub multiplier: f64,

    /// The longest pause, before jitter.
    #[schemars(transform = between("1ms", "1h"))]
    pub max_delay: GoDuration,

    /// The most that chance moves a pause, either way.
    #[schemars(transform = between("0s", "1h"))]
    pub jitter: GoDuration,

    /// Retries of one request. 0 turns them off.
    #[schemars(range(max = 100))]
    pub max_retries: u32,

    /// Retries of attempts that reached the app, as a share of a member's requests over the last
    /// 5 to 10 seconds. Unless it is 0, 20 retries are allowed in that time however few they are,
    /// and the requests that were in flight at a member that is gone need none of it.
    #[schemars(range(max = 1000))]
    pub budget_percent: u32,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            retry_on: vec![RetryOn::ConnectFailure, RetryOn::Reset],
            status_codes: Vec::new(),
            initial_delay: GoDuration::millis(25),
            multiplier: 2.0,
            max_delay: GoDuration::secs(1),
            jitter: GoDuration::millis(10),
            max_retries: 3,
            budget_percent: 20,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RetryOn {
    ConnectFailure,
    Reset,
    Timeout,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Timeouts {
    /// How long a request or a new TCP connection waits for a serving primary.
    #[schemars(transform = between("0s", "1h"))]
    pub hold: GoDuration,

    /// The silence after which a client or a member counts as gone, and the app's connection for
    /// it is closed.
    #[schemars(transform = between("2s", "1h"))]
    pub dead_peer: GoDuration,

    /// From a request's arrival to the head of its reply, with holding and retries. By default, no
    /// limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = between("1ms", "24h"))]
    pub request: Option<GoDuration>,

    /// The same for each attempt. By default, no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = between("1ms", "24h"))]
    pub attempt: Option<GoDuration>,
}

impl Default for Timeouts {
    fn default() -> Self {
        let (hold, dead_peer) = (GoDuration::secs(30), GoDuration::secs(15));
        Self { hold, dead_peer, request: None, attempt: None }
    }
}

/// Whether the policy is in force.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyStatus {
    /// Accepted, which reports a conflict or a bad reference, and what to do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}
