//! Holding, planned moves, and the end of a pod.

use std::collections::HashSet;

use futures::{SinkExt, StreamExt};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::sync::CancellationToken;
use understudy_core::Instant;
use understudy_proxy::{Policy, Timeouts};

use crate::client::{app_of, connect, get, http1, http2, pattern, post, whole};
use crate::group::{Group, HTTP, TCP, far_off, ms, soon, stays_pending, until};

#[tokio::test]
async fn requests_and_connections_wait_until_the_next_primary_is_open_and_listens() {
    let mut group = Group::start(2).await;
    group.release(0);
    group[1].app.kill().await;
    let replies = [0, 1].map(|entry| group[entry].send(post("/", pattern(3 << 20))));
    let mut stream = connect(group[0].at(TCP)).await;
    group[0].holds(2).await;

    group.elect(1);
    group.open(1);
    stays_pending(stream.read_u8()).await;
    group[1].app.restart();
    for reply in replies {
        let reply = reply.await.unwrap();
        assert!(app_of(&reply) == 1 && *reply.body() == pattern(3 << 20));
    }
    assert_eq!(stream.read_u8().await.unwrap(), 1);
    assert_eq!(group.deliveries(), [0, 2]);
}

#[tokio::test]
async fn a_new_primarys_app_gets_nothing_before_it_is_opened_and_the_hold_has_a_limit() {
    let mut group = Group::start(2).await;
    let timeouts = Timeouts { hold: ms(100), ..Timeouts::default() };
    group.set_policy(&Policy { timeouts, ..Policy::default() });
    group.elect(1);
    for entry in &group.pods {
        let reply = entry.call(post("/", "x")).await;
        assert_eq!(reply.status(), 503);
        assert_eq!(reply.headers()["retry-after"], "1");
    }
    assert_eq!(group.deliveries(), [0, 0]);
}

#[tokio::test]
async fn constant_posts_through_every_member_arrive_exactly_once_across_many_moves() {
    let mut group = Group::start(3).await;
    let (stop, mut writers) = (CancellationToken::new(), JoinSet::new());
    for (writer, size) in [0, 10, 100_000, 1 << 20].repeat(3).into_iter().enumerate() {
        let (mut sender, stop) = (http1(group[writer % 3].at(HTTP)).await, stop.clone());
        writers.spawn(async move {
            let (body, mut sent) = (pattern(size), 0);
            while !stop.is_cancelled() {
                sender.ready().await.unwrap();
                let request = post(&format!("/{writer}/{sent}"), body.clone());
                let reply = whole(sender.send_request(request).await.unwrap()).await;
                assert!(reply.status() == 200 && *reply.body() == body, "{:?}", reply.status());
                sent += 1;
            }
            sent
        });
    }
    for turn in 0..12 {
        let before = group.deliveries()[turn % 3];
        until(|| group.deliveries()[turn % 3] > before + 15).await;
        group.hand_over(turn % 3, (turn + 1) % 3).await;
    }
    stop.cancel();
    let sent: usize = soon(writers.join_all()).await.iter().sum();
    let seen = group.pods.iter().flat_map(|pod| pod.app.seen()).map(|seen| seen.target);
    assert_eq!(seen.collect::<HashSet<_>>().len(), sent);
    assert_eq!(group.deliveries().iter().sum::<usize>(), sent);
}

#[tokio::test]
async fn what_waits_at_or_for_the_old_primary_survives_the_exit_of_its_pod() {
    let mut group = Group::start(3).await;
    assert!(group[0].proxy.drain(far_off()).await);
    let replies = [0, 1, 2].map(|entry| group[entry].send(post("/", pattern(5 << 20))));
    for pod in &group.pods {
        pod.holds(1).await;
    }
    group.release(0);
    group.elect(1);
    let proxy = group[0].proxy.clone();
    let mut stopping = tokio::spawn(async move { proxy.shutdown(far_off()).await });
    stays_pending(&mut stopping).await;

    group.open(1);
    assert!(stopping.await.unwrap());
    group.pods[0].exit();
    for reply in replies {
        let reply = reply.await.unwrap();
        assert!(app_of(&reply) == 1 && *reply.body() == pattern(5 << 20));
    }
    assert_eq!(group.deliveries(), [0, 3, 0]);
}

#[tokio::test]
async fn a_drain_waits_for_requests_in_flight_and_an_aborted_move_reopens_the_same_term() {
    let group = Group::start(2).await;
    let in_flight = group[1].send(post("/wait", "x"));
    until(|| group.deliveries()[0] == 1).await;
    let mut draining = Box::pin(group[0].proxy.drain(far_off()));
    stays_pending(&mut draining).await;
    let held = group[1].send(post("/", "y"));
    group[1].holds(1).await;

    group[0].app.proceed(1);
    assert!(draining.await);
    assert_eq!(in_flight.await.unwrap().body(), "x");
    until(|| group[0].app.connections() == 0).await;
    assert_eq!(group.deliveries(), [1, 0]);
    group.open(0);
    assert_eq!(held.await.unwrap().body(), "y");
}

