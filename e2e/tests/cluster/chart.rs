//! What the chart renders, and what its roles allow.

use std::collections::BTreeSet;

use tokio::process::Command;
use understudy_e2e::cluster::{self, OPERATOR_NAMESPACE};
use understudy_e2e::{Process, Site, Specimen, http, secs, until};

async fn render(values: &str) -> Result<String, String> {
    let mut helm = Command::new("helm");
    helm.args(["template", "trial"]).arg(cluster::path("charts/understudy"));
    cluster::run(helm.args(["--values", "-"]), values).await
}

#[tokio::test]
async fn it_renders_the_same_twice_is_valid_and_refuses_bad_values() {
    let site = Site::shared("chart").await;
    let values = |prometheus: bool| {
        format!(
            "{{watchNamespaces: [default], image: {{pullSecrets: [login]}}, crds: {{install: false}},
              networkPolicy: {{operator: true, memberNamespaces: [default]}},
              monitoring: {{podMonitor: {prometheus}, alerts: {prometheus}, dashboard: true, labels: {{a: b}}}}}}"
        )
    };
    let everything = render(&values(true)).await.unwrap();
    assert_eq!(render(&values(true)).await.unwrap(), everything);
    for kind in ["PodMonitor", "PrometheusRule", "ConfigMap", "NetworkPolicy"] {
        assert!(everything.contains(&format!("\nkind: {kind}\n")), "{kind}");
    }
    // This cluster lacks the Prometheus operator's definitions.
    let built_in = render(&values(false)).await.unwrap();
    site.try_kubectl("-n default create --dry-run=server -f -", &built_in).await.unwrap();

    for (values, cause) in [
        ("watchNamespace: [a]", "watchNamespace"),
        ("operator: {replicas: two}", "replicas"),
        ("credentialLifetime: 5m", "credentialLifetime"),
        ("credentialLifetime: 365d", "credentialLifetime"),
    ] {
        let error = render(values).await.expect_err(values);
        assert!(error.contains(cause), "{values}: {error}");
    }
}

#[tokio::test]
async fn the_roles_allow_what_they_should_and_no_more() {
    let site = Site::shared("roles").await;
    for role in ["view", "edit"] {
        site.kubectl(&format!("create rolebinding {role} --clusterrole {role} --user {role}"))
            .await;
    }
    let operator = format!("system:serviceaccount:{OPERATOR_NAMESPACE}:understudy");
    for (user, action, allowed) in [
        ("view", "list replicationgroups", true),
        ("view", "update loadbalancingpolicies", false),
        ("edit", "create replicationgroups", true),
        ("edit", "delete loadbalancingpolicies", true),
        ("edit", "update replicationgroups --subresource status", false),
        (&operator, "update replicationgroups --subresource status", true),
        (&operator, "update replicationgroups", false),
        (&operator, "list secrets", false),
        (&operator, "delete pods", false),
        (&operator, "create pods --subresource exec", false),
        (&operator, "delete persistentvolumeclaims", false),
        (&operator, "patch statefulsets", false),
        (&operator, "escalate roles", false),
    ] {
        let answer = site.try_kubectl(&format!("auth can-i {action} --as {user}"), "").await;
        assert_eq!(answer.is_ok(), allowed, "{user} may {action}: {answer:?}");
    }
}

#[tokio::test]
async fn every_metric_of_the_alerts_and_the_dashboard_exists() {
    let site = Site::shared("metrics").await;
    let mounts = "[{name: shared, mountPath: /shared}, {name: data, mountPath: /data}]";
    let volumes =
        "[{name: shared, persistentVolumeClaim: {claimName: shared}}, {name: data, emptyDir: {}}]";
    let app = Specimen::deployment(&site, 1).group("files: [{path: /data}]");
    let app = app.workload(&format!("spec: {{template: {{spec: {{volumes: {volumes}}}}}}}"));
    let app = app.container(&format!("volumeMounts: {mounts}")).apply(&site).await;
    let member = site.healthy("app", 1).await.remove(0);
    // A count of rejections exists only once there has been one.
    let client = http::Client::new(secs(40));
    let write = client.send("POST", member.address(app.port), "/write?milliseconds=30000", "cut");
    let crash = until("the write to arrive", async || {
        app.events("write").pop().and_then(|_| member.app()).map(Process::kill)
    });
    assert!(tokio::join!(write, crash).0.unwrap_err().to_string().contains("502"));

    let ready = format!(
        r#"understudy_group_condition{{namespace="{}",group="app",condition="Ready",reason="Serving"}} 1"#,
        site.namespace
    );
    let of_operator = until("the group's condition", async || {
        let operator = cluster::active_operator().await;
        http::get(operator.address(8080), "/metrics").await.ok().filter(|it| it.contains(&ready))
    });
    let exported = of_operator.await + &http::get(member.address(7301), "/metrics").await.unwrap();
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        words.filter(|word| word.starts_with("understudy_")).map(Into::into).collect()
    };
    for file in ["alerts.yaml", "dashboard.json"] {
        let path = cluster::path("charts/understudy/monitoring").join(file);
        let used = names(&std::fs::read_to_string(path).unwrap());
        assert!(
            used.len() > 3 && (&used - &names(&exported)).is_empty(),
            "{:?}",
            &used - &names(&exported)
        );
    }
}
