//! Each protocol, through one sidecar and through two.

use bytes::Bytes;
use futures::channel::mpsc;
use http::{HeaderMap, HeaderValue};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::client::{app_of, get, http2, pattern, post, read_head, read_rest, whole};
use crate::group::{GRPC, Group, HTTP, ms, soon, stays_pending, until};

#[tokio::test]
async fn the_app_gets_the_clients_address_and_none_of_the_headers_meant_for_a_proxy() {
    let group = Group::start(2).await;
    for entry in &group.pods {
        let mut socket = entry
            .say(
                "GET /a%2Fb?q=1 HTTP/1.1\r\nHost: shop\r\nConnection: secret, host, x-forwarded-proto\r\n\
                 Secret: 1\r\nKeep-Alive: 5\r\nX-Forwarded-For: 192.0.2.1\r\nForwarded: for=_a\r\n\
                 Understudy-Job: worker tcp\r\nUnderstudy-Upgrade: h2c\r\nAccept: */*\r\n\r\n",
            )
            .await;
        assert!(read_head(&mut socket).await.starts_with("HTTP/1.1 200"));
        let (seen, client) =
            (group[0].app.seen().pop().unwrap(), socket.local_addr().unwrap().ip());
        let expected = [
            ("host", "shop".into()),
            ("accept", "*/*".into()),
            ("x-forwarded-for", format!("192.0.2.1, {client}")),
            ("x-forwarded-proto", "http".into()),
            ("forwarded", format!("for=_a, for={client}")),
        ];
        let expected =
            expected.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        assert_eq!((&*seen.target, seen.headers), ("/a%2Fb?q=1", HeaderMap::from_iter(expected)));
    }
}

#[tokio::test]
async fn an_app_cannot_pose_as_a_sidecar_that_refused_the_request() {
    let group = Group::start(2).await;
    let app = group[0].impersonate_app().await;
    let reply = group[1].send(post("/", ""));
    let mut socket = soon(app.accept()).await.unwrap().0;
    read_head(&mut socket).await;
    socket
        .write_all(b"HTTP/1.1 204 No Content\r\nunderstudy-failure: refused\r\n\r\n")
        .await
        .unwrap();
    assert_eq!(reply.await.unwrap().status(), 204);
}

#[tokio::test]
async fn an_http2_client_reaches_an_http1_app_with_one_host_and_one_cookie_header() {
    let group = Group::start(2).await;
    for entry in &group.pods {
        let mut request = post("http://shop:81/", pattern(2 << 20));
        *request.headers_mut() = HeaderMap::new();
        request.headers_mut().append("cookie", HeaderValue::from_static("a=1"));
        request.headers_mut().append("cookie", HeaderValue::from_static("b=2"));
        let reply = whole(http2(entry.at(HTTP)).await.send_request(request).await.unwrap()).await;
        assert!(*reply.body() == pattern(2 << 20));
        let headers = group[0].app.seen().pop().unwrap().headers;
        assert_eq!([&headers["host"], &headers["cookie"]], ["shop:81", "a=1; b=2"]);
    }
}

#[tokio::test]
async fn grpc_streams_both_ways_and_keeps_large_trailers_after_any_number_of_messages() {
    let group = Group::start(2).await;
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", 9.into());
    trailers.insert("grpc-message", "x".repeat(32 << 10).parse().unwrap());
    for (entry, messages) in [0, 1].into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 3)]) {
        let (frames, body) = mpsc::unbounded();
        let mut request =
            post("http://test/echo", "").map(|_| StreamBody::new(body).boxed_unsync());
        request.headers_mut().insert("te", HeaderValue::from_static("trailers"));
        let mut sender = http2(group[entry].at(GRPC)).await;
        let mut reply = soon(sender.send_request(request)).await.unwrap().into_body();
        let mut next = async || soon(reply.frame()).await.unwrap().unwrap();
        for _ in 0..messages {
            frames.unbounded_send(Ok(Frame::data(Bytes::from_static(&[0; 5])))).unwrap();
            assert_eq!(*next().await.into_data().unwrap(), [0; 5]);
        }
        frames.unbounded_send(Ok(Frame::trailers(trailers.clone()))).unwrap();
        drop(frames);
        assert!(next().await.into_trailers().unwrap() == trailers);
        assert_eq!(group[0].app.seen().pop().unwrap().headers["te"], "trailers");
    }
}

