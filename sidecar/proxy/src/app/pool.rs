use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use http::Uri;
use http::header::HOST;
use http::uri::{Authority, Scheme};
use hyper::client::conn::http2;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tracing::debug;
use understudy_core::Instant;

use super::dial::Dialer;
use super::http1::{Answer, Connection, Idle};
use super::opening::Opening;
use crate::balance::{Share, Tally};
use crate::message::{Body, Failure, Request, counted};
use crate::sockets::Sockets;
use crate::transport::{
    MAX_HEAD_BYTES, Reads, SHARED_WINDOW, STREAM_WINDOW, Scope, Upstream, http2_failure,
};
use crate::{Port, Protocol};

/// Long enough for the kernel to repeat a SYN that the app's full backlog dropped.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// An app that has refused a connection is not asked again for this long.
const DOWN_TIME: Duration = Duration::from_millis(5);

/// The connections to one port of the app.
pub(super) struct Pool {
    dialer: Dialer,
    protocol: Protocol,
    scope: Scope,
    sockets: Arc<Sockets>,
    down_until: Mutex<Instant>,
    http1: Arc<Idle>,
    http2: tokio::sync::Mutex<Vec<Http2>>,
}

struct Http2 {
    sender: http2::SendRequest<Body>,
    reads: Reads,
    streams: Tally,
    max_streams: Arc<AtomicUsize>,
}

impl Pool {
    pub(super) fn new(port: &Port, pod_ip: IpAddr, scope: Scope, sockets: Arc<Sockets>) -> Self {
        Self {
            dialer: Dialer::new(port, pod_ip),
            protocol: port.protocol,
            http1: Idle::new(scope.clone()),
            scope,
            sockets,
            down_until: Mutex::default(),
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
            let socket = timeout(CONNECT_TIMEOUT, self.dialer.connect()).await??;
            io::Result::Ok(Upstream::new(socket, Reads::default(), Some(counted)))
        };
        let connected = self.scope.0.run_until_cancelled(connecting).await;
        connected.ok_or(Failure::Refused)?.map_err(|error| {
            debug!(%error, "cannot connect to the app");
            *self.down_until.lock() = Instant::now() + DOWN_TIME;
            Failure::Unreachable
        })
    }

    /// Closes the idle connections in good order, before the end of the scope resets the rest.
    pub(super) fn close_idle(&self) {
        self.http1.clear();
    }

    /// Returns the head of the reply, and the reads of the connection that it came on.
    pub(super) async fn send(
        &self,
        request: Request,
        opening: &Opening,
    ) -> Result<(Answer, Reads), Failure> {
        if self.protocol == Protocol::Grpc {
            return Box::pin(self.send_http2(request, opening)).await;
        }
        let connection = match self.http1.take() {
            Some(connection) => connection,
            None => Box::pin(self.connect_http1(opening)).await?,
        };
        let reads = connection.reads();
        let answer = connection.send(request, &self.http1).await;
        let answer = answer.inspect_err(|error| debug!(%error, "the app gave no reply"));
        Ok((answer.map_err(|_| Failure::Reset)?, reads))
    }

    async fn connect_http1(&self, opening: &Opening) -> Result<Box<Connection>, Failure> {
        let socket = self.connect().await?;
        opening.may_act().then(|| Connection::new(socket, &self.scope)).ok_or(Failure::Refused)
    }

    async fn send_http2(
        &self,
        mut request: Request,
        opening: &Opening,
    ) -> Result<(Answer, Reads), Failure> {
        let host = request.headers_mut().remove(HOST);
        let host = host.and_then(|host| Authority::from_maybe_shared(host).ok());
        let mut uri = request.uri().clone().into_parts();
        uri.scheme = Some(Scheme::HTTP);
        uri.authority = Some(host.unwrap_or(Authority::from_static("localhost")));
        *request.uri_mut() = Uri::from_parts(uri).map_err(|_| Failure::Reset)?;

        let (mut sender, reads, place) = self.http2_stream().await?;
        if !opening.may_act() {
            return Err(Failure::Refused);
        }
        let reply = sender.try_send_request(request).await.map_err(|it| http2_failure(&it))?;
        Ok((Answer::Reply(reply.map(|body| counted(body, place))), reads))
    }

    /// A place on the first connection that has one. Clients that had connections of their own
    /// must not queue behind each other's streams because of the app's limit for one connection.
    async fn http2_stream(&self) -> Result<(http2::SendRequest<Body>, Reads, Share), Failure> {
        let mut connections = self.http2.lock().await;
        connections.retain(|connection| !connection.sender.is_closed());
        let has_room = |it: &Http2| it.streams.get() < it.max_streams.load(Relaxed).max(1) as u64;
        let index = connections.iter().position(has_room).unwrap_or(connections.len());
        if index == connections.len() {
            connections.push(self.connect_http2().await?);
        }
        let Http2 { sender, reads, streams, .. } = &connections[index];
        Ok((sender.clone(), reads.clone(), streams.add(1)))
    }

    async fn connect_http2(&self) -> Result<Http2, Failure> {
        let socket = self.connect().await?;
        let (reads, io) = (socket.reads.clone(), TokioIo::new(socket));
        let (sender, mut driver) = http2::Builder::new(self.scope.clone())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(SHARED_WINDOW)
            .max_header_list_size(MAX_HEAD_BYTES)
            .handshake(io)
            .await
            .map_err(|_| Failure::Unreachable)?;
        let max_streams = Arc::new(AtomicUsize::new(driver.current_max_send_streams()));
        let learned = max_streams.clone();
        self.scope.spawn(poll_fn(move |cx| {
            learned.store(driver.current_max_send_streams(), Relaxed);
            driver.poll_unpin(cx)
        }));
        Ok(Http2 { sender, reads, streams: Tally::default(), max_streams })
    }
}
