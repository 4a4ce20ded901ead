use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{ETAG, IF_MATCH, IF_NONE_MATCH, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use understudy_store::{
    Caller, Command, Create, Error, Expect, Lifetime, Op, Path, Reply, Revision, Stat, Written,
    limits,
};

use super::input::{self, Flag, Id, Key, Mode, Options};
use super::{Rejection, events};
use crate::{Sessions, Trouble};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Description<'a> {
    path: &'a str,
    revision: Revision,
    created_revision: Revision,
    version: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    children: Option<Vec<&'a str>>,
}

pub(super) fn describe<'a>(path: &'a str, stat: &Stat) -> Description<'a> {
    Description {
        path,
        revision: stat.modified,
        created_revision: stat.created,
        version: stat.version,
        owner: stat.owner().map(|owner| owner.to_string()),
        children: None,
    }
}

fn etag(stat: &Stat) -> [(axum::http::HeaderName, String); 1] {
    [(ETAG, format!("\"{}\"", stat.modified))]
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Reading {
    list: Flag,
    stale: Flag,
    watch: Option<Mode>,
}

pub(super) async fn get(
    State(sessions): State<Sessions>,
    key: Key,
    Options(Reading { list, stale, watch }): Options<Reading>,
    headers: HeaderMap,
) -> Result<Response, Rejection> {
    let path = key.path()?;
    let current = !stale.0 && sessions.try_sync().await;
    let mut response = match watch {
        Some(mode) => events::of_key(&sessions, path, mode.into(), &headers).into_response(),
        None => read(&sessions, &path, list.0).into_response(),
    };
    if !current {
        response.headers_mut().insert("understudy-stale", HeaderValue::from_static("true"));
    }
    Ok(response)
}

fn read(sessions: &Sessions, path: &str, list: bool) -> Result<Response, Rejection> {
    let store = sessions.store();
    let node = store.read(path, &[])?;
    if list {
        let children = Some(node.children.iter().map(Path::name).collect());
        return Ok(Json(Description { children, ..describe(path, &node.stat) }).into_response());
    }
    let value = node.value.clone().unwrap_or_default();
    Ok((etag(&node.stat), [(X_CONTENT_TYPE_OPTIONS, "nosniff")], value).into_response())
}

/// What a write demands of the key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Condition {
    None,
    Absent,
    Present,
    At(Revision),
}

impl Condition {
    fn of(headers: &HeaderMap) -> Result<Self, Rejection> {
        let revision = |tag: &HeaderValue| tag.to_str().ok()?.trim_matches('"').parse().ok();
        let condition = match (headers.get(IF_MATCH), headers.get(IF_NONE_MATCH)) {
            (None, None) => Some(Self::None),
            (None, Some(tag)) if tag == "*" => Some(Self::Absent),
            (Some(tag), None) if tag == "*" => Some(Self::Present),
            (Some(tag), None) => revision(tag).map(Self::At),
            _ => None,
        };
        condition.ok_or_else(|| {
            Rejection::malformed("send either If-Match with one ETag or *, or If-None-Match: *")
        })
    }

    pub(super) fn expect(self) -> Result<Expect, Rejection> {
        match self {
            Self::None => Ok(Expect::Any),
            Self::Present => Ok(Expect::Present),
            Self::At(revision) => Ok(Expect::Modified(revision)),
            Self::Absent => Err(Rejection::malformed("only a put can ask that the key be absent")),
        }
    }

    async fn write(self, sessions: &Sessions, op: Op) -> Result<Written, Rejection> {
        match write(sessions, vec![op]).await {
            Ok(mut written) => written.pop().ok_or(Trouble::InDoubt.into()),
            Err(Trouble::Refused(failure)) => Err(match (self, failure.error) {
                (Self::Absent, error @ Error::Exists)
                | (Self::Present | Self::At(_), error @ (Error::NoKey | Error::Changed)) => {
                    Rejection::Precondition(error)
                }
                (_, error) => error.into(),
            }),
            Err(trouble) => Err(trouble.into()),
        }
    }
}

pub(super) async fn write(sessions: &Sessions, ops: Vec<Op>) -> Result<Vec<Written>, Trouble> {
    sessions.execute(Command::Write(Caller::default(), ops)).await.map(Reply::into_written)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Putting {
    pub(super) session: Option<Id>,
    pub(super) sequential: Flag,
}

impl Putting {
    pub(super) async fn op(
        self,
        sessions: &Sessions,
        (path, value): (String, Bytes),
        condition: Condition,
    ) -> Result<Op, Rejection> {
        let sequential = self.sequential.0;
        Path::check(&format!("{path}{}", if sequential { "0000000000" } else { "" }))?;
        let lifetime = match self.session {
            Some(id) => Lifetime::Ephemeral(sessions.authenticate(id.0).await?),
            None => Lifetime::Persistent,
        };
        let parents = Some(Lifetime::Persistent);
        let create = Create { lifetime, sequential, parents, ..Create::new(path, value) };
        match (condition, sequential) {
            (Condition::Absent, _) | (Condition::None, true) => Ok(Op::Create(create)),
            (_, true) => {
                Err(Rejection::malformed("a sequential key is new, so it matches nothing"))
            }
            (_, false) => Ok(Op::Put(create, condition.expect()?)),
        }
    }
}

pub(super) async fn put(
    State(sessions): State<Sessions>,
    Key(path): Key,
    Options(putting): Options<Putting>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    let (value, condition) =
        (input::bytes(body, limits::VALUE_BYTES).await?, Condition::of(&headers)?);
    let op = putting.op(&sessions, (path, value), condition).await?;
    let Written { path, stat, created } = condition.write(&sessions, op).await?;
    let status = if created { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, etag(&stat), Json(describe(&path, &stat))).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Deleting {}

pub(super) async fn delete(
    State(sessions): State<Sessions>,
    key: Key,
    Options(Deleting {}): Options<Deleting>,
    headers: HeaderMap,
) -> Result<StatusCode, Rejection> {
    let (path, condition) = (key.path()?.to_string(), Condition::of(&headers)?);
    condition.write(&sessions, Op::Delete { path, expect: condition.expect()? }).await?;
    Ok(StatusCode::NO_CONTENT)
}
