//! Ballots as a user sees them. The election's own tests cover their timing.

use understudy_e2e::{Fault, Site, Specimen, http, secs, until};

#[tokio::test]
async fn a_full_election_names_the_missing_member_and_stays_read_only_until_it_comes() {
    let site = Site::shared("full").await;
    let app = Specimen::stateful_set(&site, 3)
        .group("election: {startupQuorum: All}")
        .workload("spec: {template: {spec: {schedulingGates: [{name: test}]}}}")
        .apply(&site)
        .await;
    let admit = async |pod: &str| {
        let patch = format!(r#"patch pod {pod} -p {{"spec":{{"schedulingGates":null}}}}"#);
        until(pod, async || site.try_kubectl(&patch, "").await.ok()).await;
    };
    admit("app-0").await;
    admit("app-1").await;
    site.kubectl("annotate pod app-1 understudy.dev/priority=200").await;
    until("the absentee to be named", async || {
        let message = site.condition("app", "Ready", "WaitingForMembers").await;
        (message == "the ballot needs 3 members; waiting for app-2").then_some(())
    })
    .await;
    let waiting = site.member("app-0").await.unwrap();
    assert_eq!(waiting.api("/v1/status").await["readOnly"], true);
    assert!(site.plugin("status", "").await.unwrap().contains("waiting for app-2"));
    assert!(app.record().is_empty(), "the app ran with no primary");

    let (held, ()) = tokio::join!(http::get(waiting.address(app.port), "/"), admit("app-2"));
    assert_eq!(held.unwrap(), "app-1", "the request waits, and the highest priority wins");
}

#[tokio::test]
async fn a_stale_member_waits_for_the_data_until_a_person_forces_it() {
    let site = Site::shared("force").await;
    let app = Specimen::stateful_set(&site, 2).with_state_volume().await.apply(&site).await;
    let [old, stale] = &site.healthy("app", 2).await[..] else { unreachable!() };
    let promote = format!("promote app {} --force", stale.name);
    assert!(site.plugin(&promote, "y\n").await.unwrap_err().contains("is alive"));

    let dropped = until("the replica to be dropped", async || {
        site.status("app").await.filter(|status| status.in_sync.as_deref() == Some("1/2"))
    });
    let lose_the_primary = async {
        dropped.await;
        old.cut_from_peers().await;
        old.cut_from_api_server().await;
        old.sidecar().freeze();
    };
    Fault::Partition.during(&site, "app", stale, lose_the_primary).await;
    let log = format!("logs {} -c understudy", stale.name);
    let waits_for = format!("waiting for the in-sync members {}", old.name);
    until("a failed ballot", async || site.kubectl(&log).await.contains(&waits_for).then_some(()))
        .await;

    let warning = site.plugin(&promote, "n\n").await.unwrap_err();
    assert!(warning.contains("NOT in sync") && warning.contains("will be lost"), "{warning}");
    tokio::time::sleep(secs(2)).await;
    assert_eq!(stale.api("/v1/status").await["readOnly"], true);
    site.plugin(&format!("{promote} --yes"), "").await.unwrap();
    assert_eq!(http::get(stale.address(app.port), "/").await.unwrap(), stale.name);
    until("an Event", async || site.kubectl("events --for rg/app").await.find("Forced")).await;
    app.assert_never_ran_twice();
}
