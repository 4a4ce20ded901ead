//! The directories that follow the primary, and where they lie in a pod.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::GoDuration;
use crate::duration::between;
use crate::validation::rule;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FilesPath {
    /// A directory as the app sees it. It must lie on a volume of the pod's own.
    #[schemars(length(max = 256))]
    #[schemars(transform = rule(
        "self.matches('^(/[^/]+)+/?$') && !self.matches('/[.][.]?(/|$)')",
        "must be an absolute path with no . or .. in it, such as /data",
    ))]
    pub path: String,

    /// How long a file must be left alone before replicas show it. It does not delay what a
    /// failover keeps.
    #[serde(default = "default_retrieval_delay")]
    #[schemars(transform = between("0s", "24h"))]
    pub object_retrieval_delay: GoDuration,

    /// A file that is never left alone is sent to the replicas after this long, and shown only by
    /// one that takes over.
    #[serde(default = "default_max_delay")]
    #[schemars(transform = between("100ms", "24h"))]
    pub max_delay: GoDuration,

    /// What each member keeps to itself, in gitignore syntax, relative to `path`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub exclude: Vec<String>,
}

const fn default_retrieval_delay() -> GoDuration {
    GoDuration::secs(2)
}

const fn default_max_delay() -> GoDuration {
    GoDuration::secs(30)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Acknowledge {
    #[default]
    Replicated,
    Local,
}

/// One of the app's volume mounts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub path: PathBuf,
    pub sub_path: PathBuf,
    /// Where the sidecar has the whole volume, if it has.
    pub volume: Option<PathBuf>,
}

impl Mount {
    /// Which of `mounts` the app sees at `path`.
    pub fn covering(mounts: &[Self], path: &Path) -> Option<usize> {
        let above = mounts.iter().enumerate().filter(|(_, mount)| path.starts_with(&mount.path));
        above.max_by_key(|(_, mount)| mount.path.components().count()).map(|(index, _)| index)
    }

    /// This mount's place below `directory`, if it has one.
    pub fn below(&self, directory: &Path) -> Option<&Path> {
        self.path.strip_prefix(directory).ok().filter(|rest| !rest.as_os_str().is_empty())
    }
}
