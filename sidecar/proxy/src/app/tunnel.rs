//! Byte streams to the app: TCP connections, and HTTP connections that switched protocols.

use std::io;
use std::pin::pin;

use bytes::Bytes;
use http::StatusCode;
use http::header::UPGRADE;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio_util::sync::CancellationToken;

use super::opening::Opening;
use crate::message::{Body, BoxError, Failure, Line, Reply, body_from, headers, pump};
use crate::transport::Upstream;

/// Sends `inbound` to the app, and returns what the app sends, starting with `first`.
///
/// Each direction ends by itself, so that a half-close gets through.
pub(super) fn open(
    socket: Upstream<TcpStream>,
    first: Bytes,
    inbound: Body,
    opening: &Opening,
) -> Body {
    let (reader, writer) = socket.io.into_split();
    let (outbound, line) = body_from(first, Upstream::new(reader, socket.reads, socket.counted));
    let mut writer = Writer { half: writer, finished: false };
    let retiring = opening.retiring.clone();
    opening.scope.spawn(async move {
        let sending = pump(inbound, &mut writer.half);
        writer.finished = finish(sending, line, retiring).await;
        drop(writer);
    });
    outbound
}

/// Waits for both directions, and returns `false` if the client's side broke off.
async fn finish(
    sending: impl Future<Output = Result<(), BoxError>>,
    mut outbound: Line,
    retiring: CancellationToken,
) -> bool {
    let mut sending = pin!(sending);
    tokio::select! {
        sent = &mut sending => {
            // Even if the app has stopped reading, what it wrote before is still to be passed on.
            let intact = sent.err().is_none_or(|error| error.is::<io::Error>());
            if intact {
                outbound.released().await;
            }
            intact
        }
        half_closed = outbound.released() => {
            if half_closed {
                retiring.run_until_cancelled(sending).await;
            }
            true
        }
    }
}

/// Puts the app's 101 into the proxy's own form, with `body` as what follows it.
pub(super) fn switched(mut reply: Reply, body: Body) -> Result<Reply, Failure> {
    let protocol = reply.headers().get(UPGRADE).cloned().ok_or(Failure::Reset)?;
    *reply.status_mut() = StatusCode::OK;
    reply.extensions_mut().clear();
    headers::strip_hop_by_hop(reply.headers_mut());
    reply.headers_mut().remove(http::header::CONTENT_LENGTH);
    reply.headers_mut().insert(headers::UPGRADE, protocol);
    Ok(reply.map(|_| body))
}

/// Resets the connection if it is dropped unfinished. The reading half may be stuck with a slow
/// client, and the app must not wait for that.
struct Writer {
    half: OwnedWriteHalf,
    finished: bool,
}

impl Drop for Writer {
    fn drop(&mut self) {
        if !self.finished {
            let _ = rustix::net::connect_unspec(self.half.as_ref());
        }
    }
}
