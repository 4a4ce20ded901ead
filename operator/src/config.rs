use std::time::Duration;

use k8s_openapi::api::core::v1::ResourceRequirements;

/// The chart sets all of these.
#[derive(Clone, Debug, clap::Parser)]
#[command(version, about)]
pub(crate) struct Config {
    /// The name of the operator's Service, Lease, Secret and webhook configuration.
    #[arg(long, default_value = "understudy")]
    pub(crate) name: String,

    /// The name of the pod that this replica runs in.
    #[arg(long, env = "POD_NAME")]
    pub(crate) pod: String,

    /// The namespaces to watch. By default, all.
    #[arg(long = "watch")]
    pub(crate) namespaces: Vec<String>,

    /// How long a certificate or token lasts. Each is replaced after a quarter of that.
    #[arg(long, default_value = "8760h", value_parser = duration)]
    pub(crate) credential_lifetime: Duration,

    #[arg(long, default_value = "info")]
    pub(crate) log_level: tracing::Level,

    #[command(flatten)]
    pub(crate) sidecar: SidecarConfig,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct SidecarConfig {
    /// The image to inject.
    #[arg(long)]
    pub(crate) image: String,

    #[arg(long)]
    pub(crate) pull_policy: Option<String>,

    /// A Secret of the operator's namespace that pulls the image. Each group gets a copy.
    #[arg(long = "pull-secret")]
    pub(crate) pull_secrets: Vec<String>,

    /// The sidecar's `resources`, as JSON.
    #[arg(long, default_value = "{}", value_parser = resources)]
    pub(crate) resources: ResourceRequirements,
}

impl Config {
    /// One entry for each watched namespace, or a single `None` for the whole cluster.
    pub(crate) fn scopes(&self) -> Vec<Option<String>> {
        if self.namespaces.is_empty() {
            return vec![None];
        }
        self.namespaces.iter().cloned().map(Some).collect()
    }
}

fn duration(text: &str) -> anyhow::Result<Duration> {
    Ok(text.parse::<kube::core::Duration>()?.into())
}

fn resources(text: &str) -> serde_json::Result<ResourceRequirements> {
    serde_json::from_str(text)
}
