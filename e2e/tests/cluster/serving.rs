//! A healthy group.

use serde_json::json;
use tokio::time::sleep;
use understudy_e2e::cluster::{self, run};
use understudy_e2e::{Member, Site, Specimen, http, secs, yaml};

#[tokio::test]
async fn an_ordered_stateful_set_runs_the_app_once_and_then_writes_nothing() {
    let site = Site::shared("ordered").await;
    let app = Specimen::deployment(&site, 3).workload("kind: StatefulSet").apply(&site).await;
    let members = site.healthy("app", 3).await;
    let (primary, term) = (&members[0].name, site.term("app").await);

    for service in ["own", "app", "app-primary"] {
        assert_eq!(&http::get(site.service(service).await, "/").await.unwrap(), primary);
    }
    for member in &members {
        let leads = member.name == *primary;
        let role = if leads { "Primary" } else { "Replica" };
        let status = json!({"role": role, "primary": primary, "term": term, "readOnly": false});
        assert_eq!(member.api("/v1/status").await, status);
        assert_eq!(member.app().is_some(), leads, "a Cold app runs on the primary only");
        assert_eq!(&http::get(member.address(app.port), "/").await.unwrap(), primary);
        let metrics = http::get(member.address(7301), "/metrics").await.unwrap();
        assert!(metrics.contains(&format!("\nunderstudy_primary {}\n", u8::from(leads))));
    }
    let labelled = site.kubectl("get pods -l understudy.dev/role=primary -o name").await;
    assert_eq!(labelled, format!("pod/{primary}\n"));
    for line in site.kubectl(&format!("logs {primary} -c understudy")).await.lines() {
        assert!(yaml(line)["message"].is_string(), "{line}");
    }
    let shown = yaml(&site.plugin("status -o json", "").await.unwrap());
    assert_eq!(shown["items"][0]["live"][primary]["app"], "Running");
    let everywhere = site.plugin("status -A --context c", "").await.unwrap();
    assert!(everywhere.contains(&format!("{}/app: {primary} leads", site.namespace)));
    site.plugin("status --context absent", "").await.unwrap_err();
    site.plugin("status absent", "").await.unwrap_err();
    let mut complete =
        tokio::process::Command::new(cluster::path("target/debug/kubectl-understudy"));
    complete.args(["__complete", "--", "switchover", "-n", &site.namespace, ""]);
    assert_eq!(run(&mut complete, "").await.unwrap().lines().next(), Some("app"));

    site.condition("app", "Redundant", "InSync").await;
    let versions = "get rg,lease,configmap,secret,service,pods \
        -o jsonpath={.items[*].metadata.resourceVersion}";
    sleep(secs(3)).await;
    let before = site.kubectl(versions).await;
    // Longer than any interval at which a member or the operator might write.
    sleep(secs(7)).await;
    assert_eq!(site.kubectl(versions).await, before);
    app.assert_never_ran_twice();
}

/// Where the sidecar's files are, as seen from here.
fn credentials(member: &Member) -> String {
    let directory = understudy_crds::names::CREDENTIALS_DIRECTORY;
    format!("/proc/{}/root{directory}", member.sidecar().0)
}

#[tokio::test]
async fn the_app_gains_no_rights_and_another_groups_certificate_is_refused() {
    let site = Site::shared("rights").await;
    Specimen::deployment(&site, 2).apply(&site).await;
    site.apply_example("scheduler.yaml").await;
    let members = site.healthy("app", 2).await;
    let stranger = site.healthy("scheduler", 2).await.remove(0);

    let mounts = members[0].app().unwrap().read("mountinfo");
    assert!(!mounts.contains("credentials") && !mounts.contains("serviceaccount"), "{mounts}");
    let rights = async |account: &str| {
        let user = format!("system:serviceaccount:{}:{account}", site.namespace);
        site.kubectl(&format!("auth can-i --list --as {user}")).await
    };
    assert_eq!(rights("default").await, rights("nobody").await);
    let own = understudy_crds::names::object_name("app");
    let granted = rights(&own).await;
    let granted: Vec<_> = granted.lines().filter(|line| line.starts_with(['c', 'l'])).collect();
    assert!(granted.len() == 2 && granted.iter().all(|line| line.contains(&format!("[{own}]"))));

    // curl fails either way, since the port speaks no HTTP; only a refusal is a TLS alert.
    let call = async |with: &Member| {
        let (files, url) = (credentials(with), format!("https://{}", members[0].address(7302)));
        let mut curl = tokio::process::Command::new("curl");
        curl.args(["-ksS", "--max-time", "20", "--noproxy", "*", "--no-alpn", &url]);
        curl.args(["--cert", &format!("{files}/tls.crt"), "--key", &format!("{files}/tls.key")]);
        run(&mut curl, "").await.unwrap_err()
    };
    let (theirs, ours) = (call(&stranger).await, call(&members[1]).await);
    assert!(theirs.contains("alert") && !ours.contains("alert"), "{theirs}{ours}");
}
