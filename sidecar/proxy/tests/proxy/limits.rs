//! Bad and excessive input gets a quick refusal, and costs other clients nothing.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use understudy_proxy::Limits;

use crate::client::{app_of, connect, get, post, read_head, read_rest};
use crate::group::{Group, HTTP, Options, ms, soon, until};

async fn limited(limits: Limits) -> Group {
    Group::start_with(2, Options { limits, ..Options::default() }).await
}

#[tokio::test]
async fn oversized_and_ambiguous_heads_never_reach_the_app() {
    let group = Group::start(2).await;
    for (headers, status) in [
        (format!("Host: a\r\nBig: {}", "x".repeat(70_000)), 431),
        (format!("Host: a{}", "\r\nMany: x".repeat(200)), 431),
        ("Host: a\r\nContent-Length: 1\r\nContent-Length: 2".into(), 400),
        ("Host: a\r\nContent-Length: +1".into(), 400),
        ("Host: a\r\nTransfer-Encoding : chunked".into(), 400),
        ("Host: a\r\nTransfer-Encoding: chunked, identity".into(), 400),
        ("Host: a\r\nTransfer-Encoding: gzip, chunked".into(), 501),
        ("Host: a\r\nHost: b".into(), 400),
        ("No-Host: a".into(), 400),
    ] {
        let mut client = group[1].say(&format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n")).await;
        let head = read_head(&mut client).await;
        assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{headers:.60}: {head}");
    }
    assert_eq!(group.deliveries(), [0, 0]);
    let mut large = get("/");
    large.headers_mut().insert("big", "x".repeat(60_000).parse().unwrap());
    assert_eq!(app_of(&group[1].call(large).await), 0);
}

#[tokio::test]
async fn a_request_with_two_framings_reaches_the_app_with_one_and_ends_its_connection() {
    let group = Group::start(1).await;
    let both = "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n\
                0\r\n\r\nGET /hidden HTTP/1.1\r\nHost: a\r\n\r\n";
    read_rest(&mut group[0].say(both).await).await;
    let [seen] = &group[0].app.seen()[..] else { panic!("not exactly one request") };
    assert!(!seen.headers.contains_key("content-length"));
}

#[tokio::test]
async fn a_head_that_trickles_or_never_starts_is_cut_off() {
    let group = limited(Limits { head_timeout: ms(200), ..Limits::default() }).await;
    for start in ["", "P", "PRI * HT", "GET / HTTP/1.1\r\nSlow: "] {
        let mut client = group[0].say(start).await;
        let (mut reader, mut writer) = client.split();
        let trickling = async {
            while !start.starts_with("GET") || writer.write_u8(b'x').await.is_ok() {
                tokio::time::sleep(ms(20)).await;
            }
        };
        soon(async {
            tokio::select! {
                _ = reader.read_u8() => {}
                () = trickling => {}
            }
        })
        .await;
    }
    assert_eq!(group.deliveries(), [0, 0]);
}

#[tokio::test]
async fn connections_past_the_limit_are_closed_until_there_is_room() {
    let group = limited(Limits { connections: 2, ..Limits::default() }).await;
    let open = [group[0].stream().await, group[0].stream().await];
    assert_eq!(read_rest(&mut connect(group[0].at(HTTP)).await).await, "");
    drop(open);
    until(|| group[0].metric("proxy_connections") == 0.0).await;
    assert_eq!(app_of(&group[0].call(get("/")).await), 0);
}

#[tokio::test]
async fn requests_past_the_limit_are_not_held_and_one_whose_client_left_is_dropped() {
    let mut group = limited(Limits { held: 2, ..Limits::default() }).await;
    group.release(0);
    let patient = group[1].send(post("/", "x"));
    let impatient = group[1].say("DELETE / HTTP/1.1\r\nHost: a\r\n\r\n").await;
    group[1].holds(2).await;
    assert_eq!(group[1].call(get("/")).await.status(), 503);
    drop(impatient);
    group[1].holds(1).await;

    group.elect(0);
    group.open(0);
    assert_eq!(app_of(&patient.await.unwrap()), 0);
    assert_eq!(group.deliveries(), [1, 0]);
}

#[tokio::test]
async fn long_unfinished_heads_share_one_budget_which_short_ones_do_not_need() {
    let group = limited(Limits { unfinished_head_bytes: 100_000, ..Limits::default() }).await;
    let start = |length| format!("GET / HTTP/1.1\r\nHost: a\r\nLong: {}", "x".repeat(length));
    let mut clients = Vec::new();
    for length in [45_000, 45_000, 45_000, 45_000, 100] {
        clients.push(group[0].say(&start(length)).await);
    }
    let cut_off = r#"proxy_rejections_total{port="http",reason="TooManySlowHeads"}"#;
    until(|| group[0].metric(cut_off) == 2.0).await;
    for client in &mut clients {
        _ = client.write_all(b"\r\n\r\n").await;
        _ = soon(client.read_u8()).await;
    }
    assert_eq!(group.deliveries(), [3, 0]);
}