#[tokio::test]
async fn a_grpc_client_is_told_of_a_failure_in_its_own_terms() {
    let group = Group::start(1).await;
    let mut request = post("http://test/wait", "");
    request.headers_mut().insert("content-type", HeaderValue::from_static("application/grpc"));
    let mut sender = http2(group[0].at(GRPC)).await;
    let reply = sender.send_request(request);
    until(|| group.deliveries() == [1]).await;
    group[0].proxy.close();
    assert_eq!(soon(reply).await.unwrap().headers()["grpc-status"], "14");
}

#[tokio::test]
async fn server_sent_events_arrive_one_by_one_and_a_client_that_leaves_frees_the_app() {
    let group = Group::start(2).await;
    for entry in &group.pods {
        let mut events = entry.watch("/events").await;
        for _ in 0..2 {
            group[0].app.proceed(1);
            let event = soon(events.frame()).await.unwrap().unwrap();
            assert_eq!(event.into_data().unwrap(), "data: x\n\n");
        }
        drop(events);
        until(|| group[0].app.connections() == 0).await;
    }
}

#[tokio::test]
async fn a_client_that_waits_for_100_continue_is_not_stalled() {
    let group = Group::start(2).await;
    for entry in &group.pods {
        let head = "PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\
                    Connection: close\r\n\r\n";
        let mut socket = entry.say(head).await;
        assert_eq!(read_head(&mut socket).await, "HTTP/1.1 100 Continue\r\n\r\n");
        socket.write_all(b"ok").await.unwrap();
        assert!(read_head(&mut socket).await.starts_with("HTTP/1.1 200"));
        assert_eq!(read_rest(&mut socket).await, "ok");
    }
}

