//! What the API server and the webhook make of resources and pods.

use serde_json::Value;
use understudy_e2e::{Site, cluster, yaml};

fn group(name: &str, spec: &str) -> String {
    format!(
        "{{apiVersion: understudy.dev/v1alpha1, kind: ReplicationGroup, metadata: {{name: {name}}}, spec: {{{spec}}}}}"
    )
}

/// The pod as it would be stored.
async fn admit(site: &Site, pod: &Value) -> Result<Value, String> {
    let stored = site.try_kubectl("create --dry-run=server -o json -f -", &pod.to_string()).await?;
    Ok(serde_json::from_str(&stored).unwrap())
}

fn pod(changes: &str) -> Value {
    let mut pod = yaml(
        "{apiVersion: v1, kind: Pod, metadata: {name: pod, labels: {understudy.dev/group: app}},
          spec: {automountServiceAccountToken: false,
            securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}},
            containers: [{name: app, image: busybox,
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}]}}",
    );
    json_patch::merge(&mut pod, &yaml(changes));
    pod
}

#[tokio::test]
async fn a_bad_resource_is_rejected_with_its_field_named() {
    let site = Site::shared("bad").await;
    let long = "x".repeat(53);
    for (name, spec, field) in [
        ("app", "election: {leaseDuration: -2s}", "spec.election.leaseDuration"),
        ("app", "election: {leaseDuration: '2'}", "spec.election.leaseDuration"),
        ("app", "election: {leaseDuration: 2}", "spec.election.leaseDuration"),
        ("app", "election: {leaseDuration: 100ms}", "spec.election.leaseDuration"),
        ("app", "election: {startupTimeout: -1m}", "spec.election.startupTimeout"),
        ("app", "ports: [{name: a, port: 80}, {name: b, port: 80}]", "spec.ports"),
        ("app", "ports: [{name: a, port: 80}, {name: a, port: 81}]", "spec.ports"),
        ("app", "ports: [{name: a, port: 7300}]", "spec.ports[0].port"),
        ("app", "standby: Warm", "spec.standby"),
        ("app", "notify: [{url: gateway}]", "spec.notify[0].url"),
        (&long, "", "metadata.name"),
    ] {
        let error = site.try_kubectl("apply -f -", &group(name, spec)).await.expect_err(spec);
        assert!(error.contains(field), "{spec}: {error}");
    }
}

#[tokio::test]
async fn the_definitions_apply_explain_themselves_and_fill_in_defaults() {
    let site = Site::shared("defaults").await;
    let manifests = cluster::path("crds/manifests");
    site.kubectl(&format!("apply --dry-run=server -f {}", manifests.display())).await;
    assert!(site.kubectl("explain rg.spec.election.leaseDuration").await.contains("silence"));
    site.apply(&group("app", "")).await;
    assert_eq!(site.kubectl("get rg app -o jsonpath={.spec.election.leaseDuration}").await, "2s");
    assert!(
        site.condition("app", "Ready", "NoMembers").await.contains("understudy.dev/group: app")
    );
    assert!(site.kubectl("get rg").await.contains("NoMembers"));
}

#[tokio::test]
async fn a_pod_is_injected_once_and_only_if_labelled() {
    let site = Site::shared("inject").await;
    site.apply(&group("app", "command: [/start]")).await;
    let once = admit(&site, &pod("{}")).await.unwrap();
    assert_eq!(once["spec"]["initContainers"][0]["name"], "understudy");
    assert_eq!(admit(&site, &once).await.unwrap()["spec"], once["spec"]);
    let plain = admit(&site, &pod("metadata: {labels: null}")).await.unwrap();
    assert_eq!(plain["spec"]["initContainers"], Value::Null);
}

#[tokio::test]
async fn a_pod_that_cannot_be_made_safe_is_refused_with_the_fix() {
    let site = Site::shared("refuse").await;
    site.apply(&group("app", "")).await;
    for (changes, fix) in [
        ("metadata: {labels: {understudy.dev/group: other}}", "ReplicationGroup"),
        ("{}", "set its `command`"),
        ("spec: {shareProcessNamespace: true}", "shareProcessNamespace"),
        ("metadata: {annotations: {understudy.dev/priority: high}}", "whole number"),
    ] {
        let error = admit(&site, &pod(changes)).await.expect_err(changes);
        assert!(error.contains(fix), "{changes}: {error}");
    }
}
