//! The procedures of `docs/operations.md`, and deletion.

use std::net::SocketAddr;

use serde_json::json;
use tokio::process::Command;
use understudy_e2e::{Load, Site, Specimen, cluster, http, secs, until};

use crate::findings::GROUP;
use crate::moves::{WRITES, assert_unnoticed};

const LEDGERS: [&str; 2] = ["/ledger/wal", "/ledger/append"];
const JOINED: &str = "spec: {template: {metadata: {labels: {understudy.dev/group: app}}}}";
const APART: &str = "spec: {template: {metadata: {labels: {understudy.dev/group: null}}}}";

async fn record(at: SocketAddr, id: &str) {
    for ledger in LEDGERS {
        http::Client::new(secs(40)).send("POST", at, ledger, id).await.unwrap();
    }
}

async fn assert_holds(at: SocketAddr, ids: &[&str]) {
    for ledger in LEDGERS {
        let stored = until("an answer", async || http::get(at, ledger).await.ok()).await;
        let mut stored: Vec<_> = stored.split_whitespace().collect();
        stored.sort_unstable();
        assert_eq!(stored, ids, "{ledger}");
    }
}

/// Waits for the app to run alone and without a sidecar.
async fn plain_app(site: &Site) -> SocketAddr {
    until("the app by itself", async || {
        let address =
            site.member("app-0").await.filter(|it| it.supervisor().is_none())?.address(8080);
        http::get(address, "/").await.ok().map(|_| address)
    })
    .await
}

async fn scale(site: &Site, replicas: usize) {
    site.kubectl(&format!("scale statefulset app --replicas {replicas}")).await;
    until(&format!("{replicas} pods"), async || {
        (site.kubectl("get pods -o name").await.lines().count() == replicas).then_some(())
    })
    .await;
}

async fn patch(site: &Site, changes: &str) {
    site.try_kubectl("patch statefulset app --patch-file /dev/stdin", changes).await.unwrap();
}

#[tokio::test]
async fn an_app_is_adopted_restored_from_a_backup_and_let_go_with_its_data() {
    let site = Site::shared("adopt").await;
    let mounts = "[{name: shared, mountPath: /shared}, {name: state, mountPath: /data}]";
    let app = Specimen::stateful_set(&site, 1).with_state_volume().await;
    let app = app.group("{stateVolume: null, files: [{path: /data}]}").workload(APART);
    app.container(&format!("volumeMounts: {mounts}")).apply(&site).await;
    record(plain_app(&site).await, "1-alone").await;

    patch(&site, JOINED).await;
    site.healthy("app", 1).await;
    scale(&site, 2).await;
    site.healthy("app", 2).await;
    site.plugin("switchover app", "").await.unwrap();
    let service = site.service("own").await;
    record(service, "2-adopted").await;
    assert_holds(service, &["1-alone", "2-adopted"]).await;

    // A snapshot of a replica's volume, which has yet to publish the last write.
    let (replica, backup) =
        (site.member("app-0").await.unwrap(), cluster::state().join(&site.namespace));
    let volume = format!("/proc/{}/root/volumes/state/.", replica.sidecar().0);
    replica.sidecar().freeze();
    cluster::run(Command::new("cp").args(["-a", &volume]).arg(&backup), "").await.unwrap();
    replica.sidecar().thaw();
    record(service, "3-regretted").await;
    let term = site.term("app").await;

    scale(&site, 0).await;
    site.kubectl("delete pvc state-app-0 state-app-1").await;
    let storage = json!({"storage": "1Gi"});
    let restored = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("{}-restored", site.namespace)}, "spec": {
            "capacity": storage, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": backup},
            "claimRef": {"namespace": site.namespace, "name": "state-app-1"}}},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "state-app-1"}, "spec": {
            "storageClassName": "", "accessModes": ["ReadWriteOnce"], "resources": {"requests": storage}}},
    ]});
    site.apply(&restored.to_string()).await;
    scale(&site, 2).await;
    assert_eq!(site.healthy("app", 2).await[0].name, "app-1", "the empty member does not win");
    assert!(site.term("app").await > term);
    assert_holds(service, &["1-alone", "2-adopted"]).await;
    record(service, "4-restored").await;

    scale(&site, 1).await;
    assert_eq!(site.healthy("app", 1).await[0].name, "app-0");
    patch(&site, APART).await;
    let plain = plain_app(&site).await;
    site.kubectl("delete rg app").await;
    assert_holds(plain, &["1-alone", "2-adopted", "4-restored"]).await;
}

#[tokio::test]
async fn a_deleted_group_runs_its_app_once_at_most_and_can_be_made_again() {
    let site = Site::shared("delete").await;
    let app = Specimen::stateful_set(&site, 3).apply(&site).await;
    let members = site.healthy("app", 3).await;

    // This leaves the group's objects without an owner, as a restore of the namespace does.
    let load = Load::start(site.service("own").await, &WRITES, secs(40));
    site.kubectl("delete rg app --cascade=orphan --timeout 60s").await;
    site.apply(GROUP).await;
    assert_eq!(site.healthy("app", 3).await, members);

    site.kubectl("delete rg app --cascade=foreground --timeout 60s").await;
    let kinds = "lease,secret,configmap,serviceaccount,role,rolebinding,service,pdb";
    until("the adopted objects to go with the group", async || {
        site.kubectl(&format!("get {kinds} -l understudy.dev/member -o name"))
            .await
            .is_empty()
            .then_some(())
    })
    .await;
    assert_eq!(http::get(members[1].address(app.port), "/").await.unwrap(), members[0].name);
    assert_unnoticed(&app, load).await;

    // Nobody can succeed a primary now, and its pod is not replaced.
    site.kubectl(&format!("delete pod {} --timeout 60s", members[0].name)).await;
    until("the pod to be refused", async || {
        site.kubectl("events --for statefulset/app")
            .await
            .contains("there is no ReplicationGroup")
            .then_some(())
    })
    .await;
    assert_eq!(app.events("start").len(), 1);

    site.apply(GROUP).await;
    site.healthy("app", 3).await;
    site.kubectl(&format!("delete namespace {} --timeout 90s", site.namespace)).await;
    app.assert_never_ran_twice();
}
