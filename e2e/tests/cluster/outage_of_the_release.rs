//! Upgrading and removing Understudy itself, under a group that serves.

use std::path::Path;

use k8s_openapi::api::core::v1::Secret;
use tokio::process::Command;
use tokio::time::sleep;
use understudy_e2e::cluster::{self, OPERATOR_NAMESPACE, WORKERS};
use understudy_e2e::{Load, Site, Specimen, http, secs, sized, until, within};

use crate::findings::GROUP;
use crate::moves::{WRITES, assert_unnoticed};
use crate::rotation::renewals;

const LABELLED_POD: &str =
    "run trial --image busybox --labels understudy.dev/group=app --dry-run=server";

async fn sh(directory: &Path, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell
        .current_dir(directory)
        .env("CHECKOUT", cluster::path(""))
        .env("HELM_NAMESPACE", OPERATOR_NAMESPACE);
    cluster::run(shell.args(["-ec", script]), "").await.unwrap()
}

async fn assert_refused(site: &Site, namespace: &str) {
    let pod = r#"--overrides {"spec":{"securityContext":{"runAsNonRoot":true}}}"#;
    let command = format!("-n {namespace} {LABELLED_POD} {pod}");
    // It is never admitted, but the API server may call a webhook that has just been removed.
    until("the admission policy's refusal", async || {
        site.try_kubectl(&command, "").await.unwrap_err().find("got no sidecar")
    })
    .await;
}

