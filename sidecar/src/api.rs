//! The API that the app reaches on loopback. Other parts bring their own routes.

use std::convert::Infallible;
use std::net::Ipv4Addr;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use understudy_core::Mandate;
use understudy_crds::Standby;
use understudy_crds::names::API_PORT;
use understudy_crds::status::Role;
use understudy_proxy::Proxy;

use crate::conductor::{Senses, Situation};
use crate::replication::Replication;

#[derive(Clone)]
struct Member {
    senses: Senses,
    mandate: Mandate,
    replication: Replication,
    proxy: Proxy,
}

#[derive(Deserialize)]
struct Options {
    watch: Option<String>,
}

pub(crate) fn routes(
    senses: Senses,
    mandate: Mandate,
    replication: Replication,
    proxy: Proxy,
) -> Router {
    let sessions = understudy_sessions::http::local(replication.sessions.clone());
    Router::new()
        .route("/v1/status", get(status))
        .route("/v1/member", get(member))
        .with_state(Member { senses, mandate, replication, proxy })
        .merge(sessions)
}

pub(crate) async fn serve(routes: Router) -> std::io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, API_PORT)).await?;
    tokio::spawn(
        axum::serve(listener.tap_io(|tcp| _ = tcp.set_nodelay(true)), routes).into_future(),
    );
    Ok(())
}

async fn status(State(mut member): State<Member>, Query(options): Query<Options>) -> Response {
    if options.watch.is_none() {
        return Json(describe(&member.senses.now(), &member.mandate)).into_response();
    }
    let lines = futures::stream::unfold((member, Value::Null), async |(member, last)| {
        let changed =
            |it: &Situation| Some(describe(it, &member.mandate)).filter(|new| *new != last);
        let status = member.senses.until(changed).await;
        Some((Ok::<_, Infallible>(format!("{status}\n")), (member, status)))
    });
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}

fn describe(it: &Situation, mandate: &Mandate) -> Value {
    // A Hot app that acts on this answer must be behind the fence first. A Cold one always is.
    let fenced = it.app.as_ref().is_some_and(|app| app.leads == Some(it.view.term));
    let acting = mandate.holds(it.view.term) && (fenced || it.standby == Standby::Cold);
    let primary = it.view.primary.as_ref().filter(|_| acting || !it.view.is_primary());
    json!({
        "role": Role::of(acting),
        "primary": primary.map(|primary| &primary.name),
        "term": it.view.term,
        "readOnly": primary.is_none(),
    })
}

/// What `kubectl understudy status` shows of this member.
async fn member(State(mut member): State<Member>) -> Json<Value> {
    let it = member.senses.now();
    let app = match &it.app {
        None => "NoContainer",
        Some(_) if it.outlook.leads.is_some() && !it.outlook.acting => "Paused",
        Some(app) if app.ready => "Running",
        Some(app) if app.running => "NotReady",
        Some(app) if app.settled.is_some() => "StandingBy",
        Some(_) => "Restarting",
    };
    Json(
        json!({"app": app, "logIndex": member.replication.log.last(), "load": member.proxy.load()}),
    )
}
