use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};
use parking_lot::Mutex;

use super::{Body, Failure, Piece};

/// How much of a request's body is kept for another attempt, give or take two reads.
///
/// It is also the window of a stream between members. A member that refuses a request reads none
/// of it, so flow control stops the upload before the copy is given up, however large the body.
pub(crate) const REPLAY_BYTES: u32 = 128 * 1024;
const REPLAYED_PIECE: usize = 16 * 1024;

/// A request's body that can be sent again from its start. Dropping it ends the recording.
pub(crate) struct Replay(Option<Arc<Mutex<Recording>>>);

struct Recording {
    source: Body,
    source_failed: bool,
    source_ended: bool,
    /// A copy, because a slice of one byte would pin the whole buffer that it was read into.
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
    /// Whether `data` is all that has been read, and is wanted.
    recording: bool,
    /// Only the reader of this attempt gets anything.
    attempt: u32,
    waiting: Option<Waker>,
}

impl Replay {
    pub(crate) fn new(source: Body) -> Self {
        Self((!source.is_end_stream()).then(|| {
            Arc::new(Mutex::new(Recording {
                source,
                source_failed: false,
                source_ended: false,
                data: Vec::new(),
                trailers: None,
                recording: true,
                attempt: 0,
                waiting: None,
            }))
        }))
    }

    /// Fails the previous attempt's body and gives a new one, unless too much has been read.
    pub(crate) fn rewind(&self) -> Option<Body> {
        let Some(shared) = &self.0 else { return Some(Body::default()) };
        let mut recording = shared.lock();
        if !recording.recording {
            return None;
        }
        recording.attempt += 1;
        if let Some(previous) = recording.waiting.take() {
            previous.wake();
        }
        let attempt = recording.attempt;
        let reader = Reader { shared: shared.clone(), attempt, given: 0, last: 0, ended: false };
        Some(reader.boxed_unsync())
    }

    /// Whether the client broke off its upload, which is then no fault of the member that got it.
    pub(crate) fn source_failed(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| shared.lock().source_failed)
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        if let Some(shared) = &self.0 {
            shared.lock().recording = false;
        }
    }
}

impl Recording {
    /// Reads the next data from the client. Trailers are kept for whichever reader gets that far.
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Piece> {
        while !self.source_ended {
            let Poll::Ready(piece) = Pin::new(&mut self.source).poll_frame(cx) else {
                self.waiting = Some(cx.waker().clone());
                return Poll::Pending;
            };
            match piece.map(|frame| frame.map(Frame::into_data)) {
                // Too many empty frames would make a member close a link that all clients share.
                Some(Ok(Ok(data))) if data.is_empty() => {}
                Some(Ok(Ok(data))) => {
                    if self.recording {
                        self.data.extend_from_slice(&data);
                    }
                    return Poll::Ready(Some(Ok(Frame::data(data))));
                }
                Some(Ok(Err(trailers))) => self.trailers = trailers.into_trailers().ok(),
                Some(Err(error)) => {
                    // Once the reply is complete, hyper never ends an HTTP/1 body that has trailers.
                    // It fails it when the connection falls idle, and then still has them.
                    if let Poll::Ready(Some(Ok(last))) = Pin::new(&mut self.source).poll_frame(cx)
                        && let Ok(trailers) = last.into_trailers()
                    {
                        (self.trailers, self.source_ended) = (Some(trailers), true);
                        break;
                    }
                    (self.source_failed, self.recording) = (true, false);
                    return Poll::Ready(Some(Err(error)));
                }
                None => self.source_ended = true,
            }
        }
        Poll::Ready(None)
    }
}

struct Reader {
    shared: Arc<Mutex<Recording>>,
    attempt: u32,
    given: usize,
    /// The size of the last piece given, which HTTP/2 takes whole even if the window is smaller.
    last: usize,
    ended: bool,
}

impl hyper::body::Body for Reader {
    type Data = Bytes;
    type Error = super::BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Piece> {
        let this = self.get_mut();
        let mut recording = this.shared.lock();
        if recording.attempt != this.attempt || recording.source_failed {
            return Poll::Ready(Some(Err(Failure::Reset.into())));
        }
        let piece = if let Some(rest @ [_, ..]) = recording.data.get(this.given..) {
            Some(Frame::data(Bytes::copy_from_slice(&rest[..rest.len().min(REPLAYED_PIECE)])))
        } else {
            let complete = recording.source_ended || recording.source.is_end_stream();
            recording.recording &= complete || this.given - this.last < REPLAY_BYTES as usize;
            if !recording.recording {
                recording.data = Vec::new();
            }
            ready!(recording.poll_source(cx)).transpose()?
        };
        if let Some(data) = piece.as_ref().and_then(Frame::data_ref) {
            (this.given, this.last) = (this.given + data.len(), data.len());
            return Poll::Ready(piece.map(Ok));
        }
        let trailers = recording.trailers.clone().filter(|_| !this.ended);
        this.ended = true;
        Poll::Ready(trailers.map(Frame::trailers).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        let recording = self.shared.lock();
        recording.attempt == self.attempt
            && self.given >= recording.data.len()
            && recording.trailers.is_none()
            && !recording.source_failed
            && recording.source.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, stream};
    use http_body_util::StreamBody;
    use proptest::prelude::*;

    use super::*;

    fn source(pieces: &[Vec<u8>], trailers: &HeaderMap) -> Body {
        let data = pieces.iter().map(|piece| Frame::data(Bytes::from(piece.clone())));
        let frames: Vec<_> = data.chain([Frame::trailers(trailers.clone())]).map(Ok).collect();
        StreamBody::new(stream::iter(frames)).boxed_unsync()
    }

    fn next(body: &mut Body) -> Piece {
        body.frame().now_or_never().unwrap()
    }

    proptest! {
        #[test]
        fn the_last_attempt_gets_every_byte_once_wherever_the_others_stopped(
            pieces in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..8),
            stops in prop::collection::vec(0..12, 0..4),
        ) {
            let trailers = HeaderMap::from_iter([(http::header::ETAG, 1.into())]);
            let replay = Replay::new(source(&pieces, &trailers));
            let mut abandoned = Vec::new();
            for stop in stops {
                let mut body = replay.rewind().unwrap();
                (0..stop).for_each(|_| drop(next(&mut body)));
                abandoned.push(body);
            }
            let last = replay.rewind().unwrap();
            drop(replay);
            for mut body in abandoned {
                prop_assert!(next(&mut body).unwrap().is_err());
            }
            let whole = last.collect().now_or_never().unwrap().unwrap();
            prop_assert_eq!(whole.trailers(), Some(&trailers));
            prop_assert_eq!(whole.to_bytes(), pieces.concat());
        }
    }

    #[test]
    fn a_body_past_the_limit_still_arrives_but_cannot_be_sent_again() {
        let pieces = vec![vec![7; 50_000]; 10];
        let replay = Replay::new(source(&pieces, &HeaderMap::new()));
        let whole = replay.rewind().unwrap().collect().now_or_never().unwrap().unwrap();
        assert_eq!(whole.to_bytes(), pieces.concat());
        assert!(replay.rewind().is_none());
    }
}
