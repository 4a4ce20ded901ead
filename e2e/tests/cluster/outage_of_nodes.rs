//! Nodes that lose power, or are drained.

use futures::future::join_all;
use understudy_e2e::cluster::{self, WORKERS};
use understudy_e2e::{Load, Site, Specimen, http, secs, until};

use crate::moves::{WRITES, assert_unnoticed};

#[tokio::test]
async fn the_app_survives_the_loss_of_its_node_which_returns_as_a_replica() {
    let site = Site::exclusive("power").await;
    let app = Specimen::deployment(&site, 3).apply(&site).await;
    let members = site.healthy("app", 3).await;
    let (old, own_service) = (&members[0], site.service("own").await);
    for member in &members {
        assert_eq!(http::get(member.address(app.port), "/").await.unwrap(), old.name);
    }

    let load = Load::start(own_service, &["/write"; 2], secs(1));
    cluster::control(&["crash", &old.node]).await;
    let new = site.successor("app", old).await;
    assert_eq!(http::get(new.address(app.port), "/").await.unwrap(), new.name);
    until("the dead pod to be unready", async || {
        site.member(&old.name).await.filter(|it| !it.ready)
    })
    .await;
    let node = site.kubectl(&format!("get node {} --no-headers", old.node)).await;
    assert!(node.contains(" Ready "), "it was we who noticed, not the node controller: {node}");
    for service in [own_service, site.service("app-primary").await] {
        until("the Service to send only to the living", async || {
            for _ in 0..30 {
                let pod = http::Client::new(secs(1)).send("GET", service, "/", "").await.ok()?;
                assert_eq!(pod, new.name);
            }
            Some(())
        })
        .await;
    }

    cluster::control(&["boot", &old.node]).await;
    assert_eq!(site.healthy("app", 3).await[0].name, new.name);
    app.assert_delivered_once(&load.stop().await);
    app.assert_never_ran_twice();
    assert!(site.kubectl("events --for rg/app").await.contains("Failover"));
}

#[tokio::test]
async fn draining_the_primarys_node_goes_unnoticed() {
    let site = Site::exclusive("drain").await;
    let app = Specimen::deployment(&site, 3).apply(&site).await;
    site.healthy("app", 3).await;
    let load = Load::start(site.service("own").await, &WRITES, secs(40));
    for size in [3, 2] {
        site.kubectl(&format!("scale deploy/app --replicas={size}")).await;
        let node = site.healthy("app", size).await.remove(0).node;
        site.kubectl(&format!("drain {node} --delete-emptydir-data --pod-selector=app=specimen"))
            .await;
        site.kubectl(&format!("uncordon {node}")).await;
        site.healthy("app", size).await;
    }
    assert_unnoticed(&app, load).await;
}

#[tokio::test]
async fn a_group_comes_back_by_itself_after_every_node_has_lost_power() {
    let site = Site::exclusive("blackout").await;
    let app = Specimen::stateful_set(&site, 3).with_state_volume().await.apply(&site).await;
    site.healthy("app", 3).await;
    let term = site.term("app").await;
    until("the app", async || app.events("tick").pop()).await;

    for action in ["crash", "boot"] {
        join_all(WORKERS.map(async |node| cluster::control(&[action, node]).await)).await;
    }
    until("a new term", async || app.events("tick").pop().filter(|tick| tick.term > term)).await;
    site.healthy("app", 3).await;
    app.assert_never_ran_twice();
}
