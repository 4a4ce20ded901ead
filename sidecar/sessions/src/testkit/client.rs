use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::http::{HeaderMap, Request, Response};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Calls the HTTP API, on a new connection each time.
#[derive(Clone)]
pub struct Client {
    address: SocketAddr,
    headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.text);
        self
    }
}

impl Client {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, headers: Vec::new() }
    }

    pub fn with(&self, name: &'static str, value: impl Into<String>) -> Self {
        Self { headers: [&self.headers[..], &[(name, value.into())]].concat(), ..*self }
    }

    /// `line` is a method and a target, such as `PUT /v1/keys/a`.
    pub async fn try_call(&self, line: &str, body: &str) -> io::Result<Answer> {
        self.call_over(TcpStream::connect(self.address).await?, line, body).await
    }

    pub async fn call(&self, line: &str, body: &str) -> Answer {
        self.try_call(line, body).await.unwrap()
    }

    pub async fn call_over(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        line: &str,
        body: &str,
    ) -> io::Result<Answer> {
        let (parts, body) = self.send(io, line, body).await?.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let text = String::from_utf8_lossy(&body).into();
        Ok(Answer { status: parts.status.into(), headers: parts.headers, text })
    }

    /// Opens a session and returns its id.
    pub async fn open(&self, timeout: &str) -> String {
        let answer =
            self.call("POST /v1/sessions", &format!(r#"{{"timeout": "{timeout}"}}"#)).await;
        answer.is(200).json()["id"].as_str().unwrap().into()
    }

    pub async fn events(&self, target: &str) -> Events {
        let io = TcpStream::connect(self.address).await.unwrap();
        let response = self.send(io, &format!("GET {target}"), "").await.unwrap();
        assert_eq!(response.status(), 200);
        Events { body: response.into_body(), unread: String::new(), last_id: String::new() }
    }

    async fn send(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        line: &str,
        body: &str,
    ) -> io::Result<Response<Incoming>> {
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(io)).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        let (method, target) = line.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(target).header("host", "localhost");
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        let request = request.body(Full::new(Bytes::copy_from_slice(body.as_bytes()))).unwrap();
        sender.send_request(request).await.map_err(io::Error::other)
    }
}

/// A stream of server-sent events.
pub struct Events {
    body: Incoming,
    unread: String,
    pub last_id: String,
}

impl Events {
    /// Such as `Connected` or `Changed /a`, or `None` at the end of the stream.
    pub async fn next(&mut self) -> Option<String> {
        loop {
            while let Some(end) = self.unread.find("\n\n") {
                let event: String = self.unread.drain(..end + 2).collect();
                let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
                self.last_id = field("id: ").unwrap_or(&self.last_id).into();
                if let Some(data) = field("data: ") {
                    let data: Value = serde_json::from_str(data).unwrap();
                    let words = ["event", "path"].map(|name| data[name].as_str().unwrap_or(""));
                    return Some(words.join(" ").trim().into());
                }
            }
            let frame =
                timeout(Duration::from_secs(60), self.body.frame()).await.expect("an event");
            self.unread += str::from_utf8(frame?.ok()?.data_ref()?).unwrap();
        }
    }

    /// Waits for `wanted`. Only changes of connection may come before it.
    pub async fn expect(&mut self, wanted: &str) {
        loop {
            match self.next().await.as_deref() {
                Some(event) if event == wanted => return,
                Some("Connected" | "Disconnected") => {}
                other => panic!("expected {wanted}, got {other:?}"),
            }
        }
    }
}
