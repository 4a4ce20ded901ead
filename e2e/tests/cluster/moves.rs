//! Planned moves under constant POSTs: none fails, and none is delivered twice.

use understudy_e2e::{Load, Site, Specimen, secs, until};

/// Some requests are always under way in the app when the move begins.
pub(crate) const WRITES: [&str; 4] =
    ["/write", "/write", "/write?milliseconds=200", "/write?milliseconds=200"];

pub(crate) async fn assert_unnoticed(app: &Specimen, load: Load) {
    let outcome = load.stop().await;
    assert_eq!(outcome.failures, []);
    app.assert_delivered_once(&outcome);
    app.assert_never_ran_twice();
}

async fn switch_over_roll_and_shrink(kind: &str, size: usize) {
    let site = Site::shared("moves").await;
    let app = Specimen::deployment(&site, size).workload(&format!("kind: {kind}"));
    let app = app.apply(&site).await;
    let members = site.healthy("app", size).await;
    let load = Load::start(site.service("own").await, &WRITES, secs(40));

    let generation = "get rg app -o jsonpath={.metadata.generation}";
    let said = site.plugin(&format!("switchover app --to {}", members[1].name), "").await.unwrap();
    assert!(said.starts_with(&format!("{} is the primary", members[1].name)), "{said}");
    assert_eq!(site.kubectl(generation).await, "1", "GitOps has nothing to undo");
    let refusal = site.plugin("switchover app --to nobody", "").await.unwrap_err();
    assert!(refusal.contains("the primary stays"), "{refusal}");

    assert_eq!(site.healthy("app", size).await[0].name, members[1].name);
    let term = site.term("app").await;
    site.kubectl(&format!("rollout restart {kind}/app")).await;
    site.kubectl(&format!("rollout status {kind}/app --timeout=180s")).await;
    let renewed = site.healthy("app", size).await;
    assert!(renewed.iter().all(|new| members.iter().all(|old| old.uid != new.uid)));
    assert!(site.term("app").await <= term + 2, "the role moved more often than it had to");

    // Both kinds of workload are made to remove the primary.
    let doomed = renewed.iter().max_by_key(|member| &member.name).unwrap();
    site.plugin(&format!("switchover app --to {}", doomed.name), "").await.unwrap();
    let cheapest = "controller.kubernetes.io/pod-deletion-cost=-1";
    site.kubectl(&format!("annotate pod {} {cheapest}", doomed.name)).await;
    site.kubectl(&format!("scale {kind}/app --replicas={}", size - 1)).await;
    until("the pod to go", async || site.member(&doomed.name).await.is_none().then_some(())).await;
    site.healthy("app", size - 1).await;

    assert_unnoticed(&app, load).await;
    let history = site.status("app").await.unwrap().history;
    assert!(history[1..].iter().all(|change| change.cause == "Handover"), "{history:?}");
}

#[tokio::test]
async fn of_a_stateful_set_of_two() {
    switch_over_roll_and_shrink("StatefulSet", 2).await;
}

#[tokio::test]
async fn of_a_deployment_of_three() {
    switch_over_roll_and_shrink("Deployment", 3).await;
}

#[tokio::test]
#[ignore = "long"]
async fn long_the_other_sizes() {
    tokio::join!(
        switch_over_roll_and_shrink("StatefulSet", 3),
        switch_over_roll_and_shrink("Deployment", 2)
    );
}

#[tokio::test]
async fn a_handover_that_cannot_finish_leaves_a_primary() {
    let site = Site::shared("unfinished").await;
    let app = Specimen::deployment(&site, 2).apply(&site).await;
    let [primary, successor] = &site.healthy("app", 2).await[..] else { unreachable!() };
    let load = Load::start(site.service("own").await, &WRITES, secs(40));

    successor.cut_from_api_server().await;
    let said = site.plugin(&format!("switchover app --to {}", successor.name), "").await;
    assert!(said.unwrap_err().contains("did not take over"));
    assert_eq!(site.healthy("app", 2).await[0].name, primary.name);
    assert_unnoticed(&app, load).await;
}
