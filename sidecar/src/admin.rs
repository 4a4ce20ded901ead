//! Probes and metrics, on a port that changes nothing.

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use understudy_core::Mandate;
use understudy_crds::Standby;
use understudy_crds::names::ADMIN_PORT;
use understudy_peer::listen_on_all;

use crate::conductor::Senses;

/// Answers from the start, so that the app's container need not wait for the member to come up.
#[derive(Clone, Default)]
pub(crate) struct Admin(Arc<OnceLock<(Senses, Registry)>>);

impl Admin {
    pub(crate) fn start() -> std::io::Result<Self> {
        let admin = Self::default();
        let routes = Router::new()
            .route("/livez", get(async || StatusCode::OK))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics))
            .with_state(admin.clone());
        tokio::spawn(axum::serve(listen_on_all(ADMIN_PORT)?, routes).into_future());
        Ok(admin)
    }

    pub(crate) fn attach(&self, senses: Senses, mandate: Mandate, mut registry: Registry) {
        registry.register_collector(Box::new(Gauges { senses: senses.clone(), mandate }));
        _ = self.0.set((senses, registry));
    }
}

async fn ready(State(admin): State<Admin>) -> impl IntoResponse {
    let not = |why| (StatusCode::SERVICE_UNAVAILABLE, why);
    let Some((senses, _)) = admin.0.get() else { return not("starting") };
    let it = senses.clone().now();
    // A Hot app that is broken should stop a rollout, as it would without us.
    let broken = |app: &understudy_supervisor::Report| {
        app.running && !app.ready || app.settled.is_none() && !app.running
    };
    if !it.outlook.ready {
        not("not in sync")
    } else if it.standby == Standby::Hot && it.app.as_ref().is_none_or(broken) {
        not("the app is not ready")
    } else {
        (StatusCode::OK, "ready")
    }
}

async fn metrics(State(admin): State<Admin>) -> impl IntoResponse {
    // Some metrics wait for locks, which the election's thread must not.
    let encoding = tokio::task::spawn_blocking(move || {
        let mut body = String::new();
        if let Some((_, registry)) = admin.0.get() {
            _ = text::encode(&mut body, registry);
        }
        body
    });
    let body = encoding.await.unwrap_or_default();
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
}

struct Gauges {
    senses: Senses,
    mandate: Mandate,
}

impl std::fmt::Debug for Gauges {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Gauges")
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let it = self.senses.clone().now();
        let (view, app) = (&it.view, it.app.unwrap_or_default());
        for (name, help, value) in [
            (
                "primary",
                "Whether this member acts as primary",
                self.mandate.holds(view.term).into(),
            ),
            (
                "has_primary",
                "Whether this member knows of a primary",
                view.primary.is_some().into(),
            ),
            ("term", "The highest term seen", view.term.0 as i64),
            (
                "in_sync",
                "Whether this member is in sync",
                view.in_sync.contains(&view.me.id).into(),
            ),
            ("in_sync_members", "The size of the in-sync set", view.in_sync.len() as i64),
            ("peers", "Members that this one is connected to", view.peers.len() as i64),
            ("app_ready", "Whether the app runs and passes its probes", app.ready.into()),
            (
                "app_failures",
                "Failures of the app and its hooks in this container",
                app.failures.into(),
            ),
        ] {
            let metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            ConstGauge::<i64>::new(value).encode(metric)?;
        }
        Ok(())
    }
}
