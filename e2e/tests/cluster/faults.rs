//! Faults of one pod.

use tokio::time::sleep;
use understudy_e2e::{Fault, Load, Site, Specimen, http, millis, secs, until};

#[tokio::test]
async fn a_primary_that_is_frozen_killed_or_cut_off_is_fenced_before_another_starts() {
    let site = Site::shared("fence").await;
    let app = Specimen::stateful_set(&site, 3).apply(&site).await;
    for fault in [Fault::FrozenSidecar, Fault::Isolation, Fault::Deafness, Fault::KilledSidecar] {
        let old = site.healthy("app", 3).await.remove(0);
        let term = site.term("app").await;
        // Straight to the old primary, as a client with an open connection would.
        let load = Load::start(old.address(app.port), &["/write"; 2], secs(1));
        sleep(millis(300)).await;
        let new_term = until("a new term", async || {
            app.events("tick").into_iter().find(|tick| tick.term > term)
        });
        let first_tick = fault.during(&site, "app", &old, new_term).await;
        site.healthy("app", 3).await;

        let outcome = load.stop().await;
        app.assert_delivered_once(&outcome);
        let late = |(at, _, pod): &&_| *at > first_tick.at && *pod != first_tick.pod;
        assert_eq!(outcome.confirmed.iter().find(late), None, "{fault:?}");
        app.assert_never_ran_twice();
    }
}

#[tokio::test]
async fn the_loss_of_a_replica_or_the_lease_does_not_disturb_the_app() {
    let site = Site::shared("calm").await;
    let app = Specimen::deployment(&site, 3).apply(&site).await;
    let members = site.healthy("app", 3).await;
    let load = Load::start(members[0].address(app.port), &["/write"; 2], secs(30));

    let unready = until("the silent member to leave its Services", async || {
        site.member(&members[1].name).await.filter(|member| !member.ready)
    });
    Fault::FrozenSidecar.during(&site, "app", &members[1], unready).await;
    site.healthy("app", 3).await;
    Fault::DeletedLease.strike(&site, "app", &members[0], secs(3)).await;
    assert_eq!(site.healthy("app", 3).await[0], members[0]);

    assert_eq!(load.stop().await.failures, []);
    assert_eq!(app.events("start").len(), 1);
}

#[tokio::test]
async fn a_primary_that_can_confirm_nothing_is_paused_and_then_resumed() {
    let site = Site::shared("blip").await;
    let app = Specimen::deployment(&site, 2).apply(&site).await;
    let [primary, replica] = &site.healthy("app", 2).await[..] else { unreachable!() };
    let process = until("the app", async || primary.app()).await;

    replica.cut_from_api_server().await;
    let paused = until("a pause", async || process.is_stopped().then_some(()));
    Fault::Isolation.during(&site, "app", primary, paused).await;
    assert_eq!(http::get(primary.address(app.port), "/").await.unwrap(), primary.name);
    assert_eq!(app.events("start").len(), 1);
}

#[tokio::test]
async fn an_app_that_keeps_crashing_gives_up_the_role_which_does_not_spin() {
    let site = Site::shared("crash").await;
    let app = Specimen::stateful_set(&site, 2).apply(&site).await;
    let old = site.healthy("app", 2).await.remove(0);
    app.tell(&format!("fail-start-{}", old.name), true);
    until("the app", async || old.app()).await.kill();
    let new = site.successor("app", &old).await;
    assert_eq!(http::get(old.address(app.port), "/").await.unwrap(), new.name);

    let term = site.term("app").await;
    app.tell("fail-start", true);
    new.app().unwrap().kill();
    assert!(site.condition("app", "Ready", "AppFailing").await.contains("exit status: 1"));
    assert_eq!(site.term("app").await, term, "the other has failed too lately to be tried again");
    app.tell("fail-start", false);
    assert_eq!(http::get(old.address(app.port), "/").await.unwrap(), new.name);
    app.assert_never_ran_twice();
}