#[tokio::test]
async fn an_upgrade_and_an_uninstall_restart_nothing_and_fail_no_request() {
    let site = Site::exclusive("release").await;
    let app = Specimen::stateful_set(&site, 2).apply(&site).await;
    let members = site.healthy("app", 2).await;
    let load = Load::start(site.service("own").await, &WRITES, secs(40));

    // The next version, as a package outside the checkout: another image, and a changed definition.
    let elsewhere = tempfile::tempdir().unwrap();
    let upgrade = format!(
        r#"for node in {}; do
             ctr -a "$CLUSTER_STATE/nodes/$node/containerd.sock" -n k8s.io images tag --force \
               local.test/understudy:dev local.test/understudy:9.0.0
           done
           cp -r "$CHECKOUT/charts/understudy" .
           sed -i 's/^    - rg$/&\n    - rgnext/' understudy/definitions/replicationgroups.yaml
           helm package understudy --version 9.0.0 --app-version 9.0.0
           helm upgrade understudy understudy-9.0.0.tgz --wait --reset-values \
             --set 'watchNamespaces={{{}}},image.pullSecrets={{login}}'"#,
        WORKERS.join(" "),
        site.namespace
    );
    sh(elsewhere.path(), &upgrade).await;
    let names = "get crd replicationgroups.understudy.dev -o jsonpath={.spec.names.shortNames}";
    assert!(site.kubectl(names).await.contains("rgnext"));
    site.condition("app", "PodsCurrent", "PullSecretMissing").await;
    let login = "login --docker-server local.test --docker-username me --docker-password made-up";
    site.kubectl(&format!("-n {OPERATOR_NAMESPACE} create secret docker-registry {login}")).await;
    let stale = site.condition("app", "PodsCurrent", "RestartNeeded").await;
    assert!(stale.contains("app-0, app-1"), "{stale}");
    assert_eq!(site.healthy("app", 2).await, members);
    assert_refused(&site, "default").await;

    site.kubectl("rollout restart statefulset app").await;
    site.condition("app", "PodsCurrent", "Current").await;
    let members = site.healthy("app", 2).await;
    let copy = site.kubectl("get pod app-0 -o jsonpath={.spec.imagePullSecrets[0].name}").await;
    let copy = site.api::<Secret>().get(&copy).await.unwrap().data.unwrap();
    assert!(String::from_utf8_lossy(&copy[".dockerconfigjson"].0).contains("made-up"));
    site.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete secret login")).await;

    let doomed = format!("{}-doomed", site.namespace);
    site.kubectl(&format!("create namespace {doomed}")).await;
    site.try_kubectl(&format!("-n {doomed} apply -f -"), GROUP).await.unwrap();
    sh(elsewhere.path(), "helm uninstall understudy --wait").await;
    assert_refused(&site, &doomed).await;
    site.kubectl(&format!("delete namespace {doomed} --wait=false")).await;
    site.plugin(&format!("switchover app --to {}", members[1].name), "").await.unwrap();
    assert_eq!(http::get(members[0].address(app.port), "/").await.unwrap(), members[1].name);
    site.kubectl(&format!("wait --for delete namespace/{doomed} --timeout 90s")).await;

    cluster::upgrade_chart(&[]).await;
    assert_eq!(site.successor("app", &members[0]).await, members[1]);
    assert_unnoticed(&app, load).await;
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn long_a_group_and_its_namespace_are_deleted_without_the_operator() {
    let site = Site::exclusive("abandon").await;
    let app = Specimen::deployment(&site, 3).apply(&site).await;
    site.healthy("app", 3).await;
    sh(&cluster::state(), "helm uninstall understudy --wait").await;
    site.kubectl("delete rg app --timeout 30s").await;
    site.kubectl("scale deployment app --replicas 5").await;
    until("new pods to be refused", async || {
        site.kubectl("events").await.contains("got no sidecar").then_some(())
    })
    .await;
    site.kubectl(&format!("delete namespace {} --timeout 90s", site.namespace)).await;
    cluster::upgrade_chart(&[]).await;
    assert_eq!(app.events("start").len(), 1);
}

/// Ten minutes is the shortest token that the API server grants.
#[tokio::test]
#[ignore = "takes a quarter of an hour"]
async fn long_credentials_of_ten_minutes_outlast_an_outage_of_nearly_five() {
    let site = Site::exclusive("lifetime").await;
    cluster::upgrade_chart(&["credentialLifetime=10m"]).await;
    // The webhook's certificate, too, is to be one that expires during the test.
    site.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete secret understudy")).await;
    site.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete pods --all")).await;
    cluster::operator_is_whole().await;
    let app = Specimen::stateful_set(&site, 3).apply(&site).await;
    let members = site.healthy("app", 3).await;
    let load = Load::start(site.service("own").await, &WRITES[2..], secs(40));

    let rotations = sized("ROTATIONS", 4);
    within(secs(240 * rotations), "the rotations", async || {
        // Whether or not the pod would be allowed, the webhook must have been reached.
        let answer = site.try_kubectl(LABELLED_POD, "").await.unwrap_err();
        assert!(answer.contains("set its `command`"), "{answer}");
        sleep(secs(2)).await;
        (renewals(&site, &members[0]).await as u64 >= rotations).then_some(())
    })
    .await;
    let operators =
        |count| format!("-n {OPERATOR_NAMESPACE} scale deployment understudy --replicas {count}");
    site.kubectl(&operators(0)).await;
    sleep(secs(280)).await;
    site.plugin(&format!("switchover app --to {}", members[1].name), "").await.unwrap();
    site.kubectl(&operators(2)).await;
    cluster::operator_is_whole().await;

    let restarts = site.kubectl("get pods -o jsonpath={..restartCount}").await;
    assert_eq!(restarts, ["0"; 6].join(" "));
    site.kubectl("scale statefulset app --replicas 4").await;
    site.healthy("app", 4).await;
    site.plugin("switchover app --to app-3", "").await.unwrap();
    assert_unnoticed(&app, load).await;
    cluster::upgrade_chart(&[]).await;
}

/// `make long` installs it beforehand, since the cluster's network cannot reach cargo's registry.
#[tokio::test]
#[ignore = "needs the plugin that `make long` installs"]
async fn long_the_plugin_installs_from_git() {
    let site = Site::shared("install").await;
    site.apply(GROUP).await;
    site.condition("app", "Ready", "NoMembers").await;
    let elsewhere = tempfile::tempdir().unwrap();
    let script = format!(
        r#"PATH=$CHECKOUT/target/installed/bin:$PATH kubectl understudy status -n {}"#,
        site.namespace
    );
    assert!(sh(elsewhere.path(), &script).await.contains("NoMembers"));
}
