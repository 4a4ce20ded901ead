//! One test's namespace.

use std::net::SocketAddr;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource};
use tokio::process::Command;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use understudy_crds::ReplicationGroup;
use understudy_crds::lease::LeaseRecord;
use understudy_crds::names::object_name;
use understudy_crds::status::{GroupStatus, READY, Role};

use crate::cluster::{self, run};
use crate::{Member, until};

static CLUSTER: RwLock<()> = RwLock::const_new(());

/// It enforces Pod Security `restricted`. Dropping it deletes it, after a dump if a test failed.
pub struct Site {
    pub namespace: String,
    pub client: Client,
    _shared: Option<RwLockReadGuard<'static, ()>>,
    _exclusive: Option<RwLockWriteGuard<'static, ()>>,
}

impl Site {
    /// For a test that disturbs only its own pods, and so can run beside others.
    pub async fn shared(name: &str) -> Self {
        Self::create(name, Some(CLUSTER.read().await), None).await
    }

    /// For a test that disturbs nodes, the API server or the operator, and puts them right again.
    pub async fn exclusive(name: &str) -> Self {
        Self::create(name, None, Some(CLUSTER.write().await)).await
    }

    async fn create(
        name: &str,
        _shared: Option<RwLockReadGuard<'static, ()>>,
        _exclusive: Option<RwLockWriteGuard<'static, ()>>,
    ) -> Self {
        cluster::operator_is_whole().await;
        let namespace = format!("{name}-{:04x}", rand::random::<u16>());
        let site = Self { namespace, client: cluster::client().await, _shared, _exclusive };
        let labels = "{pod-security.kubernetes.io/enforce: restricted}";
        let metadata = format!("{{name: {}, labels: {labels}}}", site.namespace);
        site.apply(&format!("apiVersion: v1\nkind: Namespace\nmetadata: {metadata}")).await;
        site
    }

    pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The words are split at spaces.
    pub async fn try_kubectl(&self, words: &str, input: &str) -> Result<String, String> {
        let mut kubectl = Command::new("kubectl");
        run(kubectl.args(["-n", &self.namespace]).args(words.split_whitespace()), input).await
    }

    pub async fn kubectl(&self, words: &str) -> String {
        self.try_kubectl(words, "").await.unwrap_or_else(|error| panic!("kubectl {words}: {error}"))
    }

    /// `kubectl understudy`, found by kubectl itself.
    pub async fn plugin(&self, words: &str, input: &str) -> Result<String, String> {
        let path = format!(
            "{}:{}",
            cluster::path("target/debug").display(),
            std::env::var("PATH").unwrap()
        );
        let mut kubectl = Command::new("kubectl");
        kubectl.env("PATH", path).arg("understudy").args(words.split_whitespace());
        run(kubectl.args(["-n", &self.namespace]), input).await
    }

    pub async fn apply(&self, manifests: &str) {
        self.try_kubectl("apply -f -", manifests).await.unwrap();
    }

    /// Applies a file of `examples/`.
    pub async fn apply_example(&self, name: &str) {
        self.apply(&std::fs::read_to_string(cluster::path("examples").join(name)).unwrap()).await;
    }

    pub async fn status(&self, group: &str) -> Option<GroupStatus> {
        self.api::<ReplicationGroup>().get(group).await.ok()?.status
    }

    /// Waits for a condition to have this reason, and returns its message.
    pub async fn condition(&self, group: &str, name: &str, reason: &str) -> String {
        until(&format!("{name} to be {reason}"), async || {
            let condition = self.status(group).await?.condition(name)?.clone();
            (condition.reason == reason).then_some(condition.message)
        })
        .await
    }

    /// Waits until the group has just `size` pods, all in sync and ready. The primary comes first.
    pub async fn healthy(&self, group: &str, size: usize) -> Vec<Member> {
        until(&format!("{size} healthy members of {group}"), async || {
            let mut status = self.status(group).await?;
            status.condition(READY).filter(|ready| ready.status == "True")?;
            // The status follows the Lease, and may still be that from before a fault.
            let lease = self.api::<Lease>().get(&object_name(group)).await.ok()?;
            let record = LeaseRecord::read(&lease).ok()?;
            (status.term == Some(record.term) && record.in_sync.len() == size).then_some(())?;
            status.members.sort_by_key(|member| member.role != Role::Primary);
            let mut members = Vec::new();
            for member in &status.members {
                members
                    .push(self.member(&member.name).await.filter(|it| it.ready && member.in_sync)?);
            }
            (members.len() == size).then_some(members)
        })
        .await
    }

    /// Waits for a primary other than `old`.
    pub async fn successor(&self, group: &str, old: &Member) -> Member {
        until(&format!("a successor to {}", old.name), async || {
            self.member(&self.status(group).await?.primary?).await.filter(|new| new.uid != old.uid)
        })
        .await
    }

    pub async fn term(&self, group: &str) -> u64 {
        self.status(group).await.and_then(|status| status.term).unwrap_or(0)
    }

    pub async fn member(&self, pod: &str) -> Option<Member> {
        Member::new(&self.api::<Pod>().get(pod).await.ok()?)
    }

    /// The Service's first port, once it accepts connections.
    pub async fn service(&self, name: &str) -> SocketAddr {
        until(&format!("Service {name}"), async || {
            let spec = self.api::<Service>().get(name).await.ok()?.spec?;
            let address =
                SocketAddr::new(spec.cluster_ip?.parse().ok()?, spec.ports?.first()?.port as u16);
            let connect = tokio::net::TcpStream::connect(address);
            tokio::time::timeout(crate::millis(500), connect).await.ok()?.ok().map(|_| address)
        })
        .await
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let kubectl = |words: &str| {
            let mut kubectl = std::process::Command::new("kubectl");
            kubectl.args(["--request-timeout=10s", "-n", &self.namespace]).args(words.split(' '));
            kubectl.output().map(|output| output.stdout).unwrap_or_default()
        };
        if std::thread::panicking() {
            let logs =
                "logs -l understudy.dev/group --all-containers --prefix --tail=25 --ignore-errors";
            for words in ["get pods -o wide", "describe rg", logs] {
                eprintln!("{}", String::from_utf8_lossy(&kubectl(words)));
            }
        }
        kubectl(&format!("delete namespace {} --wait=false", self.namespace));
    }
}
