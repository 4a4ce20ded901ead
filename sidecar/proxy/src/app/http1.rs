//! HTTP/1 connections to the app.
//!
//! The task that serves the client drives the exchange too. hyper's client would add a task and
//! three channels to every request, which is an eighth of what a small one costs.

mod reply;
mod request;

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use hyper::body::SizeHint;
use parking_lot::Mutex;
use reply::{Framing, Head, Step};
use request::Upload;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::oneshot;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::message::{BoxError, Piece, Reply, Request, headers};
use crate::transport::{MAX_READ_BYTES, Reads, Scope, Upstream, send_all};

/// An idle connection is closed after one to two of these, before any common server would close
/// it just as a request is written.
const IDLE_SWEEP: Duration = Duration::from_millis(400);
const MIN_READ_BYTES: usize = 4096;

pub(super) struct Connection {
    reader: Upstream<OwnedReadHalf>,
    writer: Arc<Writer>,
    /// Read, but not yet parsed.
    input: BytesMut,
    read_size: usize,
    /// Ends with whether the whole of the request's body was sent.
    upload: Option<AbortOnDropHandle<bool>>,
    seen_idle: bool,
}

struct Writer {
    half: OwnedWriteHalf,
    _alive: oneshot::Sender<()>,
}

/// Resets the connection, if it is still there, when dropped.
struct Cutter(Weak<Writer>);

impl Drop for Cutter {
    fn drop(&mut self) {
        if let Some(writer) = self.0.upgrade() {
            let _ = rustix::net::connect_unspec(writer.half.as_ref());
        }
    }
}

/// What the app made of a request.
pub(super) enum Answer {
    Reply(Reply),
    /// A 101, the connection, and the bytes of the new protocol that came with it.
    Switch(Box<(Reply, Upstream<TcpStream>, Bytes)>),
}

impl Connection {
    /// The end of `scope` resets the connection, even if its reply is stuck with a slow client.
    pub(super) fn new(socket: Upstream<TcpStream>, scope: &Scope) -> Box<Self> {
        let ((reader, half), (_alive, gone)) = (socket.io.into_split(), oneshot::channel());
        let writer = Arc::new(Writer { half, _alive });
        let cutter = Cutter(Arc::downgrade(&writer));
        scope.spawn(gone.map(|_| drop(cutter)));
        Box::new(Self {
            reader: Upstream::new(reader, socket.reads, socket.counted),
            writer,
            input: BytesMut::new(),
            read_size: MIN_READ_BYTES,
            upload: None,
            seen_idle: false,
        })
    }

    pub(super) fn reads(&self) -> Reads {
        self.reader.reads.clone()
    }

    /// The connection joins `idle` once the whole reply has been read, if it is fit for another.
    pub(super) async fn send(
        mut self: Box<Self>,
        request: Request,
        idle: &Arc<Idle>,
    ) -> Result<Answer, BoxError> {
        let is_head = request.method() == Method::HEAD;
        let private = headers::authenticates_connection(request.headers());
        match request::encode(request) {
            (head, None) => send_all(self.writer.half.as_ref(), [&head]).await?,
            (head, Some(upload)) => self.start(head, upload),
        }
        let Head { mut reply, framing, keep_alive } = poll_fn(|cx| {
            loop {
                if let Some(head) = reply::take_head(&mut self.input, is_head)? {
                    return Poll::Ready(Ok::<_, BoxError>(head));
                }
                if ready!(self.poll_fill(cx))? == 0 {
                    return Poll::Ready(Err("the app closed the connection".into()));
                }
            }
        })
        .await?;

        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            let Self { reader, writer, input, .. } = *self;
            let writer = Arc::into_inner(writer).ok_or("a switch during an upload")?;
            let socket = reader.io.reunite(writer.half)?;
            let socket = Upstream::new(socket, reader.reads, reader.counted);
            return Ok(Answer::Switch(Box::new((reply, socket, input.freeze()))));
        }
        let idle = (keep_alive && !private).then(|| idle.clone());
        let mut download = Download { connection: Some(self), framing, idle };
        if !download.release_if_ended() {
            *reply.body_mut() = download.boxed_unsync();
        }
        Ok(Answer::Reply(reply))
    }

    /// An upload has a task of its own, since it may go on while the reply is read, or is not.
    fn start(&mut self, head: Vec<u8>, upload: Upload) {
        let writer = self.writer.clone();
        self.upload = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            match upload.send(head, writer.half.as_ref()).await {
                Ok(()) => return true,
                // An app may refuse an upload and close at once. Its reply is still to be read.
                Err(request::Error::App(_)) => {}
                Err(request::Error::Client) => drop(Cutter(Arc::downgrade(&writer))),
            }
            false
        })));
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.input.reserve(self.read_size / 2);
        let read = ready!(pin!(self.reader.read_buf(&mut self.input)).poll(cx))?;
        if self.input.len() == self.input.capacity() {
            self.read_size = (self.read_size * 4).min(2 * MAX_READ_BYTES);
        }
        Poll::Ready(Ok(read))
    }

    /// Whether the app has neither closed the connection nor spoken out of turn.
    fn is_quiet(&self) -> bool {
        let nothing = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        self.input.is_empty() && self.reader.io.try_read(&mut [0]).is_err_and(nothing)
    }
}

