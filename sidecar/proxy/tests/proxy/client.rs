use std::net::SocketAddr;

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_tungstenite::WebSocketStream;

use crate::app::{Body, full};
use crate::group::{HTTP, Pod, TCP, soon};

pub(crate) fn request(method: Method, path: &str, body: impl Into<Bytes>) -> Request<Body> {
    Request::builder().method(method).uri(path).header("host", "test").body(full(body)).unwrap()
}

pub(crate) fn get(path: &str) -> Request<Body> {
    request(Method::GET, path, "")
}

pub(crate) fn post(path: &str, body: impl Into<Bytes>) -> Request<Body> {
    request(Method::POST, path, body)
}

/// Bytes in which a lost, repeated or misplaced piece shows.
pub(crate) fn pattern(length: usize) -> Bytes {
    let block: Vec<u8> = (0..251).collect();
    Bytes::from(block.repeat(length / block.len() + 1)).slice(..length)
}

pub(crate) async fn connect(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

pub(crate) async fn http1(address: SocketAddr) -> http1::SendRequest<Body> {
    let (sender, driver) = http1::handshake(TokioIo::new(connect(address).await)).await.unwrap();
    tokio::spawn(driver);
    sender
}

pub(crate) async fn http2(address: SocketAddr) -> http2::SendRequest<Body> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let io = TokioIo::new(connect(address).await);
    let (sender, driver) = builder.max_header_list_size(1 << 16).handshake(io).await.unwrap();
    tokio::spawn(driver);
    sender
}

pub(crate) async fn whole(reply: Response<Incoming>) -> Response<Bytes> {
    let (head, body) = reply.into_parts();
    Response::from_parts(head, soon(body.collect()).await.unwrap().to_bytes())
}

/// Which app gave a successful reply.
#[track_caller]
pub(crate) fn app_of<B>(reply: &Response<B>) -> usize {
    assert_eq!(reply.status(), 200);
    reply.headers()["app"].to_str().unwrap().parse().unwrap()
}

/// Reads one HTTP/1 head, and not a byte more.
pub(crate) async fn read_head(socket: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(soon(socket.read_u8()).await.unwrap().into());
    }
    head
}

/// Reads until the other side closes in good order.
pub(crate) async fn read_rest(socket: &mut TcpStream) -> String {
    let mut rest = String::new();
    soon(socket.read_to_string(&mut rest)).await.unwrap();
    rest
}

impl Pod {
    /// A connection to the HTTP port, on which `text` has been sent.
    pub(crate) async fn say(&self, text: &str) -> TcpStream {
        let mut socket = connect(self.at(HTTP)).await;
        socket.write_all(text.as_bytes()).await.unwrap();
        socket
    }

    /// Sends `request` in the background, on a new connection.
    pub(crate) fn send(&self, request: Request<Body>) -> JoinHandle<Response<Bytes>> {
        let address = self.at(HTTP);
        tokio::spawn(async move {
            whole(soon(http1(address).await.send_request(request)).await.unwrap()).await
        })
    }

    pub(crate) async fn call(&self, request: Request<Body>) -> Response<Bytes> {
        self.send(request).await.unwrap()
    }

    /// The body of the reply to a GET, as it comes.
    pub(crate) async fn watch(&self, path: &str) -> Incoming {
        soon(http1(self.at(HTTP)).await.send_request(get(path))).await.unwrap().into_body()
    }

    pub(crate) async fn websocket(&self) -> WebSocketStream<TcpStream> {
        let socket = connect(self.at(HTTP)).await;
        soon(tokio_tungstenite::client_async("ws://test/socket", socket)).await.unwrap().0
    }

    /// A TCP connection, and which app it has reached.
    pub(crate) async fn stream(&self) -> (TcpStream, u8) {
        let mut socket = connect(self.at(TCP)).await;
        let app = soon(socket.read_u8()).await.unwrap();
        (socket, app)
    }
}
