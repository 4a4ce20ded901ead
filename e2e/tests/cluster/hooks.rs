//! Hooks and notifications of a Hot app.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde_json::Value;
use tokio::net::TcpListener;
use understudy_e2e::{Load, Site, Specimen, cluster, http, secs, until};

const HOOKS: &str = "{standby: Hot, hooks: {timeout: 2s, promote: [/specimen, hook, promote],
    follow: [/specimen, hook, follow], demote: [/specimen, hook, demote]}}";

async fn has_run(app: &Specimen, pod: &str, event: &str, times: usize) {
    until(&format!("{event} on {pod}"), async || {
        (app.events(event).iter().filter(|entry| entry.pod == pod).count() >= times).then_some(())
    })
    .await;
}

#[tokio::test]
async fn they_run_in_order_and_no_traffic_reaches_an_app_outside_its_role() {
    let site = Site::shared("hooks").await;
    let app = Specimen::stateful_set(&site, 3).group(HOOKS).apply(&site).await;
    let [old, new, third] = &site.healthy("app", 3).await[..] else { unreachable!() };
    has_run(&app, &third.name, &format!("follow {}", old.name), 1).await;
    let load = Load::start(third.address(app.port), &["/write"; 2], secs(40));
    has_run(&app, &old.name, "write", 1).await;

    site.plugin(&format!("switchover app --to {}", new.name), "").await.unwrap();
    let follow = format!("follow {}", new.name);
    has_run(&app, &old.name, &follow, 1).await;
    has_run(&app, &third.name, &follow, 1).await;
    assert_eq!(app.events("start").len(), 3, "a demoted app needs no restart");
    third.app().unwrap().kill();
    has_run(&app, &third.name, &follow, 2).await;

    assert_eq!(load.stop().await.failures, []);
    app.assert_only_the_last_promoted_took_writes();
    let moves = app.record().into_iter().filter(|entry| entry.event.contains("mote"));
    assert_eq!(Vec::from_iter(moves.map(|entry| entry.pod)), [&*old.name, &old.name, &new.name]);
}

#[tokio::test]
async fn a_hung_promote_yields_and_a_failed_demote_kills() {
    let site = Site::shared("hung").await;
    let app = Specimen::stateful_set(&site, 3).group(HOOKS).apply(&site).await;
    let [old, hung, _] = &site.healthy("app", 3).await[..] else { unreachable!() };
    http::get(old.address(app.port), "/").await.unwrap();
    let demoted = old.app().unwrap();

    app.tell("fail-demote", true);
    app.tell(&format!("hang-promote-{}", hung.name), true);
    _ = site.plugin(&format!("switchover app --to {}", hung.name), "").await;
    assert_ne!(http::get(hung.address(app.port), "/").await.unwrap(), hung.name);
    has_run(&app, &hung.name, "promote", 1).await;
    assert_eq!(demoted.read("status"), "");
    assert!(site.kubectl(&format!("logs {}", old.name)).await.contains("told to fail demote"));
    assert!(site.kubectl(&format!("logs {}", hung.name)).await.contains("the promote hook"));
}

#[tokio::test]
async fn each_new_primary_tells_the_gateway_until_it_listens() {
    let site = Site::shared("notify").await;
    let calls = Arc::new(std::sync::Mutex::new(Vec::new()));
    let heard = calls.clone();
    let gateway = axum::routing::post(async move |Json(news): Json<Value>| {
        let mut calls = calls.lock().unwrap();
        calls.push(news);
        if calls.len() < 3 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
    });
    let listener = TcpListener::bind((cluster::control_plane_ip(), 0)).await.unwrap();
    let notify = format!("notify: [{{url: 'http://{}/'}}]", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, gateway).into_future());
    let call = async |number| {
        let news: Value =
            until("a call", async || heard.lock().unwrap().get(number).cloned()).await;
        (news["primary"].as_str().unwrap().to_owned(), news["term"].as_u64().unwrap())
    };

    Specimen::deployment(&site, 2).group(&notify).apply(&site).await;
    let members = site.healthy("app", 2).await;
    let term = site.term("app").await;
    assert_eq!(call(2).await, (members[0].name.clone(), term));
    site.plugin("switchover app", "").await.unwrap();
    assert_eq!(call(3).await, (members[1].name.clone(), term + 1));
}
