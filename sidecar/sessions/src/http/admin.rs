//! What `kubectl understudy sessions` uses. It never shows a session's secret.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use serde::Serialize;
use understudy_store::{Command, Session, SessionId, Store};

use super::Rejection;
use super::input::{Span, parameter};
use super::sessions::execute;
use crate::Sessions;
use crate::machine::wall_clock;

#[derive(Serialize)]
pub(super) struct Listing {
    stale: bool,
    sessions: Vec<Row>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    number: String,
    client: String,
    member: String,
    timeout: Span,
    age_seconds: u64,
    ephemeral_keys: usize,
    watches: usize,
    holds: Vec<String>,
    awaits: Vec<String>,
}

pub(super) async fn list(State(sessions): State<Sessions>) -> Json<Listing> {
    let stale = !sessions.try_sync().await;
    let store = sessions.store();
    let rows = store.sessions().iter().map(|(id, session)| row(&store, *id, session));
    Json(Listing { stale, sessions: rows.collect() })
}

fn row(store: &Store, id: SessionId, session: &Session) -> Row {
    let (holds, awaits) = store
        .locks(id)
        .map(String::from)
        .partition(|lock| store.place(id, lock).is_ok_and(|place| place.behind.is_none()));
    Row {
        number: id.to_string(),
        client: session.client.clone(),
        member: session.member.clone(),
        timeout: Span(session.timeout),
        age_seconds: wall_clock().saturating_sub(session.opened_at) / 1000,
        ephemeral_keys: store.ephemerals(id).count(),
        watches: store.watches().of(id).count(),
        holds,
        awaits,
    }
}

pub(super) async fn end(
    State(sessions): State<Sessions>,
    request: Request,
) -> Result<StatusCode, Rejection> {
    let number = parameter(&mut request.into_parts().0, "number").await?;
    let session = number.parse().map_err(|_| {
        Rejection::malformed("a session's number is the 16 hexadecimal digits in the listing")
    })?;
    execute(&sessions, Command::Close(session)).await
}
