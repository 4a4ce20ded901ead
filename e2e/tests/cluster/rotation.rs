//! Certificates, their authority and tokens are replaced under a running group.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::{Value, json};
use understudy_e2e::{Load, Member, Site, Specimen, secs, until};

use crate::moves::{WRITES, assert_unnoticed};

const SECRET: &str = "app-understudy";

/// How many times the member has taken up a new certificate.
pub(crate) async fn renewals(site: &Site, member: &Member) -> usize {
    let log = site.kubectl(&format!("logs {} -c understudy", member.name)).await;
    log.matches("took up a new certificate").count()
}

/// Makes the Secret look a year old, and has the operator look at it.
async fn age_credentials(site: &Site, round: usize) {
    let (secrets, long_ago) = (site.api::<Secret>(), "2001-01-01T00:00:00Z");
    let mut secret = secrets.get(SECRET).await.unwrap();
    secret.annotations_mut().insert("understudy.dev/token-due".into(), long_ago.into());
    let stored = secret.data.as_mut().unwrap().get_mut("rotation.v1.json").unwrap();
    let mut state: Value = serde_json::from_slice(&stored.0).unwrap();
    state["rotated"] = json!(long_ago);
    stored.0 = state.to_string().into();
    secrets.replace(SECRET, &Default::default(), &secret).await.unwrap();
    site.kubectl(&format!("annotate rg app --overwrite round={round}")).await;
}

#[tokio::test]
async fn members_take_up_new_credentials_with_no_restart_and_no_failed_request() {
    let site = Site::shared("rotate").await;
    let app = Specimen::stateful_set(&site, 2).apply(&site).await;
    let members = site.healthy("app", 2).await;
    let load = Load::start(site.service("own").await, &WRITES, secs(40));
    let data = async || site.api::<Secret>().get(SECRET).await.unwrap().data.unwrap();
    let first = data().await;
    for round in 1..=2 {
        age_credentials(&site, round).await;
        for member in &members {
            let renewed = async || (renewals(&site, member).await == round).then_some(());
            until("the new certificate to be in use", renewed).await;
        }
    }
    let last = data().await;
    for key in ["ca.crt", "tls.crt", "tls.key", "token"] {
        assert_ne!(first[key], last[key], "{key}");
    }

    // A new member does not trust the certificate that these two began with.
    site.kubectl("scale statefulset app --replicas 3").await;
    assert_eq!(site.healthy("app", 3).await[0], members[0]);
    site.plugin("switchover app --to app-2", "").await.unwrap();
    assert_unnoticed(&app, load).await;
    let restarts = site.kubectl("get pods -o jsonpath={..restartCount}").await;
    assert_eq!(restarts, ["0"; 6].join(" "));
    until("the plugin to show the change, with its cause and its gap", async || {
        let status = site.plugin("status app", "").await.unwrap();
        let mut rows = status.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        rows.any(|row| matches!(row[..], [_, "app-2", "Handover", gap, _] if gap.ends_with("ms")))
            .then_some(())
    })
    .await;
}

/// The steps of `docs/security.md`.
#[tokio::test]
#[ignore = "waits for the sidecars to read their token again"]
async fn long_a_leaked_secret_is_revoked_with_no_failed_request() {
    let site = Site::shared("revoke").await;
    let app = Specimen::stateful_set(&site, 2).apply(&site).await;
    let members = site.healthy("app", 2).await;
    let load = Load::start(site.service("own").await, &WRITES, secs(40));
    let data = async || site.api::<Secret>().get(SECRET).await.unwrap().data.unwrap();
    let leaked = data().await;
    let read =
        format!("get lease {SECRET} --token {}", String::from_utf8_lossy(&leaked["token"].0));
    site.kubectl(&read).await;

    site.kubectl(&format!("delete secret,serviceaccount {SECRET}")).await;
    tokio::time::sleep(secs(90)).await;
    site.try_kubectl(&read, "").await.expect_err("the token is dead");
    let trusted = String::from_utf8_lossy(&data().await["ca.crt"].0).into_owned();
    let mut old =
        std::str::from_utf8(&leaked["ca.crt"].0).unwrap().split_inclusive("END CERTIFICATE");
    assert!(!old.any(|authority| authority.contains("BEGIN") && trusted.contains(authority)));

    site.kubectl("rollout restart statefulset app").await;
    site.kubectl("rollout status statefulset app --timeout 90s").await;
    assert!(site.healthy("app", 2).await.iter().all(|new| !members.contains(new)));
    assert_unnoticed(&app, load).await;
}
