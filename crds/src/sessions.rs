use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::GoDuration;
use crate::duration::between;
use crate::validation::rule;

/// The sidecar's port for ZooKeeper's clients, on loopback, and the Service's port for them.
pub const ZOOKEEPER_PORT: u16 = 2181;
/// Where the sidecar serves other pods.
pub const EXPOSED_HTTPS_PORT: u16 = 7306;
pub const EXPOSED_ZOOKEEPER_PORT: u16 = 7307;

/// The key of the clients' Secret that holds their credential.
pub const TOKEN: &str = "token";
/// Precedes the keys of the group's own Secret with which the sidecars serve other pods.
pub const SERVER_PREFIX: &str = "sessions.";

/// The name of the Service that other pods call, and of the Secret that they need for it.
pub fn exposed_name(group: &str) -> String {
    format!("{group}-sessions")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = rule(
    "duration(self.minTimeout) <= duration(self.maxTimeout)",
    "minTimeout must not be above maxTimeout",
))]
pub struct Sessions {
    /// A session that asks for a shorter timeout gets this one.
    #[schemars(transform = between("1s", "24h"))]
    pub min_timeout: GoDuration,
    /// A session that asks for a longer timeout gets this one.
    #[schemars(transform = between("1s", "24h"))]
    pub max_timeout: GoDuration,
    /// Also serves the same sessions and keys in ZooKeeper's protocol, on 127.0.0.1:2181.
    pub zookeeper: bool,
    /// Lets other pods use sessions, keys and locks through the Service `<group>-sessions`, with
    /// the token in the Secret of that name.
    pub expose: bool,
}

impl Default for Sessions {
    fn default() -> Self {
        let (min_timeout, max_timeout) = (GoDuration::secs(1), GoDuration::secs(60));
        Self { min_timeout, max_timeout, zookeeper: false, expose: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct MinInSync(#[schemars(range(min = 1, max = 64))] pub u16);

impl Default for MinInSync {
    fn default() -> Self {
        Self(1)
    }
}
