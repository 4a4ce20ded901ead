use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use nix::sys::socket::{getsockopt, setsockopt};
use nix::{getsockopt_impl, libc, setsockopt_impl, sockopt_impl};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWrite;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::{Instant, sleep, timeout};

use crate::transport::poll_send;

/// A closing client is listened to until it has been quiet this long, and at most ten times that.
const LINGER: Duration = Duration::from_millis(500);
const RECHECK: Duration = Duration::from_millis(250);

const TCP_RTO_MAX_MS: libc::c_int = 44;
const TCP_CLOSE: u8 = 7;

// The first fields of the kernel's `tcp_info`, which every version has.
sockopt_impl!(TcpInfo, GetOnly, libc::IPPROTO_TCP, libc::TCP_INFO, [u32; 15]);
sockopt_impl!(TcpRtoMax, SetOnly, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, u32);

/// The writing half of a client's connection, and its fate as a whole. Clones are the same.
#[derive(Clone)]
pub(super) struct ClientSocket(Arc<Writer>);

struct Writer {
    half: OwnedWriteHalf,
    backed_up: AtomicBool,
}

impl ClientSocket {
    pub(super) fn split(socket: TcpStream) -> (OwnedReadHalf, Self) {
        let (reader, writer) = socket.into_split();
        (reader, Self(Arc::new(Writer { half: writer, backed_up: false.into() })))
    }

    /// Whether the last write had to wait for the client.
    pub(super) fn is_backed_up(&self) -> bool {
        self.0.backed_up.load(Relaxed)
    }

    /// Resolves once the client's kernel has left `limit` of data or probes unanswered.
    ///
    /// `TCP_USER_TIMEOUT` would be simpler, but it also kills a live client that is slow to read.
    pub(super) async fn vanished(&self, limit: Duration) {
        let (probe, began) = ((limit / 3).max(Duration::from_secs(1)), Instant::now());
        // Most connections are over before this, and are spared the system calls.
        sleep(probe).await;
        let keepalive = TcpKeepalive::new().with_time(probe).with_interval(probe).with_retries(3);
        let _ = SockRef::from(self.tcp()).set_tcp_keepalive(&keepalive);
        // Before Linux 6.15 this fails, and probes of a shut window back off to two minutes.
        let _ = setsockopt(self.tcp(), TcpRtoMax, &(probe.as_millis().min(120_000) as u32));
        while let Ok(info) = getsockopt(self.tcp(), TcpInfo) {
            let [state, _, _, unanswered_probes] = info[0].to_ne_bytes();
            let (unacknowledged, last_data, last_ack) = (info[6], info[13], info[14]);
            if state == TCP_CLOSE {
                // Without an error both sides have closed, and there may be more to read.
                if self.tcp().take_error().is_ok_and(|error| error.is_none()) {
                    break;
                }
                return;
            }
            // Under an earlier, longer limit, a live client may have been quiet without being asked.
            let silence =
                Duration::from_millis(last_data.min(last_ack).into()).min(began.elapsed());
            if silence >= limit && (unacknowledged > 0 || unanswered_probes > 1) {
                return;
            }
            sleep(limit.saturating_sub(silence).max(RECHECK)).await;
        }
        std::future::pending().await
    }

    /// Closes in good order. Unread input would turn the close into a reset, which can destroy a
    /// reply that the client has yet to read.
    pub(super) async fn linger(self) {
        let _ = SockRef::from(self.tcp()).shutdown(Shutdown::Write);
        let discarding = async {
            while let Ok(Ok(())) = timeout(LINGER, self.tcp().readable()).await {
                match self.tcp().try_read(&mut [0; 16 * 1024]) {
                    Ok(1..) => tokio::task::consume_budget().await,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Ok(0) | Err(_) => break,
                }
            }
        };
        let _ = Box::pin(timeout(10 * LINGER, discarding)).await;
    }

    /// Closes so that the client cannot take what it has received for complete.
    pub(super) fn reset(self) {
        let _ = SockRef::from(self.tcp()).set_linger(Some(Duration::ZERO));
        // Dropping the writing half would send a FIN first.
        if let Some(writer) = Arc::into_inner(self.0) {
            writer.half.forget();
        }
    }

    fn tcp(&self) -> &TcpStream {
        self.0.half.as_ref()
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let sent = poll_send(self.tcp(), cx, slices);
        self.0.backed_up.store(sent.is_pending(), Relaxed);
        sent
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(SockRef::from(self.tcp()).shutdown(Shutdown::Write))
    }
}
