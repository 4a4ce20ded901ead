//! The HTTP API, as `openapi.yaml` describes it.

mod admin;
mod error;
mod events;
mod input;
mod keys;
mod locks;
mod sessions;
mod transactions;

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::middleware::map_request_with_state;
use axum::routing::{delete, get, post, put};
use error::Rejection;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::watch;
use understudy_peer::detect_dead_peer;

use crate::{Exposure, Sessions, accept};

pub const OPENAPI: &str = include_str!("../openapi.yaml");

const DEAD_CLIENT: Duration = Duration::from_secs(30);

/// For the pod's own containers, and for whoever may forward a port to it.
pub fn local(sessions: Sessions) -> Router {
    common()
        .route("/v1/admin/sessions", get(admin::list))
        .route("/v1/admin/sessions/{number}", delete(admin::end))
        .with_state(sessions)
}

/// Serves other pods, over TLS and only with the group's token.
pub async fn serve_exposed(
    listener: TcpListener,
    sessions: Sessions,
    exposure: watch::Receiver<Exposure>,
) -> Infallible {
    let guard = map_request_with_state(exposure.clone(), require_token);
    let service = TowerToHyperService::new(common().with_state(sessions).layer(guard));
    accept(listener, |stream, _| {
        let (exposure, service) = (exposure.borrow().clone(), service.clone());
        async move {
            detect_dead_peer(&stream, DEAD_CLIENT)?;
            let stream = TokioIo::new(exposure.secure(stream).await?);
            let served =
                http1::Builder::new().timer(TokioTimer::new()).serve_connection(stream, service);
            served.await.map_err(io::Error::other)
        }
    })
    .await
}

fn common() -> Router<Sessions> {
    let key = get(keys::get).put(keys::put).delete(keys::delete);
    Router::new()
        .route("/v1/openapi.yaml", get(async || ([(CONTENT_TYPE, "application/yaml")], OPENAPI)))
        .route("/v1/sessions", post(sessions::open))
        .route("/v1/sessions/{id}", put(sessions::heartbeat).delete(sessions::close))
        .route("/v1/sessions/{id}/events", get(events::of_session))
        .route("/v1/sessions/{id}/watches/{*path}", put(sessions::watch).delete(sessions::unwatch))
        .route("/v1/sessions/{id}/watches/", put(sessions::watch).delete(sessions::unwatch))
        .route("/v1/keys", get(keys::get))
        .route("/v1/keys/", key.clone())
        .route("/v1/keys/{*path}", key)
        .route("/v1/transactions", post(transactions::run))
        .route("/v1/locks/{*path}", post(locks::acquire).delete(locks::release))
}

async fn require_token(
    State(exposure): State<watch::Receiver<Exposure>>,
    request: Request,
) -> Result<Request, Rejection> {
    let header = request.headers().get(AUTHORIZATION).map(|value| value.as_bytes());
    let accepted =
        header.and_then(|value| value.split_at_checked(7)).is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case(b"Bearer ") && exposure.borrow().accepts(token)
        });
    if accepted { Ok(request) } else { Err(Rejection::Unauthorized) }
}
