use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::header::{HOST, TRANSFER_ENCODING};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Response, Uri, Version};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tracing::debug;
use understudy_core::Instant;

use super::opening::Opening;
use crate::message::{Body, Failure, Request, headers};
use crate::sockets::Sockets;
use crate::transport::{
    MAX_HEAD_BYTES, MAX_READ_BYTES, Reads, SHARED_WINDOW, STREAM_WINDOW, Scope, Upstream,
    http2_failure,
};
use crate::{Port, Protocol};

/// An idle connection is closed after one to two of these, before any common server would close
/// it just as a request is written.
const IDLE_SWEEP: Duration = Duration::from_millis(400);
/// Long enough for the kernel to repeat a SYN that the app's full backlog dropped.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// An app that has refused a connection is not asked again for this long.
const DOWN_TIME: Duration = Duration::from_millis(5);

/// The connections to one port of the app.
pub(super) struct Pool {
    addresses: Vec<SocketAddr>,
    protocol: Protocol,
    scope: Scope,
    sockets: Arc<Sockets>,
    down_until: Mutex<Instant>,
    http1: Mutex<Kept>,
    http2: tokio::sync::Mutex<Option<(http2::SendRequest<Body>, Reads)>>,
}

#[derive(Default)]
struct Kept {
    /// The most recently used is last. One whose reply is still streaming is here, but not ready.
    connections: Vec<Http1>,
    sweeping: bool,
}

struct Http1 {
    sender: http1::SendRequest<Body>,
    reads: Reads,
    seen_idle: bool,
}

impl Pool {
    pub(super) fn new(port: &Port, pod_ip: IpAddr, scope: Scope, sockets: Arc<Sockets>) -> Self {
        // Some apps listen on the pod's address alone.
        let on_pod_ip = SocketAddr::new(pod_ip, port.app.port());
        let differs = on_pod_ip != port.app && port.app.port() != port.listen.port();
        Self {
            addresses: [port.app].into_iter().chain(differs.then_some(on_pod_ip)).collect(),
            protocol: port.protocol,
            scope,
            sockets,
            down_until: Mutex::default(),
            http1: Mutex::default(),
            http2: tokio::sync::Mutex::default(),
        }
    }

    pub(super) fn is_down(&self) -> bool {
        Instant::now() < *self.down_until.lock()
    }

    pub(super) async fn connect(&self) -> Result<Upstream<TcpStream>, Failure> {
        if self.is_down() {
            return Err(Failure::Unreachable);
        }
        let connecting = async {
            let counted = self.sockets.for_app().ok_or(io::ErrorKind::QuotaExceeded)?;
            let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(&*self.addresses)).await??;
            socket.set_nodelay(true)?;
            io::Result::Ok(Upstream::new(socket, Reads::default(), Some(counted)))
        };
        let connected = self.scope.0.run_until_cancelled(connecting).await;
        connected.ok_or(Failure::Refused)?.map_err(|error| {
            debug!(%error, address = %self.addresses[0], "cannot connect to the app");
            *self.down_until.lock() = Instant::now() + DOWN_TIME;
            Failure::Unreachable
        })
    }

    /// Returns the head of the reply, and the reads of the connection that it came on.
    pub(super) async fn send(
        self: &Arc<Self>,
        mut request: Request,
        opening: &Opening,
    ) -> Result<(Response<Incoming>, Reads), Failure> {
        if self.protocol == Protocol::Grpc {
            return Box::pin(self.send_http2(request, opening)).await;
        }
        // Left alone, hyper would drop the body of a GET that has no length.
        if !request.body().is_end_stream() && headers::content_length(request.headers()).is_none() {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        *request.version_mut() = Version::HTTP_11;
        loop {
            let (mut connection, reused) = match self.take_ready() {
                Some(connection) => (connection, true),
                None => (Box::pin(self.connect_http1(opening)).await?, false),
            };
            match connection.sender.try_send_request(request).await {
                Ok(reply) => {
                    let reads = connection.reads.clone();
                    self.keep(connection);
                    return Ok((reply, reads));
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) if reused => request = unsent,
                    Some(_) => return Err(Failure::Unreachable),
                    None => {
                        debug!(error = ?error.error(), "the app gave no reply");
                        return Err(Failure::Reset);
                    }
                },
            }
        }
    }

    fn take_ready(&self) -> Option<Http1> {
        let connections = &mut self.http1.lock().connections;
        let index = connections.iter().rposition(|connection| connection.sender.is_ready())?;
        Some(connections.remove(index))
    }

    fn keep(self: &Arc<Self>, connection: Http1) {
        let mut kept = self.http1.lock();
        if !connection.sender.is_closed() {
            kept.connections.push(Http1 { seen_idle: false, ..connection });
        }
        if !std::mem::replace(&mut kept.sweeping, true) {
            self.scope.spawn(self.clone().sweep());
        }
    }

    /// Runs only while there are connections, so that an idle proxy never wakes.
    async fn sweep(self: Arc<Self>) {
        loop {
            sleep(IDLE_SWEEP).await;
            let mut kept = self.http1.lock();
            // One that is still streaming finishes its reply and then closes.
            kept.connections.retain_mut(|it| !std::mem::replace(&mut it.seen_idle, true));
            kept.sweeping = !kept.connections.is_empty();
            if !kept.sweeping {
                return;
            }
        }
    }

    async fn connect_http1(&self, opening: &Opening) -> Result<Http1, Failure> {
        let socket = self.connect().await?;
        let (reads, io) = (socket.reads.clone(), TokioIo::new(socket));
        let mut builder = http1::Builder::new();
        builder.max_buf_size(MAX_READ_BYTES).max_header_size(MAX_HEAD_BYTES as usize);
        let (sender, driver) = builder.handshake(io).await.map_err(|_| Failure::Unreachable)?;
        self.scope.spawn(driver.with_upgrades());
        opening
            .may_act()
            .then_some(Http1 { sender, reads, seen_idle: false })
            .ok_or(Failure::Refused)
    }

    async fn send_http2(
        &self,
        mut request: Request,
        opening: &Opening,
    ) -> Result<(Response<Incoming>, Reads), Failure> {
        let host = request.headers_mut().remove(HOST);
        let host = host.and_then(|host| Authority::from_maybe_shared(host).ok());
        let mut uri = request.uri().clone().into_parts();
        uri.scheme = Some(Scheme::HTTP);
        uri.authority = Some(host.unwrap_or(Authority::from_static("localhost")));
        *request.uri_mut() = Uri::from_parts(uri).map_err(|_| Failure::Reset)?;

        let (mut sender, reads) = self.shared_http2().await?;
        if !opening.may_act() {
            return Err(Failure::Refused);
        }
        let reply = sender.try_send_request(request).await.map_err(|it| http2_failure(&it))?;
        Ok((reply, reads))
    }

    async fn shared_http2(&self) -> Result<(http2::SendRequest<Body>, Reads), Failure> {
        let mut shared = self.http2.lock().await;
        if let Some(open) = shared.as_ref().filter(|(sender, _)| !sender.is_closed()) {
            return Ok(open.clone());
        }
        let socket = self.connect().await?;
        let (reads, io) = (socket.reads.clone(), TokioIo::new(socket));
        let (sender, driver) = http2::Builder::new(self.scope.clone())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(SHARED_WINDOW)
            .max_header_list_size(MAX_HEAD_BYTES)
            .handshake(io)
            .await
            .map_err(|_| Failure::Unreachable)?;
        self.scope.spawn(driver);
        Ok(shared.insert((sender, reads)).clone())
    }
}
