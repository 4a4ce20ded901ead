//! The operator. Every replica serves the webhook; the one that holds the Lease reconciles.
//!
//! It never chooses a primary, and no request of a group's clients depends on it.

mod config;
mod group;
mod inject;
mod leadership;
mod metrics;
mod policy;
mod readiness;
mod rotation;
mod webhook;

use std::sync::Arc;

use clap::Parser;
use futures::future::join_all;
use kube::Client;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::leadership::Leadership;
use crate::metrics::Metrics;
use crate::webhook::Webhook;

/// What every part of the operator works with.
pub(crate) struct Operator {
    client: Client,
    config: Config,
    metrics: Metrics,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let config = Config::parse();
    understudy_crds::logging::start(config.log_level);
    let client = Client::try_default().await?;
    let operator = Arc::new(Operator { client, config, metrics: Metrics::default() });

    let webhook = Webhook::start(operator.clone()).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut leadership = Leadership::new(operator.clone());
    let reconcile = || {
        let scopes = operator.config.scopes().into_iter();
        join_all(scopes.map(|scope| group::control(operator.clone(), scope)))
    };
    tokio::select! {
        () = leadership.whenever_leading(reconcile) => {}
        _ = terminate.recv() => {}
    }
    tokio::join!(leadership.release(), webhook.finish());
    Ok(())
}
