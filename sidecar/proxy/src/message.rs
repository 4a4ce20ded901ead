//! The one form that requests and replies have between the entry and the app.
//!
//! A request has a path-only URI, its host in `Host`, and no hop-by-hop headers. A protocol
//! upgrade is marked by [`headers::UPGRADE`] both ways, so that it can cross HTTP/2.

pub(crate) mod headers;
mod interrupt;
mod replay;
mod stream;
mod websocket;

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
pub(crate) use interrupt::Stream;
pub(crate) use replay::{REPLAY_BYTES, Replay};
pub(crate) use stream::{Line, body_from, body_later, pump};

use crate::balance::Share;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;
pub(crate) type Request = http::Request<Body>;
pub(crate) type Reply = http::Response<Body>;
/// What polling a body gives.
pub(crate) type Piece = Option<Result<hyper::body::Frame<Bytes>, BoxError>>;

/// The capacity in which a member is asked to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    Primary,
    Worker,
}

/// Why an attempt brought no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Failure {
    /// The app has seen nothing of the request.
    #[error("the member does not serve in that capacity now")]
    Refused,
    /// The app has seen nothing of the request.
    #[error("cannot connect")]
    Unreachable,
    #[error("the exchange was cut off")]
    Reset,
    #[error("no reply in time")]
    Timeout,
}

/// Keeps `share` for as long as `body` lives.
pub(crate) fn counted(body: Incoming, share: Share) -> Body {
    body.map_err(move |error| (&share, BoxError::from(error)).1).boxed_unsync()
}

pub(crate) fn boxed(
    body: impl hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
) -> Body {
    if body.is_end_stream() { Body::default() } else { body.map_err(Into::into).boxed_unsync() }
}
