//! The webhook's certificate, which the replicas share through a Secret and rotate themselves.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use crate::Operator;
use crate::rotation::rotate;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(500);

pub(super) async fn keep_current(operator: Arc<Operator>, out: watch::Sender<Option<TlsAcceptor>>) {
    loop {
        match timeout(CHECK_INTERVAL, refresh(&operator)).await.unwrap_or_else(|e| Err(e.into())) {
            Ok(acceptor) => _ = out.send_replace(Some(acceptor)),
            Err(error) => warn!(%error, "cannot refresh the webhook's certificate"),
        }
        let certified = out.borrow().is_some();
        sleep(if certified { CHECK_INTERVAL } else { RETRY }).await;
    }
}

/// Every write carries the version that was read, so of two replicas that race, one tries again.
async fn refresh(operator: &Operator) -> anyhow::Result<TlsAcceptor> {
    let Operator { client, config, .. } = operator;
    let (name, params) = (&config.name, PostParams::default());
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    let stored = secrets.get_opt(name).await?;
    let mut secret = stored.clone().unwrap_or_default();
    secret.metadata.name = Some(name.clone());
    let names = [format!("{name}.{}.svc", client.default_namespace())];
    let data = secret.data.get_or_insert_default();
    let credentials = rotate(data, &names, jiff::Timestamp::now(), config.credential_lifetime)?;
    match stored {
        None => _ = secrets.create(&params, &secret).await?,
        Some(stored) if stored != secret => _ = secrets.replace(name, &params, &secret).await?,
        Some(_) => {}
    }

    let configurations = Api::<MutatingWebhookConfiguration>::all(client.clone());
    let stored = configurations.get(name).await?;
    let mut configuration = stored.clone();
    for webhook in configuration.webhooks.iter_mut().flatten() {
        let bundle = k8s_openapi::ByteString(credentials.authorities.clone().into());
        webhook.client_config.ca_bundle = Some(bundle);
    }
    if configuration != stored {
        configurations.replace(name, &params, &configuration).await?;
    }
    Ok(Arc::new(credentials.server()?).into())
}
