use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Frame;
use tokio_util::sync::CancellationToken;

use super::websocket::{Frames, SERVICE_RESTART};
use super::{Body, BoxError, Piece, headers};
use crate::seldom::seldom;

/// A reply with no end of its own, which a planned move closes instead of waiting for.
pub(crate) enum Stream {
    /// TCP bytes or server-sent events, whose clients cope with an end anywhere.
    Plain,
    WebSocket(Frames),
}

impl Stream {
    /// The kind of stream that an HTTP reply is, if it is one.
    pub(crate) fn of(reply: &HeaderMap) -> Option<Self> {
        match reply.get(headers::UPGRADE) {
            Some(protocol) if protocol.as_bytes().eq_ignore_ascii_case(b"websocket") => {
                Some(Self::WebSocket(Frames::default()))
            }
            Some(_) => Some(Self::Plain),
            None => (headers::content_type_starts_with(reply, "text/event-stream")
                && headers::content_length(reply).is_none())
            .then_some(Self::Plain),
        }
    }

    /// Makes `body` end in good order once `signal` is cancelled.
    pub(crate) fn end_on(self, signal: &CancellationToken, body: Body) -> Body {
        let signal = Some(seldom(signal.clone().cancelled_owned()).boxed());
        Interruptible { stream: self, body: Some(body), signal }.boxed_unsync()
    }
}

struct Interruptible {
    stream: Stream,
    /// `None` once ended.
    body: Option<Body>,
    /// `None` once it has come.
    signal: Option<BoxFuture<'static, ()>>,
}

impl hyper::body::Body for Interruptible {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Piece> {
        let this = self.get_mut();
        let Some(body) = &mut this.body else { return Poll::Ready(None) };
        this.signal.take_if(|signal| signal.poll_unpin(cx).is_ready());
        let ending = this.signal.is_none();
        let frames = match &mut this.stream {
            Stream::Plain => None,
            Stream::WebSocket(frames) => Some(frames),
        };
        if ending && frames.as_deref().is_none_or(Frames::at_boundary) {
            this.body = None;
            let farewell = frames.filter(|frames| !frames.closed).map(|_| SERVICE_RESTART);
            return Poll::Ready(farewell.map(|bytes| Ok(Frame::data(Bytes::from_static(bytes)))));
        }
        let mut piece = ready!(Pin::new(body).poll_frame(cx));
        if let (Some(frames), Some(Ok(frame))) = (frames, &mut piece)
            && let Some(data) = frame.data_mut()
        {
            let mut passed = frames.advance(data);
            while passed < data.len() && !ending {
                passed += frames.advance(&data[passed..]);
            }
            data.truncate(passed);
        }
        Poll::Ready(piece)
    }
}
