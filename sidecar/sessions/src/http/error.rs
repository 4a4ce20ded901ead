use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use understudy_store::{BadPath, Error, Failure};

use crate::Trouble;

#[derive(Debug, thiserror::Error)]
pub(super) enum Rejection {
    #[error(transparent)]
    Trouble(#[from] Trouble),
    /// A transaction failed.
    #[error("operation {}: {}", .0.operation, .0.error)]
    Operation(Failure),
    #[error("{0}")]
    Malformed(String),
    #[error("the body is longer than {0} bytes")]
    TooLarge(usize),
    #[error("the key does not meet If-Match or If-None-Match: {0}")]
    Precondition(Error),
    #[error("another session holds the lock")]
    Held,
    #[error("send the token from the group's Secret as `Authorization: Bearer TOKEN`")]
    Unauthorized,
}

impl Rejection {
    pub(super) fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }

    fn classify(&self) -> (u16, &'static str) {
        match self {
            Self::Trouble(Trouble::Refused(failure)) | Self::Operation(failure) => {
                classify(failure.error)
            }
            Self::Trouble(Trouble::Unavailable) => (503, "Unavailable"),
            Self::Trouble(Trouble::InDoubt) => (503, "InDoubt"),
            Self::Trouble(Trouble::Busy) => (429, "Busy"),
            Self::Malformed(_) => (400, "Malformed"),
            Self::TooLarge(_) => (413, "TooLarge"),
            Self::Precondition(error) => (412, classify(*error).1),
            Self::Held => (409, "Held"),
            Self::Unauthorized => (401, "Unauthorized"),
        }
    }
}

fn classify(error: Error) -> (u16, &'static str) {
    match error {
        Error::BadPath(_) => (400, "BadPath"),
        Error::BadAcl => (400, "BadAcl"),
        Error::Reserved => (403, "Reserved"),
        Error::Forbidden => (403, "Forbidden"),
        Error::NoKey => (404, "NoKey"),
        Error::NoWatch => (404, "NoWatch"),
        Error::NotQueued => (404, "NotQueued"),
        Error::Exists => (409, "Exists"),
        Error::Changed => (409, "Changed"),
        Error::NotEmpty => (409, "NotEmpty"),
        Error::EphemeralParent => (409, "EphemeralParent"),
        Error::Moved => (409, "Moved"),
        Error::Limit(..) => (409, "LimitReached"),
        Error::Expired => (410, "Expired"),
        Error::ValueTooLarge | Error::TooManyOperations => (413, "TooLarge"),
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        Self::Trouble(error.into())
    }
}

impl From<BadPath> for Rejection {
    fn from(error: BadPath) -> Self {
        Error::from(error).into()
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let (status, error) = self.classify();
        let mut body = json!({"error": error, "message": self.to_string()});
        if let Self::Operation(failure) = self {
            body["operation"] = failure.operation.into();
        }
        let code = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
        let mut response = (code, Json(body)).into_response();
        match status {
            401 => {
                response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            429 | 503 => response.headers_mut().insert(RETRY_AFTER, 1.into()),
            _ => None,
        };
        response
    }
}