/// The body of a reply. Dropping it unfinished closes the connection.
struct Download {
    connection: Option<Box<Connection>>,
    framing: Framing,
    idle: Option<Arc<Idle>>,
}

impl Download {
    fn release_if_ended(&mut self) -> bool {
        let ended = self.framing == Framing::Ended;
        if let Some(mut connection) = self.connection.take_if(|_| ended) {
            // An app that has answered may still want the rest of the upload.
            let upload = connection.upload.take().map(AbortOnDropHandle::detach);
            let sent = upload.is_none_or(|task| matches!(task.now_or_never(), Some(Ok(true))));
            if let Some(idle) = self.idle.take().filter(|_| sent) {
                idle.keep(connection);
            }
        }
        ended
    }
}

impl hyper::body::Body for Download {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Piece> {
        let this = self.get_mut();
        while let Some(connection) = &mut this.connection {
            let step = this.framing.take(&mut connection.input)?;
            if matches!(step, Step::More) && ready!(connection.poll_fill(cx))? == 0 {
                this.framing.close()?;
            }
            this.release_if_ended();
            if let Step::Frame(frame) = step {
                return Poll::Ready(Some(Ok(frame)));
            }
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.connection.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.framing {
            Framing::Length(left) => SizeHint::with_exact(left),
            Framing::Ended => SizeHint::with_exact(0),
            _ => SizeHint::default(),
        }
    }
}

/// The connections that wait for a request.
pub(super) struct Idle {
    scope: Scope,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    /// The most recently used is last.
    #[expect(clippy::vec_box, reason = "each is moved several times for a request")]
    connections: Vec<Box<Connection>>,
    sweeping: bool,
}

impl Idle {
    pub(super) fn new(scope: Scope) -> Arc<Self> {
        Arc::new(Self { scope, kept: Mutex::default() })
    }

    pub(super) fn take(&self) -> Option<Box<Connection>> {
        let connections = &mut self.kept.lock().connections;
        std::iter::from_fn(|| connections.pop()).find(|connection| connection.is_quiet())
    }

    pub(super) fn clear(&self) {
        self.kept.lock().connections.clear();
    }

    fn keep(self: Arc<Self>, mut connection: Box<Connection>) {
        connection.seen_idle = false;
        let mut kept = self.kept.lock();
        kept.connections.push(connection);
        if !std::mem::replace(&mut kept.sweeping, true) {
            self.scope.spawn(self.clone().sweep());
        }
    }

    /// Runs only while there are connections, so that an idle proxy never wakes.
    async fn sweep(self: Arc<Self>) {
        loop {
            sleep(IDLE_SWEEP).await;
            let mut kept = self.kept.lock();
            kept.connections.retain_mut(|it| !std::mem::replace(&mut it.seen_idle, true));
            kept.sweeping = !kept.connections.is_empty();
            if !kept.sweeping {
                return;
            }
        }
    }
}
