//! Turns the two directions of a byte stream into bodies and back.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Frame;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::oneshot;

use super::{Body, BoxError, Failure, Piece};
use crate::transport::MAX_READ_BYTES;

const MIN_READ_BYTES: usize = 1024;

/// Ties a body to the task that owns its connection. Dropping the line fails the body.
pub(crate) struct Line {
    held: oneshot::Sender<()>,
    reached_end: Arc<AtomicBool>,
}

impl Line {
    /// Waits until the body is dropped, and returns whether it had been read to its end.
    pub(crate) async fn released(&mut self) -> bool {
        self.held.closed().await;
        self.reached_end.load(Relaxed)
    }
}

/// The body of `first` and then of all that `reader` gives.
pub(crate) fn body_from(
    first: Bytes,
    reader: impl AsyncRead + Send + Unpin + 'static,
) -> (Body, Line) {
    let (held, owner) = oneshot::channel();
    let line = Line { held, reached_end: Arc::default() };
    let (buffer, reached_end) = (BytesMut::new(), line.reached_end.clone());
    (
        Reading { first, reader, buffer, size: MIN_READ_BYTES, owner, reached_end }.boxed_unsync(),
        line,
    )
}

/// A body that waits to be told what it is, and is empty if it never is.
pub(crate) fn body_later() -> (Body, oneshot::Sender<Body>) {
    let (sender, body) = oneshot::channel::<Body>();
    let frames = stream::once(body).flat_map(|body| BodyStream::new(body.unwrap_or_default()));
    (StreamBody::new(frames).boxed_unsync(), sender)
}

/// Writes all of `body`, and then closes that direction of `writer` alone.
pub(crate) async fn pump(
    mut body: Body,
    writer: &mut (impl AsyncWrite + Unpin),
) -> Result<(), BoxError> {
    while let Some(frame) = body.frame().await {
        if let Ok(data) = frame?.into_data() {
            writer.write_all(&data).await?;
        }
    }
    Ok(writer.shutdown().await?)
}

struct Reading<R> {
    first: Bytes,
    reader: R,
    buffer: BytesMut,
    /// Follows the size of recent reads, so that a quiet stream holds little memory.
    size: usize,
    owner: oneshot::Receiver<()>,
    reached_end: Arc<AtomicBool>,
}

impl<R: AsyncRead + Unpin> hyper::body::Body for Reading<R> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Piece> {
        let this = self.get_mut();
        if !this.first.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut this.first)))));
        }
        this.buffer.reserve(this.size);
        let Poll::Ready(read) = pin!(this.reader.read_buf(&mut this.buffer)).poll(cx)? else {
            let abandoned = this.owner.is_terminated() || this.owner.poll_unpin(cx).is_ready();
            let failed = || Poll::Ready(Some(Err(Failure::Reset.into())));
            return if abandoned { failed() } else { Poll::Pending };
        };
        this.reached_end.store(read == 0, Relaxed);
        let data = this.buffer.split().freeze();
        if read >= this.size {
            this.size = (this.size * 4).min(MAX_READ_BYTES);
        } else if read < this.size / 8 && this.size > MIN_READ_BYTES {
            (this.size, this.buffer) = (this.size / 4, BytesMut::new());
        }
        Poll::Ready((read > 0).then(|| Ok(Frame::data(data))))
    }
}
