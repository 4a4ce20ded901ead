//! The measurements of `e2e/bench/operator`. Its argument is the plugin to time.

mod fleet;

use std::fmt::Debug;
use std::future::ready;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{Pod, Secret};
use k8s_openapi::serde::de::DeserializeOwned;
use kube::api::PostParams;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::sleep;
use understudy_crds::ReplicationGroup;
use understudy_crds::names::{MEMBER_LABEL, ROLE_LABEL};
use understudy_e2e::cluster::{self, OPERATOR_NAMESPACE};
use understudy_e2e::{Member, Process, Site, Specimen, http, secs, sized, until, within};

use crate::fleet::{Fleet, MEMBERS, each, pod, typed};

const IDLE: Duration = secs(20);
/// Leases and pods are left out, since Kubernetes writes some all the time. Their versions tell.
const OPERATORS_KINDS: [&str; 8] = [
    "configmaps",
    "poddisruptionbudgets",
    "replicationgroups",
    "rolebindings",
    "roles",
    "secrets",
    "serviceaccounts",
    "services",
];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let plugin = std::env::args().nth(1).expect("the path of the plugin");
    let (groups, strangers) = (sized("FLEET", 500), sized("STRANGERS", 3000));
    let (site, real) = (Site::shared("scale").await, Site::shared("real").await);
    Specimen::stateful_set(&real, MEMBERS).apply(&real).await;
    real.healthy("app", MEMBERS).await;
    let empty = process(&cluster::active_operator().await).mebibytes("VmRSS");

    eprintln!("Making {groups} groups");
    let (fleet, provided) = Fleet::create(&site, groups).await;
    let operator = cluster::active_operator().await;
    let full = process(&operator).mebibytes("VmRSS");
    eprintln!("Making {strangers} pods of others");
    let (others, stranger) = (Site::shared("others").await, typed::<Pod>(pod(None)));
    each(0..strangers, async |_| {
        _ = others.api().create(&PostParams::default(), &stranger).await.unwrap()
    })
    .await;
    let crowded = process(&operator).mebibytes("VmRSS");
    within(secs(900), "Kubernetes' own controllers to settle", async || {
        let before = writes(&site).await;
        sleep(secs(10)).await;
        (writes(&site).await == before).then_some(())
    })
    .await;

    eprintln!("Measuring");
    let admission = admission(&site, &operator, groups).await;
    let reconciliation = reconciliation(&fleet).await;
    let commands = commands(&plugin, &real, &site).await;
    let peak = process(&operator).mebibytes("VmHWM");
    let (takeover, written, successor) = takeover(&site, &operator, groups).await;
    let peak = peak.max(process(&successor).mebibytes("VmHWM"));

    println!(
        "## The operator at scale

{groups} groups in one namespace, each with a StatefulSet of {MEMBERS} and a Service of the user's, against a real API
server. Their {} pods are injected objects that no kubelet runs; the benchmark writes their Leases as members
would. One more group really runs. The rows in italics are what the API server or kubectl takes by itself.

| The active replica | Measured | Goal |
|---|---|---|
| Memory with one group | {empty:.1} MiB | |
| Memory with all groups | {full:.1} MiB | |
| The same after {strangers} pods that are not members | {crowded:.1} MiB | no growth |
| Most memory at any time | {peak:.1} MiB | under 64 MiB |
| Creating all groups, until each has its objects and status | {provided:.1?} | |
| From deleting the active replica until the other has reconciled every group | {takeover:.1?} | |
| Writes in that time and {IDLE:?} more, apart from its own Lease | {written} | 0 |

| One at a time | Median | 99th percentile | Goal |
|---|---|---|---|
{admission}{reconciliation}
| Command | Median | Slowest | |
|---|---|---|---|
{commands}",
        groups as usize * MEMBERS
    );
}

fn process(operator: &Member) -> Process {
    operator.process("/understudy-operator").expect("the operator runs")
}

fn row(name: &str, mut times: Vec<Duration>, goal: &str) -> String {
    times.sort();
    let at =
        |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0;
    format!("| {name} | {:.1} ms | {:.1} ms | {goal} |\n", at(50), at(99))
}

async fn timed(count: u64, mut work: impl AsyncFnMut(u64)) -> Vec<Duration> {
    let mut times = Vec::new();
    for round in 0..count {
        let start = Instant::now();
        work(round).await;
        times.push(start.elapsed());
    }
    times
}

/// A client that calls the webhook as the API server does.
async fn webhook_client(operator: &Member) -> Client {
    let secrets = Api::<Secret>::namespaced(cluster::client().await, OPERATOR_NAMESPACE);
    let authorities = cluster::state().join("webhook.crt");
    std::fs::write(
        &authorities,
        &secrets.get("understudy").await.unwrap().data.unwrap()["ca.crt"].0,
    )
    .unwrap();
    let mut config = Config::new(format!("https://{}", operator.address(8443)).parse().unwrap());
    config.root_cert_file = Some(authorities);
    config.tls_server_name = Some(format!("understudy.{OPERATOR_NAMESPACE}.svc"));
    config.try_into().unwrap()
}

