//! The HTTPS endpoint by which the API server has pods injected, and the operator's probes.

mod certificate;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};
use axum::serve::Listener;
use axum::{Json, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use k8s_openapi::api::core::v1::Pod;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::info;
use understudy_crds::ReplicationGroup;
use understudy_crds::names::GROUP_LABEL;
use understudy_peer::listen_on_all;

use crate::Operator;
use crate::inject::inject;

const WEBHOOK_PORT: u16 = 8443;
const ADMIN_PORT: u16 = 8080;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Twice what the API server accepts as an object.
const MAX_REVIEW_BYTES: usize = 6 << 20;
const MAX_CONNECTIONS: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Time for the Service to forget a replica that is stopping.
const LINGER: Duration = Duration::from_secs(3);

pub(crate) struct Webhook {
    stopping: watch::Sender<bool>,
}

impl Webhook {
    pub(crate) async fn start(operator: Arc<Operator>) -> std::io::Result<Self> {
        let (acceptor, acceptors) = watch::channel(None);
        tokio::spawn(certificate::keep_current(operator.clone(), acceptor));

        let (metrics, certified) = (operator.clone(), acceptors.clone());
        let ready = move || match certified.borrow().is_some() {
            true => std::future::ready(StatusCode::OK),
            false => std::future::ready(StatusCode::SERVICE_UNAVAILABLE),
        };
        let admin = Router::new()
            .route("/livez", get(async || StatusCode::OK))
            .route("/readyz", get(ready))
            .route(
                "/metrics",
                get(move || {
                    std::future::ready(([(CONTENT_TYPE, OPEN_METRICS)], metrics.metrics.text()))
                }),
            );
        tokio::spawn(axum::serve(listen_on_all(ADMIN_PORT)?, admin).into_future());

        let routes = Router::new()
            .route("/inject", post(review))
            .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
            .with_state(operator);
        let stopping = watch::Sender::new(false);
        tokio::spawn(serve(listen_on_all(WEBHOOK_PORT)?, acceptors, routes, stopping.subscribe()));
        Ok(Self { stopping })
    }

    /// Has the API server drop its idle connections, and answers what still comes.
    pub(crate) async fn finish(self) {
        sleep(LINGER / 2).await;
        self.stopping.send_replace(true);
        sleep(LINGER / 2).await;
    }
}

async fn serve(
    mut listener: TcpListener,
    acceptors: watch::Receiver<Option<TlsAcceptor>>,
    routes: Router,
    stopping: watch::Receiver<bool>,
) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (tcp, _) = Listener::accept(&mut listener).await;
        let Some(acceptor) = acceptors.borrow().clone() else { continue };
        let Ok(slot) = slots.clone().try_acquire_owned() else { continue };
        let (service, mut stopping) = (TowerToHyperService::new(routes.clone()), stopping.clone());
        tokio::spawn(async move {
            let _slot = slot;
            _ = tcp.set_nodelay(true);
            let Ok(Ok(tls)) = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(tcp)).await else {
                return;
            };
            let mut http = hyper::server::conn::http1::Builder::new();
            // Longer than the API server keeps an idle connection, so that it closes first.
            http.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(120));
            let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(tls), service));
            tokio::select! {
                _ = &mut connection => return,
                _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
            }
            _ = connection.await;
        });
    }
}

async fn review(
    State(operator): State<Arc<Operator>>,
    Json(review): Json<AdmissionReview<Pod>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let request: AdmissionRequest<Pod> = match review.try_into() {
        Ok(request) => request,
        Err(error) => return Json(AdmissionResponse::invalid(error).into_review()),
    };
    let response = AdmissionResponse::from(&request);
    let patched = patch(&operator, request).await;
    let response = match patched.and_then(|patch| Ok(response.clone().with_patch(patch)?)) {
        Ok(response) => {
            operator.metrics.injected.inc();
            response
        }
        Err(refusal) => {
            operator.metrics.refused.inc();
            info!(%refusal, "refused a pod");
            response.deny(refusal)
        }
    };
    Json(response.into_review())
}

async fn patch(
    operator: &Operator,
    request: AdmissionRequest<Pod>,
) -> anyhow::Result<json_patch::Patch> {
    let (pod, namespace) =
        (request.object.unwrap_or_default(), request.namespace.unwrap_or_default());
    let name = pod.labels().get(GROUP_LABEL).map_or("", String::as_str);
    let groups = Api::<ReplicationGroup>::namespaced(operator.client.clone(), &namespace);
    let group = if name.is_empty() { None } else { groups.get_opt(name).await? };
    let group = group.ok_or_else(|| {
        anyhow::anyhow!(
            "there is no ReplicationGroup {name:?} in namespace {namespace}: \
             create it, or correct the pod's label {GROUP_LABEL}"
        )
    })?;
    let injected = inject(&pod, &group, &operator.config.sidecar)?;
    // Both sides lack the fields that our types do not know, so the patch leaves those alone.
    Ok(json_patch::diff(&json!(pod), &json!(injected)))
}
