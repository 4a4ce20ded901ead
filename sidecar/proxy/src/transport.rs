//! What the connections to clients, to the app and to other members have in common.

use std::error::Error;
use std::future::poll_fn;
use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::select;
use hyper::client::conn::TrySendError;
use nix::libc::MSG_NOSIGNAL;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::balance::Share;
use crate::message::{Failure, Request};
use crate::seldom::seldom;

/// The largest head of a request or a reply, and the largest set of HTTP/2 trailers.
pub(crate) const MAX_HEAD_BYTES: u32 = 64 * 1024;
/// The most that one read from an HTTP/1 or TCP socket buffers.
pub(crate) const MAX_READ_BYTES: usize = 256 * 1024;
/// How much of one HTTP/2 stream may wait for its reader.
pub(crate) const STREAM_WINDOW: u32 = 256 * 1024;
/// For a connection that many clients share: so wide that stalled streams cannot starve the rest.
pub(crate) const SHARED_WINDOW: u32 = 1 << 30;
const JOINED_BYTES: usize = 1024;

/// Spawns tasks that end when the token is cancelled, which closes their connections.
#[derive(Clone, Default)]
pub(crate) struct Scope(pub CancellationToken);

impl Scope {
    pub(crate) fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        let cancelled = seldom(self.0.clone().cancelled_owned());
        tokio::spawn(select(cancelled, Box::pin(task)).map(drop));
    }
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Scope {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

/// Tells a request that HTTP/2 proves was never processed from one that may have been.
pub(crate) fn http2_failure(error: &TrySendError<Request>) -> Failure {
    let cause = error.error().source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    let turned_away = cause.is_some_and(|cause| {
        cause.is_remote()
            && match cause.reason() {
                Some(h2::Reason::NO_ERROR) => cause.is_go_away(),
                reason => reason == Some(h2::Reason::REFUSED_STREAM),
            }
    });
    if turned_away || error.message().is_some() { Failure::Refused } else { Failure::Reset }
}

/// Writes `slices` with one `send`. Copying a small head and body together costs less than the
/// kernel's handling of a vector, and `writev` would add a pass through the file layer.
pub(crate) fn poll_send(
    socket: &TcpStream,
    cx: &mut Context<'_>,
    slices: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    let send = || match slices {
        [only] => SockRef::from(socket).send_with_flags(only, MSG_NOSIGNAL),
        _ if slices.iter().map(|slice| slice.len()).sum::<usize>() <= JOINED_BYTES => {
            let mut joined = [0; JOINED_BYTES];
            let length = joined.as_mut_slice().write_vectored(slices)?;
            SockRef::from(socket).send_with_flags(&joined[..length], MSG_NOSIGNAL)
        }
        _ => SockRef::from(socket).send_vectored_with_flags(slices, MSG_NOSIGNAL),
    };
    loop {
        match socket.try_io(Interest::WRITABLE, send) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                ready!(socket.poll_write_ready(cx))?;
            }
            sent => return Poll::Ready(sent),
        }
    }
}

pub(crate) async fn send_all<const N: usize>(
    socket: &TcpStream,
    parts: [&[u8]; N],
) -> io::Result<()> {
    let mut slices = parts.map(IoSlice::new);
    let mut left = &mut slices[..];
    while left.iter().any(|slice| !slice.is_empty()) {
        let sent = poll_fn(|cx| poll_send(socket, cx, left)).await?;
        IoSlice::advance_slices(&mut left, sent);
    }
    Ok(())
}

/// How many reads a connection has completed, which shows whether anything new has come.
#[derive(Clone, Default)]
pub(crate) struct Reads(Arc<AtomicU64>);

impl Reads {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A connection to the app or a member, which counts its reads and outlives a reset until they have seen it.
pub(crate) struct Upstream<Io> {
    pub io: Io,
    pub reads: Reads,
    /// Its place among the [`Sockets`](crate::sockets::Sockets), if it needs one.
    pub counted: Option<Share>,
    exhausted: bool,
}

impl<Io> Upstream<Io> {
    pub(crate) fn new(io: Io, reads: Reads, counted: Option<Share>) -> Self {
        Self { io, reads, counted, exhausted: false }
    }

    /// A server may refuse an upload and close at once. Its reply is still there to be read, so
    /// what is written until then is discarded instead of failing the connection.
    fn forgive(&self, written: io::Result<usize>, length: usize) -> Poll<io::Result<usize>> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        Poll::Ready(written.or_else(|error| match error.kind() {
            BrokenPipe | ConnectionReset if !self.exhausted => Ok(length),
            _ => Err(error),
        }))
    }
}

impl<Io: AsyncRead + Unpin> AsyncRead for Upstream<Io> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = ready!(Pin::new(&mut self.io).poll_read(cx, buffer));
        self.exhausted = buffer.filled().len() == before;
        self.reads.0.fetch_add(1, Relaxed);
        Poll::Ready(read)
    }
}

impl<Io: AsyncWrite + Unpin> AsyncWrite for Upstream<Io> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.io).poll_write(cx, bytes));
        self.forgive(written, bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(match slices {
            // tokio has a cheaper system call for a single slice.
            [only] => Pin::new(&mut self.io).poll_write(cx, only),
            _ => Pin::new(&mut self.io).poll_write_vectored(cx, slices),
        });
        self.forgive(written, slices.iter().map(|slice| slice.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
