//! What has gone wrong in other proxies, through one real sidecar and through two. The test plays
//! both the client and the app.

use std::convert::Infallible;

use bytes::Bytes;
use futures::stream;
use http_body_util::{BodyExt, Empty, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use understudy_e2e::hosted::{APP, APP_HTTP2, GRPC, HTTP, Hosted, local};
use understudy_e2e::{Site, millis, secs};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

struct Line(TcpStream);

impl Line {
    async fn say(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// What comes up to `end`, or up to the end of the connection.
    async fn hear(&mut self, end: &str) -> String {
        let mut heard = String::new();
        while !heard.ends_with(end)
            && let Ok(byte) = timeout(secs(30), self.0.read_u8()).await.expect(&heard)
        {
            heard.push(byte.into());
        }
        heard
    }

    async fn head(&mut self) -> String {
        self.hear("\r\n\r\n").await
    }

    /// The status of the next reply that is not an interim one.
    async fn status(&mut self) -> String {
        loop {
            match &self.head().await[9..12] {
                "100" => {}
                status => return status.into(),
            }
        }
    }
}

fn listen(hosted: &Hosted, port: u16) -> TcpListener {
    let listener = hosted.primary.enter(|| std::net::TcpListener::bind(local(port))).unwrap();
    listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)).unwrap()
}

/// The next request on a new connection to the app.
async fn next_request(app: &TcpListener) -> (Line, String) {
    loop {
        let mut line = Line(timeout(secs(30), app.accept()).await.unwrap().unwrap().0);
        let head = line.head().await;
        if !head.is_empty() {
            return (line, head);
        }
    }
}

#[tokio::test]
async fn closed_connections_interim_replies_upgrades_and_ambiguous_heads_go_right() {
    let site = Site::shared("field").await;
    let hosted = Hosted::start(&site).await;
    let app = listen(&hosted, APP);
    for entry in hosted.entries(HTTP) {
        let ask = async |method: &str, headers: &str| {
            let mut client = Line(TcpStream::connect(entry).await.unwrap());
            client.say(&format!("{method} / HTTP/1.1\r\nHost: a\r\n{headers}\r\n")).await;
            client
        };
        let answer_and_close = async |mut served: Line, reply: &str| {
            served.say(reply).await;
            served.0.shutdown().await.unwrap();
            served.hear("the end").await;
        };

        // The app closes each connection once it is idle.
        for _ in 0..3 {
            let mut client = ask("POST", "").await;
            answer_and_close(next_request(&app).await.0, OK).await;
            assert_eq!(client.status().await, "200");
        }

        // It reads a request, and closes.
        let mut client = ask("GET", "").await;
        drop(next_request(&app).await);
        answer_and_close(next_request(&app).await.0, OK).await;
        assert_eq!(client.status().await, "200");
        let mut client = ask("POST", "").await;
        drop(next_request(&app).await);
        assert_eq!(client.status().await, "502");

        let expecting = "Expect: 100-continue\r\nContent-Length: 4\r\n";
        let mut client = ask("PUT", expecting).await;
        assert_eq!(client.head().await, "HTTP/1.1 100 Continue\r\n\r\n");
        client.say("body").await;
        let (mut served, head) = next_request(&app).await;
        assert!(head.starts_with("PUT "), "the POST came twice");
        assert_eq!(served.hear("body").await, "body");
        answer_and_close(served, OK).await;
        assert_eq!(client.status().await, "200");
        let mut client = ask("PUT", expecting).await;
        next_request(&app).await.0.say(&OK.replace("200 OK", "413 Too Large")).await;
        assert_eq!(client.status().await, "413");

        let upgrade = "Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n";
        let mut client = ask("GET", upgrade).await;
        let mut served = next_request(&app).await.0;
        served.say(&format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\nfirst")).await;
        assert_eq!([client.status().await, client.hear("first").await], ["101", "first"]);

        for framing in ["Content-Length: 1\r\nContent-Length: 2", "Transfer-Encoding : chunked"] {
            assert_eq!(ask("POST", &format!("{framing}\r\n")).await.status().await, "400");
        }
        assert!(timeout(millis(300), next_request(&app)).await.is_err());
    }
}

#[tokio::test]
async fn large_trailers_follow_an_empty_message_and_no_message() {
    let site = Site::shared("trailers").await;
    let hosted = Hosted::start(&site).await;
    let trailers = || {
        let fields = [("grpc-status", "9".into()), ("grpc-message", "x".repeat(32 << 10))];
        HeaderMap::from_iter(fields.map(|(name, it)| (name.parse().unwrap(), it.parse().unwrap())))
    };
    // The path is the number of messages.
    let answer = move |request: Request<Incoming>| async move {
        let count = request.uri().path()[1..].parse().unwrap();
        let messages = (0..count).map(|_| Frame::data(Bytes::from_static(&[0; 5])));
        let frames = messages.chain([Frame::trailers(trailers())]).map(Ok::<_, Infallible>);
        Ok::<_, Infallible>(Response::new(StreamBody::new(stream::iter(frames))))
    };
    let app = listen(&hosted, APP_HTTP2);
    tokio::spawn(async move {
        while let Ok((socket, _)) = app.accept().await {
            let server = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(socket), service_fn(answer)));
        }
    });

    for entry in hosted.entries(GRPC) {
        let socket = TokioIo::new(TcpStream::connect(entry).await.unwrap());
        let mut client = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
        let (mut sender, driver) =
            client.max_header_list_size(64 << 10).handshake(socket).await.unwrap();
        tokio::spawn(driver);
        for messages in [0, 1] {
            let request = Request::post(format!("http://app/{messages}")).header("te", "trailers");
            let reply = sender.send_request(request.body(Empty::<Bytes>::new()).unwrap());
            let body = reply.await.unwrap().collect().await.unwrap();
            assert!(body.trailers() == Some(&trailers()));
            assert_eq!(body.to_bytes().len(), 5 * messages);
        }
    }
}
