//! The app behind each proxy. Its replies name it in the header `app`.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::{SinkExt, StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use understudy_core::Member;

pub(crate) const HTTP: u16 = 8080;
pub(crate) const TCP: u16 = 8081;

pub(crate) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

pub(crate) fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub target: String,
    pub headers: HeaderMap,
    /// How many other requests the app was working on.
    pub beside: usize,
}

#[derive(Clone)]
pub(crate) struct App(Arc<State>);

struct State {
    member: Member,
    seen: Mutex<Vec<Seen>>,
    status: AtomicU16,
    permits: Semaphore,
    running: Mutex<CancellationToken>,
    connections: TaskTracker,
    requests: TaskTracker,
    listeners: TaskTracker,
}

impl App {
    pub(crate) fn start(member: &Member) -> Self {
        let app = Self(Arc::new(State {
            member: member.clone(),
            seen: Mutex::default(),
            status: AtomicU16::new(200),
            permits: Semaphore::new(0),
            running: Mutex::default(),
            connections: TaskTracker::new(),
            requests: TaskTracker::new(),
            listeners: TaskTracker::new(),
        }));
        app.restart();
        app
    }

    pub(crate) fn restart(&self) {
        *self.0.running.lock().unwrap() = CancellationToken::new();
        self.listen(HTTP, |app, socket| async move {
            let service = service_fn(|request| app.clone().answer(request));
            let mut server = auto::Builder::new(TokioExecutor::new());
            server.http2().max_header_list_size(1 << 16).max_concurrent_streams(100);
            let _ = server.serve_connection_with_upgrades(TokioIo::new(socket), service).await;
        });
        // Sends its number, echoes, and says goodbye after the client's half-close.
        self.listen(TCP, |app, mut socket| async move {
            let (mut reader, mut writer) = socket.split();
            let _ = writer.write_u8(app.0.member.id.0 as u8).await;
            let _ = tokio::io::copy(&mut reader, &mut writer).await;
            let _ = writer.write_all(b"bye").await;
        });
    }

    pub(crate) async fn kill(&self) {
        self.0.running.lock().unwrap().cancel();
        crate::group::until(|| self.0.listeners.is_empty()).await;
    }

    pub(crate) fn seen(&self) -> Vec<Seen> {
        self.0.seen.lock().unwrap().clone()
    }

    pub(crate) fn deliveries(&self) -> usize {
        self.0.seen.lock().unwrap().len()
    }

    pub(crate) fn forget(&self) {
        self.0.seen.lock().unwrap().clear();
    }

    pub(crate) fn connections(&self) -> usize {
        self.0.connections.len()
    }

    pub(crate) fn answer_with(&self, status: u16) {
        self.0.status.store(status, Relaxed);
    }

    /// Lets that many requests for `/wait` be answered, or pieces of `/pieces` be sent.
    pub(crate) fn proceed(&self, count: usize) {
        self.0.permits.add_permits(count);
    }

    /// A listener in the app's place, once that has been killed.
    pub(crate) fn bind(&self, port: u16) -> TcpListener {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind((self.0.member.ip, port).into()).unwrap();
        socket.listen(1024).unwrap()
    }

    fn listen<F: Future<Output = ()> + Send + 'static>(
        &self,
        port: u16,
        serve: fn(Self, TcpStream) -> F,
    ) {
        let (app, listener) = (self.clone(), self.bind(port));
        let running = self.0.running.lock().unwrap().clone();
        self.0.listeners.spawn(running.clone().run_until_cancelled_owned(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let serving = running.clone().run_until_cancelled_owned(serve(app.clone(), socket));
                app.0.connections.spawn(serving);
            }
        }));
    }

    async fn answer(self, mut request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let (target, headers) = (request.uri().to_string(), request.headers().clone());
        self.0.seen.lock().unwrap().push(Seen { target, headers, beside: self.0.requests.len() });
        let _working = self.0.requests.token();
        let reply = Response::builder()
            .status(self.0.status.load(Relaxed))
            .header("app", self.0.member.id.0);
        let reply = match request.uri().path() {
            "/wait" => {
                self.permit().await;
                reply.body(request.into_body().boxed_unsync())
            }
            "/pieces" => reply.body(self.pieces()),
            "/events" => reply.header("content-type", "text/event-stream").body(self.pieces()),
            "/socket" => {
                let key = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
                self.0.connections.spawn(echo_messages(hyper::upgrade::on(&mut request)));
                let reply = reply.status(101).header("sec-websocket-accept", key);
                reply.header("connection", "upgrade").header("upgrade", "websocket").body(full(""))
            }
            "/echo" => reply.body(request.into_body().boxed_unsync()),
            _ => match request.into_body().collect().await {
                Ok(body) => reply.body(full(body.to_bytes())),
                Err(_) => reply.status(400).body(full("")),
            },
        };
        Ok(reply.unwrap())
    }

    async fn permit(&self) {
        self.0.permits.acquire().await.unwrap().forget();
    }

    fn pieces(&self) -> Body {
        let pieces = stream::unfold(self.clone(), |app| async move {
            app.permit().await;
            Some((Ok(Frame::data(Bytes::from("data: x\n\n"))), app))
        });
        StreamBody::new(pieces).boxed_unsync()
    }
}

async fn echo_messages(upgrade: hyper::upgrade::OnUpgrade) {
    let io = TokioIo::new(upgrade.await.unwrap());
    let mut socket = WebSocketStream::from_raw_socket(io, Role::Server, None).await;
    while let Some(Ok(message)) = socket.next().await {
        let _ = socket.send(message).await;
    }
}
