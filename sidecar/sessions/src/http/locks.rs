use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use understudy_store::{Command, Revision, lock_path};

use super::Rejection;
use super::input::{Id, Key, Options, Span};
use super::sessions::execute;
use crate::Sessions;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Locking {
    session: Id,
    wait: Option<Span>,
}

pub(super) async fn acquire(
    State(sessions): State<Sessions>,
    Key(name): Key,
    Options(Locking { session, wait }): Options<Locking>,
) -> Result<Json<Value>, Rejection> {
    let (lock, session) = (lock_path(&name[1..])?, sessions.authenticate(session.0).await?);
    let token = sessions.lock(session, lock, wait.map_or(Duration::MAX, |wait| wait.0)).await?;
    Ok(Json(json!({"token": token.ok_or(Rejection::Held)?})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Releasing {
    session: Id,
    token: Option<Revision>,
}

pub(super) async fn release(
    State(sessions): State<Sessions>,
    Key(name): Key,
    Options(Releasing { session, token }): Options<Releasing>,
) -> Result<StatusCode, Rejection> {
    let (lock, session) = (lock_path(&name[1..])?, sessions.authenticate(session.0).await?);
    execute(&sessions, Command::Unlock(session, lock, token)).await
}
