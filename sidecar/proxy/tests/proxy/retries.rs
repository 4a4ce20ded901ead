use std::time::Instant;

use http::Method;
use tokio::io::AsyncWriteExt;
use understudy_core::Backoff;
use understudy_proxy::{Cause, Policy, Retry, Timeouts};

use crate::client::{app_of, get, pattern, post, read_head, request};
use crate::group::{Group, ms, soon, stays_pending};

const OK: &[u8] = b"HTTP/1.1 200 OK\r\napp: 0\r\ncontent-length: 0\r\n\r\n";

fn retrying(cause: Cause, max_retries: u32, backoff: Backoff) -> Policy {
    let retry = Retry { on: vec![cause], max_retries, backoff, ..Retry::default() };
    Policy { retry, ..Policy::default() }
}

#[tokio::test]
async fn a_chosen_status_is_retried_with_backoff_by_one_sidecar_only() {
    let group = Group::start(2).await;
    group.set_policy(&retrying(Cause::Status(503), 20, Backoff::doubling(ms(2), ms(16))));
    group[0].app.answer_with(503);
    let started = Instant::now();
    let reply = group[1].call(request(Method::PUT, "/", pattern(50_000))).await;
    assert!(started.elapsed() >= ms(2 + 4 + 8 + 17 * 16));
    assert!(reply.status() == 503 && *reply.body() == pattern(50_000));
    assert_eq!(group.deliveries(), [21, 0]);
    assert_eq!([0, 1].map(|member| group[member].metric("proxy_retries_total")), [0.0, 20.0]);
    assert_eq!(group[1].metric(r#"proxy_requests_total{port="http",code="5xx"}"#), 1.0);
}

#[tokio::test]
async fn other_statuses_posts_and_large_bodies_are_sent_once() {
    let group = Group::start(2).await;
    group.set_policy(&retrying(Cause::Status(503), 3, Backoff::doubling(ms(1), ms(1))));
    let large = request(Method::PUT, "/", pattern(2 << 20));
    for (status, request) in [(502, get("/")), (503, post("/", "x")), (503, large)] {
        group[0].app.answer_with(status);
        assert_eq!(group[1].call(request).await.status(), status);
    }
    assert_eq!(group.deliveries(), [3, 0]);
}

#[tokio::test]
async fn a_failing_app_gets_no_more_extra_load_than_the_budget() {
    let group = Group::start(2).await;
    group.set_policy(&retrying(Cause::Status(503), 5, Backoff::doubling(ms(1), ms(1))));
    group[0].app.answer_with(503);
    for _ in 0..25 {
        for reply in [(); 20].map(|()| group[1].send(get("/"))) {
            assert_eq!(reply.await.unwrap().status(), 503);
        }
    }
    let extra = group.deliveries()[0] - 500;
    assert!((50..=100).contains(&extra), "{extra}");
}

#[tokio::test]
async fn an_attempt_that_times_out_is_cancelled_before_the_next_begins() {
    for entry in [0, 1] {
        let group = Group::start(2).await;
        group[entry].call(get("/")).await;
        let mut policy = retrying(Cause::Timeout, 2, Backoff::doubling(ms(25), ms(25)));
        policy.timeouts.attempt = Some(ms(250));
        group.set_policy(&policy);
        assert_eq!(group[entry].call(get("/wait")).await.status(), 504);
        let beside: Vec<_> = group[0].app.seen().iter().map(|seen| seen.beside).collect();
        assert_eq!(beside, [0; 4]);
    }
}

#[tokio::test]
async fn the_request_timeout_covers_all_retries() {
    let group = Group::start(1).await;
    let timeouts = Timeouts { request: Some(ms(100)), ..Timeouts::default() };
    let patient = retrying(Cause::Status(503), 3, Backoff::doubling(ms(60_000), ms(60_000)));
    group.set_policy(&Policy { timeouts, ..patient });
    group[0].app.answer_with(503);
    assert_eq!(group[0].call(get("/")).await.status(), 504);
}

#[tokio::test]
async fn an_app_that_closes_idle_connections_fails_no_post() {
    let group = Group::start(1).await;
    let app = group[0].impersonate_app().await;
    for _ in 0..5 {
        let reply = group[0].send(post("/", ""));
        let mut socket = soon(app.accept()).await.unwrap().0;
        read_head(&mut socket).await;
        socket.write_all(OK).await.unwrap();
        assert_eq!(app_of(&reply.await.unwrap()), 0);
        socket.shutdown().await.unwrap();
        assert_eq!(crate::client::read_rest(&mut socket).await, "");
    }
}

#[tokio::test]
async fn when_the_app_reads_a_request_and_closes_a_get_is_repeated_and_a_post_is_not() {
    let group = Group::start(2).await;
    let app = group[0].impersonate_app().await;
    let next_request = async || {
        let mut socket = soon(app.accept()).await.unwrap().0;
        read_head(&mut socket).await;
        socket
    };
    let reply = group[1].send(get("/"));
    drop(next_request().await);
    let mut socket = next_request().await;
    socket.write_all(OK).await.unwrap();
    assert_eq!(app_of(&reply.await.unwrap()), 0);

    let reply = group[1].send(post("/", ""));
    tokio::select! {
        _ = read_head_or_wait(&mut socket) => drop(socket),
        _ = next_request() => {}
    }
    assert_eq!(reply.await.unwrap().status(), 502);
    stays_pending(app.accept()).await;
}

/// On a slow machine the proxy may have let the idle connection go.
async fn read_head_or_wait(socket: &mut tokio::net::TcpStream) {
    if socket.peek(&mut [0]).await.unwrap() == 0 {
        std::future::pending().await
    }
    read_head(socket).await;
}
