//! When a session ends, and when it must not.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use understudy_log::testkit::eventually;
use understudy_sessions::testkit::Client;

use crate::group;

/// Opens a session with an ephemeral key `/me` and a watch on `/config`.
async fn settle_in(client: &Client, timeout: &str) -> String {
    let id = client.open(timeout).await;
    client.call(&format!("PUT /v1/keys/me?session={id}"), "here").await.is(201);
    client.call(&format!("PUT /v1/sessions/{id}/watches/config"), "").await.is(204);
    id
}

#[tokio::test]
async fn an_outage_of_the_whole_group_costs_a_session_nothing() {
    let mut group = group(3).await;
    let id = settle_in(&group.client(1), "3s").await;
    group.depose();
    for member in 0..3 {
        group.stop(member).await;
    }
    sleep(Duration::from_secs(9)).await;
    for member in 0..3 {
        group.boot(member).await;
    }
    group.promote(2).await;

    let client = group.client(0);
    client.call(&format!("PUT /v1/sessions/{id}"), "").await.is(204);
    assert_eq!(client.call("GET /v1/keys/me", "").await.text, "here");
    let mut events = client.events(&format!("/v1/sessions/{id}/events")).await;
    client.call("PUT /v1/keys/config", "new").await.is(201);
    events.expect("Created /config").await;
}

#[tokio::test]
async fn after_a_cold_start_the_clocks_wait_for_the_warm_up_but_after_a_failover_they_do_not() {
    let mut group = group(2).await;
    let id = group.client(0).open("2s").await;
    group.config.send_modify(|config| config.warm_up = Duration::from_secs(3600));
    group.depose();
    for member in 0..2 {
        group.boot(member).await;
    }
    group.promote(0).await;
    sleep(Duration::from_secs(3)).await;
    group.client(1).call(&format!("PUT /v1/sessions/{id}"), "").await.is(204);

    group.switch_to(1).await;
    eventually("it expires", || group.sessions(1).store().sessions().is_empty()).await;
}

#[tokio::test]
async fn a_client_cut_off_for_11_s_with_a_timeout_of_10_s_hears_disconnected_and_then_expired() {
    let group = group(3).await;
    let id = settle_in(&group.client(1), "10s").await;
    let mut events = group.client(1).events(&format!("/v1/sessions/{id}/events")).await;
    events.expect("Connected").await;

    group.isolate(1);
    events.expect("Disconnected").await;
    sleep(Duration::from_secs(11)).await;
    // A test process that was frozen meanwhile has restarted the session's clock.
    while group.client(2).call("GET /v1/keys/me", "").await.status != 404 {
        sleep(Duration::from_millis(100)).await;
    }
    group.heal(1);
    assert_eq!(events.next().await.as_deref(), Some("Expired"));
    assert_eq!(events.next().await, None);
    group.client(1).call(&format!("PUT /v1/sessions/{id}"), "").await.is(410);
}

#[tokio::test]
async fn a_client_that_resumes_through_another_member_in_time_loses_nothing() {
    let mut group = group(3).await;
    let id = settle_in(&group.client(0), "30s").await;
    let target = format!("/v1/sessions/{id}/events");
    let mut events = group.client(0).events(&target).await;
    group.client(0).call("PUT /v1/keys/config", "1").await.is(201);
    events.expect("Created /config").await;

    group.stop(0).await;
    group.promote(1).await;
    let other = group.client(2);
    other.call("PUT /v1/keys/config", "2").await.is(200);
    other.call(&format!("PUT /v1/sessions/{id}"), "").await.is(204);
    other.call("GET /v1/keys/me", "").await.is(200);
    other
        .with("last-event-id", events.last_id)
        .events(&target)
        .await
        .expect("Changed /config")
        .await;
    other.with("last-event-id", "99").events(&target).await.expect("Missed").await;
}

#[tokio::test]
async fn a_silent_holders_lock_passes_on_but_never_early() {
    let group = group(2).await;
    let (holder, waiter) = (group.client(1).open("2s").await, group.client(0).open("60s").await);
    let lock = |id: &str, wait: &str| format!("POST /v1/locks/job?session={id}&wait={wait}");
    let first = group.client(1).call(&lock(&holder, "0"), "").await.is(200).json();
    group.client(0).call(&lock(&waiter, "10ms"), "").await.is(409);

    sleep(Duration::from_millis(500)).await;
    let (last_heartbeat, entries) = (Instant::now(), group.log(0).last());
    group.client(1).call(&format!("PUT /v1/sessions/{holder}"), "").await.is(204);
    assert_eq!(group.log(0).last(), entries, "a heartbeat is not logged");

    let second = group.client(0).call(&lock(&waiter, "50s"), "").await.is(200).json();
    assert!(last_heartbeat.elapsed() >= Duration::from_secs(2));
    assert!(second["token"].as_u64() > first["token"].as_u64());
}

#[tokio::test]
async fn a_primary_without_its_mandate_neither_expires_nor_vouches() {
    let group = group(1).await;
    group.config.send_modify(|config| config.hold = Duration::from_millis(200));
    let (client, id) = (group.client(0), group.client(0).open("2s").await);
    group.isolate(0);
    client.call(&format!("PUT /v1/sessions/{id}"), "").await.is(503);
    sleep(Duration::from_secs(3)).await;
    group.heal(0);
    sleep(Duration::from_millis(200)).await;
    client.call(&format!("PUT /v1/sessions/{id}"), "").await.is(204);
}

#[tokio::test]
async fn the_listing_shows_who_holds_what_and_a_session_can_be_ended_from_it() {
    let group = group(2).await;
    let client = group.client(1);
    let id = settle_in(&client, "1h").await;
    client.call(&format!("POST /v1/locks/job?session={id}"), "").await.is(200);
    let listing = client.call("GET /v1/admin/sessions", "").await;
    assert!(!listing.text.contains(&id[16..]), "the secret is shown");
    let row = &listing.json()["sessions"][0];
    assert_eq!((&row["holds"][0], &row["timeout"]), (&"/locks/job".into(), &"60s".into()));

    let guessed = format!("PUT /v1/sessions/{}{}", &id[..16], "0".repeat(32));
    client.call(&guessed, "").await.is(410);
    let mut events = client.events("/v1/keys/locks?watch=once").await;
    client.call(&format!("DELETE /v1/admin/sessions/{}", &id[..16]), "").await.is(204);
    client.call("GET /v1/keys/me", "").await.is(404);
    events.expect("Deleted /locks").await;
}
