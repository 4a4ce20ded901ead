//! The cluster as a whole: its nodes, its API server, and the operator.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::{Member, until};

pub const WORKERS: [&str; 3] = ["n1", "n2", "n3"];
pub const OPERATOR_NAMESPACE: &str = "understudy-system";

/// A path in the repository.
pub fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(relative)
}

/// A directory that every node sees, and that goes with the cluster.
pub fn state() -> PathBuf {
    std::env::var_os("CLUSTER_STATE").expect("run this under `e2e/cluster run`").into()
}

/// Where pods and the API server reach a server of the test's own.
pub fn control_plane_ip() -> std::net::IpAddr {
    let family = std::fs::read_to_string(state().join("family")).unwrap_or_default();
    if family.trim() == "6" { "fd00:200::10" } else { "10.200.0.10" }.parse().expect("an address")
}

pub async fn client() -> Client {
    // Keeps every test away from whatever cluster the user's own kubeconfig names.
    assert_eq!(std::env::var_os("KUBECONFIG"), Some(state().join("kubeconfig").into()));
    Client::try_default().await.expect("the cluster is up")
}

/// What the command printed: its output if it succeeded, and everything if not.
pub async fn run(command: &mut Command, input: &str) -> Result<String, String> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    _ = child.stdin.take().expect("piped").write_all(input.as_bytes()).await;
    let output = child.wait_with_output().await.expect("it was started");
    let [out, err] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    if output.status.success() { Ok(out) } else { Err(out + &err) }
}

/// Runs `e2e/cluster` with these arguments.
pub async fn control(arguments: &[&str]) {
    run(Command::new(path("e2e/cluster")).args(arguments), "").await.unwrap();
}

/// Upgrades the release from this checkout. What `values` does not set goes back to its default.
pub async fn upgrade_chart(values: &[&str]) {
    let mut helm = Command::new("helm");
    helm.args(["upgrade", "--install", "understudy"]).arg(path("charts/understudy"));
    helm.args(["--wait", "--namespace", OPERATOR_NAMESPACE, "--set=image.tag=dev"]);
    run(helm.args(values.iter().map(|value| format!("--set={value}"))), "").await.unwrap();
}

/// The replica of the operator that reconciles.
pub async fn active_operator() -> Member {
    let client = client().await;
    let leases = Api::<Lease>::namespaced(client.clone(), OPERATOR_NAMESPACE);
    let pods = Api::<Pod>::namespaced(client, OPERATOR_NAMESPACE);
    until("an active operator", async || {
        let holder = leases.get("understudy").await.ok()?.spec?.holder_identity?;
        Member::new(&pods.get(&holder).await.ok()?)
    })
    .await
}

/// Waits until both replicas of the operator answer, as they do some time after a node's return.
pub async fn operator_is_whole() -> Vec<Member> {
    let pods = Api::<Pod>::namespaced(client().await, OPERATOR_NAMESPACE);
    until("two ready operators", async || {
        let pods = pods.list(&Default::default()).await.ok()?.items;
        let operators: Vec<_> = pods.iter().map(Member::new).collect::<Option<_>>()?;
        for operator in &operators {
            let client = crate::http::Client::new(crate::secs(2));
            client.send("GET", operator.address(8080), "/readyz", "").await.ok()?;
        }
        (operators.len() == 2 && operators.iter().all(|it| it.ready)).then_some(operators)
    })
    .await
}
