use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, StatusCode};
use http_body_util::Full;

use crate::message::{Reply, boxed};

/// Why the proxy answers a request itself. The client is sent the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Rejection {
    #[error("no primary served in time, and the app has not been sent the request; try again")]
    NoPrimary,
    #[error("too many requests are waiting for a primary; try again")]
    TooManyHeld,
    #[error("cannot connect to the app")]
    Unreachable,
    #[error("the exchange with the app was cut off; the request may have been carried out")]
    Reset,
    #[error("the app did not answer in time; the request may have been carried out")]
    Timeout,
    #[error("the request's body is malformed or incomplete")]
    BrokenBody,
    #[error("a request needs one valid Host and path")]
    Host,
    #[error("the only transfer coding supported is chunked")]
    TransferCoding,
    #[error("CONNECT is not supported")]
    Connect,
}

impl Rejection {
    pub(super) fn status(self) -> StatusCode {
        match self {
            Self::NoPrimary | Self::TooManyHeld => StatusCode::SERVICE_UNAVAILABLE,
            Self::Unreachable | Self::Reset => StatusCode::BAD_GATEWAY,
            Self::Timeout => StatusCode::GATEWAY_TIMEOUT,
            Self::BrokenBody | Self::Host => StatusCode::BAD_REQUEST,
            Self::TransferCoding | Self::Connect => StatusCode::NOT_IMPLEMENTED,
        }
    }

    pub(super) fn reply(self, is_grpc: bool) -> Reply {
        let message = format!("understudy: {self}");
        let mut reply = Reply::default();
        let headers = reply.headers_mut();
        if is_grpc {
            const DEADLINE_EXCEEDED: u16 = 4;
            const UNAVAILABLE: u16 = 14;
            let code = if self == Self::Timeout { DEADLINE_EXCEEDED } else { UNAVAILABLE };
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            headers.insert("grpc-status", code.into());
            headers.insert("grpc-message", message.try_into().expect("messages are plain ASCII"));
            return reply;
        }
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        if self.status() == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(RETRY_AFTER, 1.into());
        }
        *reply.status_mut() = self.status();
        reply.map(|_| boxed(Full::from(message + "\n")))
    }
}
