use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use bytes::Bytes;
use http::StatusCode;

use crate::{LoadStatus, Proxy};

pub(crate) fn routes(proxy: Proxy) -> Router {
    Router::new().route("/v1/load", get(show).put(report)).with_state(proxy)
}

async fn show(State(proxy): State<Proxy>) -> Json<LoadStatus> {
    Json(proxy.load())
}

/// Takes JSON under any content type, so that a plain `curl -d` works.
async fn report(State(proxy): State<Proxy>, body: Bytes) -> (StatusCode, String) {
    match Json::from_bytes(&body) {
        Ok(Json(load)) => {
            proxy.report_load(load);
            (StatusCode::NO_CONTENT, String::new())
        }
        Err(error) => (StatusCode::BAD_REQUEST, error.body_text() + "\n"),
    }
}
