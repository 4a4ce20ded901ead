//! The parts of a request, each refused with its cause when it is bad.

use std::fmt;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{FromRequestParts, Query, RawPathParams};
use axum::http::request::Parts;
use jiff::SignedDuration;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use tokio::time::timeout;
use understudy_store::{Path, Secret, SessionId};

use super::Rejection;
use crate::{Sessions, Ticket};

const BODY_PATIENCE: Duration = Duration::from_secs(30);

/// The query string. A misspelt option is refused, since it could make an ephemeral key last.
pub(super) struct Options<T>(pub(super) T);

impl<T: DeserializeOwned> FromRequestParts<Sessions> for Options<T> {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, _: &Sessions) -> Result<Self, Rejection> {
        let query = Query::try_from_uri(&parts.uri).map_err(Rejection::malformed)?;
        Ok(Self(query.0))
    }
}

/// The key that the URL ends in.
pub(super) struct Key(pub(super) String);

impl Key {
    pub(super) fn path(&self) -> Result<Path, Rejection> {
        Ok(Path::new(&self.0)?)
    }
}

impl FromRequestParts<Sessions> for Key {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, _: &Sessions) -> Result<Self, Rejection> {
        Ok(Self(format!("/{}", parameter(parts, "path").await?)))
    }
}

/// The live session that the URL names.
pub(super) struct Owner(pub(super) SessionId);

impl FromRequestParts<Sessions> for Owner {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, sessions: &Sessions) -> Result<Self, Rejection> {
        let id = Id::try_from(parameter(parts, "id").await?).map_err(Rejection::malformed)?;
        Ok(Self(sessions.authenticate(id.0).await?))
    }
}

pub(super) async fn parameter(parts: &mut Parts, name: &str) -> Result<String, Rejection> {
    let all = RawPathParams::from_request_parts(parts, &()).await.map_err(Rejection::malformed)?;
    Ok(all.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()).unwrap_or_default())
}

pub(super) async fn bytes(body: Body, limit: usize) -> Result<Bytes, Rejection> {
    let read = timeout(BODY_PATIENCE, to_bytes(body, limit)).await;
    read.map_err(|_| Rejection::malformed("the body did not arrive in time"))?.map_err(|error| {
        match error.into_inner().is::<http_body_util::LengthLimitError>() {
            true => Rejection::TooLarge(limit),
            false => Rejection::malformed("the body broke off"),
        }
    })
}

/// Any content type will do, since `curl -d` sends a wrong one. No body is an empty object.
pub(super) async fn json<T: DeserializeOwned>(body: Body, limit: usize) -> Result<T, Rejection> {
    let body = bytes(body, limit).await?;
    serde_json::from_slice(if body.is_empty() { b"{}" } else { &body }).map_err(|error| {
        Rejection::Malformed(format!("the body is not the JSON expected: {error}"))
    })
}

/// A session's id in this API: its number and then its secret, in hexadecimal.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Id(pub(super) Ticket);

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let (number, secret) = text.split_at_checked(16).filter(|_| text.len() == 48)?;
            let secret = Secret(u128::from_str_radix(secret, 16).ok()?.to_be_bytes());
            Some(Self(Ticket { session: number.parse().ok()?, secret }))
        };
        parse().ok_or("a session's id is the 48 hexadecimal digits that POST /v1/sessions gave")
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:032x}", self.0.session, u128::from_be_bytes(self.0.secret.0))
    }
}

/// A duration in Go's style.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Span(pub(super) Duration);

impl TryFrom<String> for Span {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let signed = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse() };
        let duration = signed.and_then(Duration::try_from);
        duration.map(Self).map_err(|_| "a duration looks like 500ms, 10s or 1m30s")
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.subsec_millis() {
            0 => serializer.collect_str(&format_args!("{}s", self.0.as_secs())),
            _ => serializer.collect_str(&format_args!("{}ms", self.0.as_millis())),
        }
    }
}

/// An option that is on when it is merely named, as in `?list`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Flag(pub(super) bool);

impl TryFrom<String> for Flag {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.as_str() {
            "" | "true" | "1" => Ok(Self(true)),
            "false" | "0" => Ok(Self(false)),
            _ => Err("expected true, false or nothing"),
        }
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Mode {
    #[default]
    #[serde(alias = "", alias = "true")]
    Lasting,
    Subtree,
    Once,
    Children,
}

impl From<Mode> for understudy_store::WatchKind {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Lasting => Self::Lasting,
            Mode::Subtree => Self::Subtree,
            Mode::Once => Self::Value,
            Mode::Children => Self::Children,
        }
    }
}
