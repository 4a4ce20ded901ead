//! The common mistakes show in the status and as Events, each with a fix that works.

use serde_json::json;
use understudy_e2e::{Site, Specimen, until};

pub(crate) const GROUP: &str = "{apiVersion: understudy.dev/v1alpha1, kind: ReplicationGroup,
    metadata: {name: app}, spec: {ports: [{name: http, port: 8080}]}}";

/// Waits for a finding to be both in a condition's message and in a Warning.
async fn reported(site: &Site, condition: &str, reason: &str, fix: &str) {
    until(&format!("{reason}, with {fix:?}"), async || {
        let message = site.status("app").await?.condition(condition)?.message.clone();
        let warnings = site.kubectl("events --for rg/app --types Warning").await;
        let warned = warnings.lines().any(|it| it.contains(reason) && it.contains(fix));
        (message.contains(fix) && warned).then_some(())
    })
    .await;
}

async fn exists(site: &Site, object: &str, expected: bool) {
    until(&format!("{object} to exist: {expected}"), async || {
        (site.try_kubectl(&format!("get {object}"), "").await.is_ok() == expected).then_some(())
    })
    .await;
}

#[tokio::test]
async fn mistakes_in_the_workload_and_its_services() {
    let site = Site::shared("mistakes").await;
    let pod = "{nodeSelector: {kubernetes.io/hostname: n2}, terminationGracePeriodSeconds: 3}";
    let app =
        Specimen::stateful_set(&site, 2).workload(&format!("spec: {{template: {{spec: {pod}}}}}"));
    let app = app.apply(&site).await;
    reported(&site, "Redundant", "MembersOnOneNode", "topologySpreadConstraints").await;
    reported(&site, "PodsCurrent", "GracePeriodTooShort", "terminationGracePeriodSeconds").await;

    let service = |name: &str, cluster_ip: &str, target| {
        let spec = json!({"clusterIP": cluster_ip, "selector": {"app": "specimen"}, "ports": [{"port": 8080, "targetPort": target}]});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
            .to_string()
    };
    site.apply(&service("direct", "", json!(8080))).await;
    site.apply(&service("peers", "None", json!(8080))).await;
    reported(&site, "PodsCurrent", "ServiceBypassesSidecar", "set its targetPort").await;
    reported(&site, "PodsCurrent", "ServiceBypassesSidecar", "it is headless").await;
    let status = site.plugin("status app", "").await.unwrap();
    assert!(status.contains("Service direct goes around the sidecar"), "{status}");

    // Two budgets on one pod would fail every eviction, so the group's gives way to the user's.
    site.kubectl("create pdb users --selector app=specimen --min-available 1").await;
    exists(&site, "pdb app-understudy", false).await;
    site.kubectl("delete pdb users").await;
    exists(&site, "pdb app-understudy", true).await;

    site.apply(&service("direct", "", json!("web"))).await;
    site.kubectl("delete service peers").await;
    let pod = "{nodeSelector: null, terminationGracePeriodSeconds: null}";
    app.workload(&format!("spec: {{template: {{spec: {pod}}}}}")).apply(&site).await;
    site.condition("app", "PodsCurrent", "Current").await;
    site.condition("app", "Redundant", "InSync").await;
}

#[tokio::test]
async fn a_volume_that_is_nearly_full_and_peers_that_cannot_reach_each_other() {
    let site = Site::shared("troubles").await;
    let volumes = "[{name: shared, persistentVolumeClaim: {claimName: shared}},
        {name: small, emptyDir: {medium: Memory, sizeLimit: 128Mi}}]";
    let app = Specimen::stateful_set(&site, 3).group("stateVolume: small");
    app.workload(&format!("spec: {{template: {{spec: {{volumes: {volumes}}}}}}}"))
        .apply(&site)
        .await;
    let members = site.healthy("app", 3).await;

    let volume = format!("/proc/{}/root/volumes/small", members[1].sidecar().0);
    let (space, ballast) = (rustix::fs::statvfs(&volume).unwrap(), format!("{volume}/ballast"));
    std::fs::write(&ballast, vec![0; (space.f_bavail * space.f_frsize) as usize - (8 << 20)])
        .unwrap();
    let fix = format!("{}: volume small has under a tenth", members[1].name);
    reported(&site, "Redundant", "VolumeNearlyFull", &fix).await;
    std::fs::remove_file(ballast).unwrap();
    site.condition("app", "Redundant", "InSync").await;

    members[1].cut_from_peers().await;
    let fix = format!("{} cannot reach the primary", members[1].name);
    reported(&site, "Redundant", "PeersUnreachable", &fix).await;

    // As when they start in a namespace that denies all traffic.
    for member in &members {
        member.cut_from_peers().await;
        member.sidecar().kill();
    }
    reported(&site, "Ready", "PeersUnreachable", "allow TCP ports 7302 to 7305").await;
    for member in &members {
        member.heal().await;
    }
    site.healthy("app", 3).await;
}

#[tokio::test]
async fn objects_of_others_are_left_alone_and_the_groups_own_are_put_right() {
    let site = Site::shared("objects").await;
    site.apply(
        "{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: app-understudy}}",
    )
    .await;
    site.kubectl("create role app-understudy --verb get --resource secrets").await;
    site.kubectl("create secret generic app-understudy --from-literal mine=1").await;
    site.kubectl("create quota none --hard services=0").await;
    site.apply(GROUP).await;
    for kind in ["Lease", "Role", "Secret"] {
        reported(&site, "Ready", "NameTaken", &format!("{kind} app-understudy exists")).await;
        let object = site.kubectl(&format!("get {kind} app-understudy -o yaml")).await;
        assert!(!object.contains("understudy.dev/"), "it was changed: {object}");
        exists(&site, "rolebinding app-understudy", kind == "Secret").await;
        site.kubectl(&format!("delete {kind} app-understudy")).await;
    }
    reported(&site, "Ready", "ObjectRefused", "exceeded quota").await;
    site.kubectl("delete quota none").await;
    site.condition("app", "Ready", "NoMembers").await;

    site.kubectl("delete role app-understudy").await;
    exists(&site, "role app-understudy", true).await;
    site.kubectl(r#"patch service app -p {"spec":{"type":"NodePort","ports":[{"port":8080,"targetPort":1}]}}"#).await;
    until("the port to be put right, and the user's choice of type to stay", async || {
        let seen = site.kubectl("get service app -o jsonpath={.spec.type}:{..targetPort}").await;
        (seen == "NodePort:28080").then_some(())
    })
    .await;
    site.apply(&GROUP.replace("{name: http, port: 8080}", "")).await;
    exists(&site, "service app", false).await;
}
