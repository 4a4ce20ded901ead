use std::convert::Infallible;
use std::io::Cursor;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{Either, select};
use http::header::CONNECTION;
use http::{HeaderValue, StatusCode, Version};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, join};
use tokio::net::tcp::OwnedReadHalf;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::idle::{IDLE_AFTER, IdleTimer};
use super::normalize::{Origin, normalize};
use super::socket::ClientSocket;
use super::{Client, tcp};
use crate::Protocol;
use crate::message::{Body, BoxError, Reply, Stream, body_from, body_later, boxed, headers};
use crate::seldom::seldom;
use crate::transport::{MAX_HEAD_BYTES, MAX_READ_BYTES, STREAM_WINDOW, Scope};

const HTTP2_PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// Every connection may keep this much of an unfinished head.
const SHORT_HEAD_BYTES: usize = 2048;
const MAX_STREAMS: u32 = 256;
/// Room for a few held uploads, without stopping the connection's other streams.
const CONNECTION_WINDOW: u32 = 16 * STREAM_WINDOW;
/// How long a connection that is new when the sidecar stops has to begin its request.
const LAST_CALL: Duration = Duration::from_millis(250);

/// One client's HTTP connection.
struct Session {
    client: Client,
    origin: Origin,
    /// A request has come since this was last cleared.
    asked: AtomicBool,
    /// Left by the request that switched protocols: the app's bytes, and where the client's go.
    switched: Mutex<Option<(Body, oneshot::Sender<Body>)>>,
}

pub(super) async fn serve(
    client: Client,
    mut reader: OwnedReadHalf,
    socket: ClientSocket,
) -> Result<(), BoxError> {
    let last_call = async {
        client.shared.stopping.cancelled().await;
        sleep(LAST_CALL).await;
    };
    let is_http2 = tokio::select! {
        biased;
        found = timeout(client.shared.limits.head_timeout, is_http2(&mut reader)) => found??,
        () = last_call => return Ok(()),
    };
    let origin = Origin::new(client.ip);
    let session =
        Arc::new(Session { client, origin, asked: false.into(), switched: Mutex::default() });
    if is_http2 {
        Box::pin(serve_http2(session, reader, socket)).await
    } else {
        serve_http1(&session, reader, socket).await
    }
}

/// Waits for the first bytes, so that a silent connection costs no buffers.
async fn is_http2(reader: &mut OwnedReadHalf) -> Result<bool, BoxError> {
    let mut start = [0; HTTP2_PREFACE.len()];
    loop {
        let length = reader.peek(&mut start).await?;
        if length == 0 || length == start.len() || !HTTP2_PREFACE.starts_with(&start[..length]) {
            return Ok(start == *HTTP2_PREFACE);
        }
        // The socket stays readable, so there is no event to wait for.
        sleep(Duration::from_millis(100)).await;
    }
}

/// How a spell of hyper's work on an HTTP/1 connection ended.
enum Spell {
    Closed,
    /// The client is quiet, or has switched protocols. These bytes are read but not yet used.
    Interrupted(Bytes),
}

async fn serve_http1(
    session: &Session,
    mut reader: OwnedReadHalf,
    socket: ClientSocket,
) -> Result<(), BoxError> {
    let shared = &session.client.shared;
    let (mut unused, mut waiting_since) = (Bytes::new(), Instant::now());
    let mut _kept;
    loop {
        let spell = Box::pin(run_http1(session, unused, &mut reader, &socket)).await?;
        let Spell::Interrupted(rest) = spell else { return Ok(()) };
        unused = rest;
        let switched = session.switched.lock().take();
        if let Some((outbound, to_app)) = switched {
            let (inbound, line) = body_from(unused, reader);
            let _ = to_app.send(inbound);
            return Box::pin(tcp::relay(&session.client, outbound, socket, line)).await;
        }

        _kept = shared.unfinished_heads.add(unused.len() as u64);
        let crowded = shared.unfinished_heads.get() > shared.limits.unfinished_head_bytes;
        if crowded && unused.len() > SHORT_HEAD_BYTES {
            shared.metrics.rejected(&session.client.port.config.name, "TooManySlowHeads");
            return Ok(());
        }
        if session.asked.swap(false, Relaxed) {
            waiting_since = Instant::now();
        }
        let deadline = waiting_since + shared.limits.head_timeout;
        let mut next = [0];
        let more = tokio::select! {
            biased;
            more = timeout_at(deadline, reader.peek(&mut next)) => more.unwrap_or(Ok(0))?,
            () = shared.stopping.cancelled() => 0,
        };
        if more == 0 || Instant::now() >= deadline {
            return Ok(());
        }
    }
}

