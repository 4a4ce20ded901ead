use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use understudy_store::Command;

use super::Rejection;
use super::input::{self, Id, Key, Mode, Options, Owner, Span};
use crate::{Sessions, Ticket};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CLIENT_CHARACTERS: usize = 128;
const MAX_BODY_BYTES: usize = 4096;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Opening {
    timeout: Option<Span>,
    #[serde(default)]
    client: String,
}

pub(super) async fn open(
    State(sessions): State<Sessions>,
    body: Body,
) -> Result<Json<Value>, Rejection> {
    let Opening { timeout, client } = input::json(body, MAX_BODY_BYTES).await?;
    if client.chars().count() > MAX_CLIENT_CHARACTERS || client.contains(char::is_control) {
        let cause = format!("client is at most {MAX_CLIENT_CHARACTERS} printable characters");
        return Err(Rejection::Malformed(cause));
    }
    let ticket = Ticket::random();
    let timeout = sessions.negotiate(timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0));
    sessions.open(ticket, timeout, client).await?;
    Ok(Json(json!({"id": Id(ticket).to_string(), "timeout": Span(timeout)})))
}

pub(super) async fn heartbeat(
    State(sessions): State<Sessions>,
    Owner(session): Owner,
) -> Result<StatusCode, Rejection> {
    sessions.heartbeat(session).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn close(
    State(sessions): State<Sessions>,
    Owner(session): Owner,
) -> Result<StatusCode, Rejection> {
    execute(&sessions, Command::Close(session)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Watching {
    #[serde(default)]
    mode: Mode,
}

pub(super) async fn watch(
    State(sessions): State<Sessions>,
    Owner(session): Owner,
    key: Key,
    Options(Watching { mode }): Options<Watching>,
) -> Result<StatusCode, Rejection> {
    execute(&sessions, Command::Watch(session, key.path()?, mode.into())).await
}

pub(super) async fn unwatch(
    State(sessions): State<Sessions>,
    Owner(session): Owner,
    key: Key,
) -> Result<StatusCode, Rejection> {
    execute(&sessions, Command::Unwatch(session, key.path()?)).await
}

pub(super) async fn execute(
    sessions: &Sessions,
    command: Command,
) -> Result<StatusCode, Rejection> {
    sessions.execute(command).await?;
    Ok(StatusCode::NO_CONTENT)
}
