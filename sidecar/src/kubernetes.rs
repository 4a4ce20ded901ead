//! The two objects that a member may see: its group's roster and its group's Lease.

use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Config, Resource};
use tokio::sync::watch;
use tracing::info;
use understudy_crds::names::{object_name, secret};
use understudy_crds::watching::persistently;
use understudy_crds::{Claim, Roster};

use crate::credentials;
use crate::pod::Pod;

/// Lets a sidecar that restarts while the API server is away find its peers again.
const ROSTER_COPY: &str = "/.understudy/roster.json";
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub(crate) struct Kubernetes {
    pub(crate) leases: Api<Lease>,
    pub(crate) name: String,
    /// The last that was seen of each. Deleting them changes nothing here.
    pub(crate) roster: watch::Receiver<Arc<Roster>>,
    pub(crate) lease: watch::Receiver<Arc<Lease>>,
}

impl Kubernetes {
    pub(crate) fn start(pod: &Pod) -> anyhow::Result<Self> {
        let (client, name) = (client()?, object_name(&pod.settings.group));
        let leases = Api::namespaced(client.clone(), &pod.namespace);

        let (sender, lease) = watch::channel(Arc::default());
        tokio::spawn(versions(leases.clone(), &name).for_each(move |lease: Lease| {
            sender.send_replace(Arc::new(lease));
            async {}
        }));

        let copy = std::fs::read(ROSTER_COPY).ok().and_then(|it| serde_json::from_slice(&it).ok());
        let (sender, roster) = watch::channel(Arc::new(copy.unwrap_or_default()));
        let rosters = versions(Api::<ConfigMap>::namespaced(client, &pod.namespace), &name);
        tokio::spawn(rosters.for_each(move |object| {
            if let Some(roster) = Roster::read(&object) {
                let text = serde_json::json!(roster).to_string();
                tokio::task::spawn_blocking(|| std::fs::write(ROSTER_COPY, text));
                sender.send_replace(Arc::new(roster));
            }
            async {}
        }));
        Ok(Self { leases, name, roster, lease })
    }

    /// A value that follows the roster, and changes only when it differs.
    pub(crate) fn derive<T: PartialEq + Send + Sync + 'static>(
        &self,
        from: impl Fn(&Roster) -> T + Send + 'static,
    ) -> watch::Receiver<T> {
        let mut rosters = self.roster.clone();
        let (sender, receiver) = watch::channel(from(&rosters.borrow_and_update()));
        tokio::spawn(async move {
            while rosters.changed().await.is_ok() {
                let new = from(&rosters.borrow_and_update());
                if *sender.borrow() != new {
                    sender.send_replace(new);
                }
            }
        });
        receiver
    }

    /// Waits until the operator has listed this pod, and returns the claim that holds its state.
    pub(crate) async fn own_volume(&self, pod: &Pod) -> anyhow::Result<Option<Claim>> {
        info!("waiting for the operator to list this pod");
        let mut rosters = self.roster.clone();
        let listed = |roster: &Arc<Roster>| {
            let me = roster.member(&pod.uid);
            me.is_some_and(|me| me.claim.is_some() == pod.settings.state_claim.is_some())
        };
        let roster = rosters.wait_for(listed).await?;
        Ok(roster.member(&pod.uid).and_then(|me| me.claim.clone()))
    }
}

/// As the group's ServiceAccount, not the pod's.
fn client() -> anyhow::Result<Client> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST")?;
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let port = std::env::var("KUBERNETES_SERVICE_PORT")?;
    let mut config = Config::new(format!("https://{host}:{port}").parse()?);
    config.root_cert_file = Some(credentials::path(secret::API_AUTHORITY));
    // The file takes their place, but with none at all kube would look for the system's.
    config.root_cert = Some(Vec::new());
    config.auth_info.token_file = Some(credentials::path(secret::API_TOKEN).display().to_string());
    config.connect_timeout = Some(CALL_TIMEOUT);
    // The election decides what to do about a failed write; a retry behind its back would not.
    config.default_retry = false;
    Ok(config.try_into()?)
}

fn versions<K>(api: Api<K>, name: &str) -> impl Stream<Item = K> + use<K>
where
    K: Resource + Clone + std::fmt::Debug + serde::de::DeserializeOwned + Send + 'static,
{
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    persistently(api, config).filter_map(async |event| match event {
        Event::Apply(object) | Event::InitApply(object) => Some(object),
        _ => None,
    })
}