async fn run_http1(
    session: &Session,
    unused: Bytes,
    reader: &mut OwnedReadHalf,
    socket: &ClientSocket,
) -> Result<Spell, BoxError> {
    let io = TokioIo::new(join(Cursor::new(unused).chain(reader), socket.clone()));
    let mut connection = http1::Builder::new()
        .timer(IdleTimer(socket.clone()))
        .header_read_timeout(IDLE_AFTER)
        .max_header_size(MAX_HEAD_BYTES as usize)
        .max_buf_size(MAX_READ_BYTES)
        .serve_connection(io, service_fn(|request| session.answer(request)));
    let stopping = seldom(session.client.shared.stopping.cancelled());
    let outcome = match select(&mut connection, stopping).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right(_) => {
            Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await
        }
    };
    match outcome {
        Ok(()) if session.switched.lock().is_none() => Ok(Spell::Closed),
        // A bad head has been answered, and a reset could destroy the answer.
        Err(error) if error.is_parse() => Ok(Spell::Closed),
        Err(error) if !error.is_timeout() => Err(error.into()),
        _ => Ok(Spell::Interrupted(Bytes::copy_from_slice(&connection.into_parts().read_buf))),
    }
}

async fn serve_http2(
    session: Arc<Session>,
    reader: OwnedReadHalf,
    socket: ClientSocket,
) -> Result<(), BoxError> {
    // A client that is gone takes its requests with it.
    let scope = Scope::default();
    let _abandon = scope.0.clone().drop_guard();
    let service = service_fn(|request| {
        let session = session.clone();
        async move { session.answer(request).await }
    });
    let connection = http2::Builder::new(scope)
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buf_size(STREAM_WINDOW as usize)
        .serve_connection(TokioIo::new(join(reader, socket)), service);
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        outcome = &mut connection => Ok(outcome?),
        () = seldom(session.client.shared.leaving.cancelled()) => {
            connection.as_mut().graceful_shutdown();
            Ok(connection.await?)
        }
    }
}

impl Session {
    async fn answer(&self, request: http::Request<Incoming>) -> Result<Reply, Infallible> {
        let Client { shared, port, .. } = &self.client;
        self.asked.store(true, Relaxed);
        let mut request = request.map(boxed);
        let is_http1 = request.version() != Version::HTTP_2;
        let is_grpc =
            !is_http1 && headers::content_type_starts_with(request.headers(), "application/grpc");
        let may_upgrade = port.config.protocol == Protocol::Http;
        let mut to_app = None;
        let outcome = match normalize(&mut request, &self.origin, may_upgrade) {
            Ok(upgrading) => {
                if upgrading {
                    let (inbound, sender) = body_later();
                    (*request.body_mut(), to_app) = (inbound, Some(sender));
                }
                self.client.dispatch(request).await
            }
            Err(rejection) => Err(self.client.count(rejection)),
        };
        let mut reply = outcome.unwrap_or_else(|rejection| rejection.reply(is_grpc));

        if let Some(stream) = Stream::of(reply.headers()) {
            reply = reply.map(|body| stream.end_on(&shared.stopping, body));
        }
        if let Some(to_app) = to_app
            && headers::restore_upgrade(reply.headers_mut())
        {
            *reply.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            *self.switched.lock() = Some((std::mem::take(reply.body_mut()), to_app));
        } else if is_http1 && shared.leaving.is_cancelled() {
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(reply)
    }
}