#[tokio::test]
async fn an_early_refusal_reaches_the_client_whether_it_waits_or_keeps_uploading() {
    let group = Group::start(2).await;
    let app = group[0].impersonate_app().await;
    for (entry, uploaded) in [(0, 0), (1, 0), (0, 8 << 20), (1, 8 << 20)].repeat(3) {
        let head =
            "PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 99999999\r\n\r\n";
        let mut client = group[entry].say(head).await;
        let refusing = async {
            let mut socket = app.accept().await.unwrap().0;
            read_head(&mut socket).await;
            socket.write_all(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n").await.unwrap();
        };
        let upload = pattern(uploaded);
        soon(async { tokio::join!(refusing, client.write_all(&upload)) }).await.1.unwrap();
        let mut head = read_head(&mut client).await;
        if head.starts_with("HTTP/1.1 100") {
            head = read_head(&mut client).await;
        }
        assert!(head.starts_with("HTTP/1.1 413"), "{head}");
    }
}

#[tokio::test]
async fn firefoxs_upgrade_works_and_bytes_that_come_with_the_101_arrive() {
    let group = Group::start(2).await;
    let app = group[0].impersonate_app().await;
    for entry in &group.pods {
        let asking = "GET / HTTP/1.1\r\nHost: a\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\n";
        let mut client = entry.say(asking).await;
        let mut socket = soon(app.accept()).await.unwrap().0;
        assert!(read_head(&mut socket).await.contains("upgrade: websocket"));
        let agreeing = "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\nfirst";
        socket.write_all(agreeing.as_bytes()).await.unwrap();
        socket.shutdown().await.unwrap();
        assert!(read_head(&mut client).await.starts_with("HTTP/1.1 101"));
        assert_eq!(read_rest(&mut client).await, "first");
        client.write_all(b"last").await.unwrap();
        drop(client);
        assert_eq!(read_rest(&mut socket).await, "last");
    }
}

#[tokio::test]
async fn an_upgrade_that_is_declined_or_is_to_h2c_stays_an_ordinary_request() {
    let group = Group::start(2).await;
    for (entry, protocol) in [(0, "websocket"), (1, "websocket"), (1, "h2c")] {
        let asking = format!(
            "GET / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: {protocol}\r\n\r\n"
        );
        let mut client = group[entry].say(&asking.repeat(2)).await;
        for _ in 0..2 {
            assert!(read_head(&mut client).await.starts_with("HTTP/1.1 200"));
        }
        let headers = group[0].app.seen().pop().unwrap().headers;
        assert_eq!(headers.contains_key("upgrade"), protocol != "h2c");
    }
}

#[tokio::test]
async fn a_message_that_is_cut_short_never_looks_complete_in_either_direction() {
    let group = Group::start(2).await;
    let app = group[0].impersonate_app().await;
    for entry in &group.pods {
        let mut client = entry.say("GET / HTTP/1.0\r\n\r\n").await;
        let mut socket = soon(app.accept()).await.unwrap().0;
        read_head(&mut socket).await;
        socket
            .write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n")
            .await
            .unwrap();
        read_head(&mut client).await;
        drop(socket);
        soon(client.read_to_end(&mut Vec::new())).await.unwrap_err();

        let chunked = "GET / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n";
        let client = entry.say(chunked).await;
        let mut socket = soon(app.accept()).await.unwrap().0;
        read_head(&mut socket).await;
        soon(socket.read_exact(&mut [0; "1\r\nx\r\n".len()])).await.unwrap();
        drop(client);
        soon(socket.read(&mut [0])).await.unwrap_err();
        stays_pending(app.accept()).await;
    }
}

#[tokio::test]
async fn replies_without_a_body_keep_their_length_and_http1_trailers_arrive() {
    let group = Group::start(2).await;
    let app = group[0].impersonate_app().await;
    let with_trailer =
        "200 OK\r\ntrailer: sum\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nsum: 1\r\n\r\n";
    for entry in &group.pods {
        for (method, reply, expected) in [
            ("HEAD", "200 OK\r\ncontent-length: 42\r\n\r\n", "content-length: 42\r\n"),
            ("GET", "304 Not Modified\r\ncontent-length: 42\r\n\r\n", "HTTP/1.1 304"),
            ("GET", "103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\r\nto the end", "to the end"),
            ("GET", with_trailer, "0\r\nsum: 1\r\n"),
        ] {
            let head = format!(
                "{method} / HTTP/1.1\r\nHost: a\r\nTE: trailers\r\nConnection: close\r\n\r\n"
            );
            let mut client = entry.say(&head).await;
            let mut socket = soon(app.accept()).await.unwrap().0;
            read_head(&mut socket).await;
            socket.write_all(format!("HTTP/1.1 {reply}").as_bytes()).await.unwrap();
            drop(socket);
            let received = read_rest(&mut client).await;
            assert!(received.contains(expected), "{received}");
        }
    }
}

#[tokio::test]
async fn tcp_carries_a_large_stream_and_a_half_close() {
    let group = Group::start(2).await;
    for entry in &group.pods {
        let (mut reader, mut writer) = entry.stream().await.0.into_split();
        tokio::spawn(async move { writer.write_all(&pattern(10 << 20)).await });
        let mut echoed = Vec::new();
        soon(reader.read_to_end(&mut echoed)).await.unwrap();
        assert!(echoed == [&pattern(10 << 20)[..], b"bye"].concat());
        until(|| entry.metric("proxy_connections") == 0.0).await;
    }
}

#[tokio::test]
async fn clients_that_do_not_read_hold_up_no_other_on_the_link_that_they_share() {
    let group = Group::start(2).await;
    let mut stalled = Vec::new();
    for _ in 0..4 {
        let (mut stream, _) = group[1].stream().await;
        stays_pending(stream.write_all(&pattern(64 << 20))).await;
        stalled.push(stream);
    }
    assert_eq!(app_of(&group[1].call(get("/")).await), 0);
    assert!(group[0].proxy.drain(crate::group::far_off()).await);
    until(|| group[0].app.connections() == 0).await;
}

#[tokio::test]
async fn pauses_between_requests_within_a_head_and_before_reading_a_reply_lose_nothing() {
    let group = Group::start(1).await;
    let mut client = group[0].say("PUT /a HTTP/1.1\r\nHo").await;
    for piece in
        ["st: a\r\n\r\nPUT /", "b HTTP/1.1\r\nHost: a\r\n\r\n", "PUT /c HTTP/1.1\r\nHost: a\r\n"]
    {
        tokio::time::sleep(ms(200)).await;
        client.write_all(piece.as_bytes()).await.unwrap();
    }
    client.write_all(b"Content-Length: 8000000\r\n\r\n").await.unwrap();
    client.write_all(&pattern(8_000_000)).await.unwrap();
    for _ in 0..3 {
        assert!(read_head(&mut client).await.starts_with("HTTP/1.1 200"));
    }
    for expected in pattern(8_000_000).chunks(2_000_000) {
        tokio::time::sleep(ms(200)).await;
        let mut received = vec![0; expected.len()];
        soon(client.read_exact(&mut received)).await.unwrap();
        assert!(received == expected);
    }
    assert!(group[0].app.seen().iter().map(|seen| &seen.target).eq(["/a", "/b", "/c"]));
}

#[tokio::test]
async fn the_app_never_takes_a_client_for_localhost() {
    let group = Group::start(1).await;
    let app = group[0].impersonate_app().await;
    let _reply = group[0].send(get("/"));
    assert_eq!(soon(app.accept()).await.unwrap().1.ip(), group[0].member.ip);
}

#[tokio::test]
async fn a_connection_that_one_client_has_logged_in_serves_no_other() {
    let group = Group::start(1).await;
    let app = group[0].impersonate_app().await;
    let _first = group[0].say("GET / HTTP/1.1\r\nHost: a\r\nAuthorization: ntlm x\r\n\r\n").await;
    let mut logged_in = soon(app.accept()).await.unwrap().0;
    read_head(&mut logged_in).await;
    logged_in.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    until(|| group[0].metric(r#"proxy_requests_total{port="http",code="2xx"}"#) == 1.0).await;
    let _second = group[0].send(get("/"));
    assert_eq!(read_rest(&mut logged_in).await, "");
}

#[tokio::test]
async fn open_streams_of_other_clients_do_not_use_up_the_apps_limit_for_one_connection() {
    let group = Group::start(1).await;
    let mut streams = Vec::new();
    for _ in 0..3 {
        let mut client = http2(group[0].at(GRPC)).await;
        for _ in 0..70 {
            streams.push(soon(client.send_request(get("http://test/pieces"))).await.unwrap());
        }
    }
    assert_eq!(group[0].app.connections(), 3);
}

#[tokio::test]
async fn an_upload_keeps_only_the_trailers_that_it_announced_and_that_repeat_no_header() {
    let group = Group::start(1).await;
    let app = group[0].impersonate_app().await;
    let upload = "POST / HTTP/1.1\r\nHost: a\r\nTrailer: sum, host\r\nTransfer-Encoding: chunked\r\n\r\n\
                  1\r\nx\r\n0\r\nsum: 1\r\nhost: b\r\nother: 2\r\n\r\n";
    let _client = group[0].say(upload).await;
    let mut socket = soon(app.accept()).await.unwrap().0;
    read_head(&mut socket).await;
    assert_eq!(read_head(&mut socket).await, "1\r\nx\r\n0\r\nsum: 1\r\n\r\n");
}

#[tokio::test]
async fn an_upload_goes_on_to_its_trailers_after_an_early_success() {
    let group = Group::start(1).await;
    let app = group[0].impersonate_app().await;
    for (framing, body) in [
        ("Content-Length: 4", "late"),
        ("Trailer: sum\r\nTransfer-Encoding: chunked", "4\r\nlate\r\n0\r\nsum: 1\r\n\r\n"),
    ] {
        let mut client =
            group[0].say(&format!("POST / HTTP/1.1\r\nHost: a\r\n{framing}\r\n\r\n")).await;
        let mut socket = soon(app.accept()).await.unwrap().0;
        read_head(&mut socket).await;
        socket.write_all(b"HTTP/1.1 202 Fine By Me\r\ncontent-length: 0\r\n\r\n").await.unwrap();
        assert!(read_head(&mut client).await.starts_with("HTTP/1.1 202 Fine By Me"));
        client.write_all(body.as_bytes()).await.unwrap();
        assert_eq!(read_rest(&mut socket).await, body);
    }
}

#[tokio::test]
async fn what_an_app_sends_beyond_its_reply_never_answers_the_next_client() {
    let group = Group::start(1).await;
    let app = group[0].impersonate_app().await;
    let reply = group[0].send(get("/"));
    let mut socket = soon(app.accept()).await.unwrap().0;
    read_head(&mut socket).await;
    socket.write_all(&b"HTTP/1.1 204 No Content\r\n\r\n".repeat(2)).await.unwrap();
    assert_eq!(reply.await.unwrap().status(), 204);
    drop(app);
    group[0].app.restart();
    assert_eq!(app_of(&group[0].call(get("/")).await), 0);
}
