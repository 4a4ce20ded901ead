use std::borrow::Cow;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::validation::rule;

const FORMAT: &str = "^([0-9]{1,6}([.][0-9]{1,9})?(ns|us|µs|ms|s|m|h))+$";

/// A duration as Go writes it, such as `500ms` or `1m30s`. The schema refuses negative ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "kube::core::Duration", into = "kube::core::Duration")]
pub struct GoDuration(pub Duration);

impl GoDuration {
    pub const fn secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub const fn millis(milliseconds: u64) -> Self {
        Self(Duration::from_millis(milliseconds))
    }
}

impl From<kube::core::Duration> for GoDuration {
    fn from(duration: kube::core::Duration) -> Self {
        Self(duration.into())
    }
}

impl From<GoDuration> for kube::core::Duration {
    fn from(duration: GoDuration) -> Self {
        duration.0.into()
    }
}

impl JsonSchema for GoDuration {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "GoDuration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 32,
            "x-kubernetes-validations": [{
                "rule": format!("self.matches('{FORMAT}')"),
                "message": "must be a duration with a unit and no sign, such as 500ms, 2s or 1m30s",
            }],
        })
    }
}

/// Bounds a duration field: `#[schemars(transform = between("1s", "1h"))]`.
pub(crate) fn between(least: &'static str, most: &'static str) -> impl FnMut(&mut Schema) {
    let within =
        format!("duration(self) >= duration('{least}') && duration(self) <= duration('{most}')");
    rule(
        format!("!self.matches('{FORMAT}') || ({within})"),
        format!("must be between {least} and {most}"),
    )
}