async fn admission(site: &Site, operator: &Member, groups: u64) -> String {
    let (webhook, group) = (webhook_client(operator).await, |round| format!("g{}", round % groups));
    let answers = timed(1000, async |round| {
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
            "uid": "1", "name": "", "namespace": site.namespace, "operation": "CREATE", "userInfo": {},
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "object": pod(Some(&group(round)))}});
        let request = hyper::Request::post("/inject").header("content-type", "application/json");
        let answer: Value = webhook.request(request.body(review.to_string().into()).unwrap()).await.unwrap();
        assert_eq!(answer["response"]["allowed"], true, "{answer}");
    })
    .await;
    let reads = timed(1000, async |round| {
        _ = site.api::<ReplicationGroup>().get_metadata(&group(round)).await.unwrap()
    })
    .await;
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let create = async |group: Option<&str>| {
        site.api::<Pod>().create(&dry_run, &typed(pod(group))).await.unwrap();
    };
    let members = timed(300, async |round| create(Some(&group(round))).await).await;
    row("The webhook's answer, which includes one read of the group", answers, "10 ms")
        + &row("*Reading a group*", reads, "")
        + &row("Creating a member's pod, as a dry run", members, "")
        + &row("*Creating any other pod*", timed(300, async |_| create(None).await).await, "")
}

/// The versions of one object from now on.
async fn versions<K>(api: Api<K>, name: &str) -> BoxStream<'static, K>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut versions =
        watch_object(api, name).filter_map(|version| ready(version.unwrap())).boxed();
    versions.next().await.expect("it exists");
    versions
}

/// From the start of the write that records a new primary.
async fn reconciliation(fleet: &Fleet<'_>) -> String {
    let [mut writes, mut labels, mut statuses] = [const { Vec::new() }; 3];
    for name in fleet.seats.keys().take(200) {
        let primary = &fleet.primary(name, 2).pod;
        let mut pod = versions(fleet.site.api::<Pod>(), primary).await;
        let mut group = versions(fleet.site.api::<ReplicationGroup>(), name).await;
        let start = Instant::now();
        fleet.elect(name, 2).await;
        writes.push(start.elapsed());
        while pod.next().await.unwrap().labels()[ROLE_LABEL] != "primary" {}
        labels.push(start.elapsed());
        while group.next().await.unwrap().status.unwrap().primary.as_ref() != Some(primary) {}
        statuses.push(start.elapsed());
        // So that one change is not timed behind the aftermath of the last.
        sleep(start.elapsed()).await;
    }
    row("From a new primary's claim to its pod's role label", labels, "")
        + &row("From the claim to the group's status", statuses, "")
        + &row("*The claim itself, one write*", writes, "")
}

async fn commands(plugin: &str, real: &Site, fleet: &Site) -> String {
    let mut rows = String::new();
    for (name, program, words, site, count) in [
        ("`kubectl understudy status`, which asks each running member", plugin, "status", real, 10),
        ("*`kubectl get rg`*", "kubectl", "get rg", real, 10),
        ("`kubectl understudy switchover`", plugin, "switchover app", real, 5),
        ("`kubectl understudy status` of all groups", plugin, "status", fleet, 3),
        ("*`kubectl get rg` of all groups*", "kubectl", "get rg", fleet, 3),
    ] {
        let mut times = Vec::new();
        for _ in 0..count {
            real.healthy("app", MEMBERS).await;
            let (mut command, start) = (Command::new(program), Instant::now());
            cluster::run(command.args(words.split(' ')).args(["-n", &site.namespace]), "")
                .await
                .unwrap();
            times.push(start.elapsed());
        }
        rows += &row(name, times, "");
    }
    rows
}

/// The API server's own count of write requests, whether or not they changed anything.
async fn writes(site: &Site) -> u64 {
    let metrics = site.kubectl("get --raw /metrics").await;
    let counts = metrics.lines().filter(|line| {
        let has = |label, values: &[&str]| {
            values.iter().any(|it| line.contains(&format!(",{label}=\"{it}\"")))
        };
        line.starts_with("apiserver_request_total")
            && has("verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"])
            && has("resource", &OPERATORS_KINDS)
            // The kubelet asks for those.
            && !has("subresource", &["token"])
            // The controller manager writes those, as when the operator's own pod is replaced.
            && !(has("resource", &["poddisruptionbudgets"]) && has("subresource", &["status"]))
    });
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64).sum()
}

/// A new leader knows nothing and looks at everything, so this is the hardest kind of idle.
async fn takeover(site: &Site, old: &Member, groups: u64) -> (Duration, u64, Member) {
    let list = format!(
        "get pods,leases -l {MEMBER_LABEL} -o jsonpath={{.items[*].metadata.resourceVersion}}"
    );
    let (versions, before, start) = (site.kubectl(&list).await, writes(site).await, Instant::now());
    assert!(before > groups, "the count of writes is broken");
    site.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete pod {} --wait=false", old.name)).await;
    let new = until("the other replica to reconcile every group", async || {
        let new = Some(cluster::active_operator().await).filter(|new| new.uid != old.uid)?;
        let metrics = http::get(new.address(8080), "/metrics").await.ok()?;
        let count = metrics
            .lines()
            .find_map(|it| it.strip_prefix("understudy_operator_reconciles_total "))?;
        (count.parse::<u64>().ok()? > groups).then_some(new)
    })
    .await;
    let took = start.elapsed();
    sleep(IDLE).await;
    let now = site.kubectl(&list).await;
    let changed = versions.split(' ').zip(now.split(' ')).filter(|(old, new)| old != new).count();
    (took, writes(site).await - before + changed as u64, new)
}