#[tokio::test]
async fn a_request_that_outlasts_the_drain_fails() {
    let group = Group::start(2).await;
    let reply = group[1].send(post("/wait", "x"));
    until(|| group.deliveries()[0] == 1).await;
    assert!(!group[0].proxy.drain(Instant::now() + ms(50)).await);
    assert_eq!(reply.await.unwrap().status(), 502);
    until(|| group[0].app.connections() == 0).await;
}

#[tokio::test]
async fn streams_are_closed_in_good_order_by_a_drain_and_by_the_end_of_their_entry_point() {
    for (entry, by_drain) in [(0, true), (1, true), (1, false)] {
        let group = Group::start(2).await;
        let mut websocket = group[entry].websocket().await;
        websocket.send(Message::binary(pattern(200_000))).await.unwrap();
        assert_eq!(websocket.next().await.unwrap().unwrap().into_data(), pattern(200_000));
        let events = group[entry].watch("/events").await;
        let (mut stream, _) = group[entry].stream().await;

        assert!(match by_drain {
            true => group[0].proxy.drain(far_off()).await,
            false => group[entry].proxy.shutdown(far_off()).await,
        });
        let Some(Ok(Message::Close(Some(close)))) = soon(websocket.next()).await else { panic!() };
        assert_eq!(u16::from(close.code), 1012);
        soon(events.collect()).await.unwrap();
        assert_eq!(soon(stream.read(&mut [0])).await.unwrap(), 0);
        until(|| group[0].app.connections() == 0).await;
    }
}

#[tokio::test]
async fn a_leaving_member_serves_but_sends_its_keep_alive_clients_away() {
    let group = Group::start(2).await;
    let (mut old, mut new) = (http1(group[1].at(HTTP)).await, http2(group[1].at(HTTP)).await);
    assert!(!old.send_request(get("/")).await.unwrap().headers().contains_key("connection"));
    let in_flight = tokio::spawn(new.send_request(get("http://test/wait")));
    until(|| group.deliveries()[0] == 2).await;

    group[1].proxy.leave();
    stays_pending(until(|| old.is_closed())).await;
    let last = old.send_request(get("/")).await.unwrap();
    assert_eq!((app_of(&last), last.headers()["connection"].as_bytes()), (0, &b"close"[..]));
    group[0].app.proceed(1);
    assert_eq!(app_of(&in_flight.await.unwrap().unwrap()), 0);
    until(|| new.is_closed()).await;

    let (mut stream, _) = group[1].stream().await;
    stream.write_u8(7).await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), 7);
}

#[tokio::test]
async fn exchanges_with_a_frozen_primary_end_or_are_retried_when_the_view_replaces_it() {
    for dropped in [true, false] {
        let mut group = Group::start(2).await;
        let timeouts = Timeouts { dead_peer: ms(600_000), ..Timeouts::default() };
        group.set_policy(&Policy { timeouts, ..Policy::default() });
        let (mut stream, _) = group[1].stream().await;
        let (read, write) = (group[1].send(get("/wait")), group[1].send(post("/wait", "x")));
        until(|| group.deliveries()[0] == 2).await;

        let _frozen = group[0].freeze();
        if dropped {
            group.drop_from_views(0);
        }
        group.elect(1);
        group.open(1);
        group[1].app.proceed(2);
        assert_eq!(app_of(&group[1].call(post("/", "new")).await), 1);
        assert_eq!(app_of(&read.await.unwrap()), 1);
        assert_eq!(write.await.unwrap().status(), 502);
        soon(stream.read_u8()).await.unwrap_err();
        assert_eq!(group.deliveries(), [2, 2]);
    }
}

#[tokio::test]
async fn a_shorter_dead_peer_applies_to_open_links_and_ends_only_those_that_are_silent() {
    let group = Group::start(3).await;
    let (_lost, (mut idle, _)) = (group[1].stream().await, group[2].stream().await);
    let timeouts = Timeouts { dead_peer: ms(2000), ..Timeouts::default() };
    group.set_policy(&Policy { timeouts, ..Policy::default() });
    let (_frozen, since) = (group[1].freeze(), std::time::Instant::now());
    until(|| group[0].app.connections() == 1).await;
    assert!(since.elapsed() < Timeouts::default().dead_peer / 2);
    tokio::time::sleep(ms(1000)).await;
    idle.write_u8(7).await.unwrap();
    assert_eq!(idle.read_u8().await.unwrap(), 7);
}

#[tokio::test]
async fn a_drain_ends_before_the_requests_that_it_holds_up_would_fail() {
    let group = Group::start(1).await;
    let _endless = group[0].watch("/pieces").await;
    tokio::time::pause();
    let began = tokio::time::Instant::now();
    assert!(!group[0].proxy.drain(Instant::now() + ms(200_000)).await);
    assert_eq!(began.elapsed().as_secs(), Timeouts::default().hold.as_secs() / 2);
}
