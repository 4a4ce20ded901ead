//! Tells the group's gateways who the new primary is.

use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use http_body_util::Full;
use hyper::Request;
use hyper::header::CONTENT_TYPE;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};
use understudy_core::{Backoff, Term};
use understudy_crds::Roster;

use crate::pod::Pod;

const RETRIES: Backoff = Backoff::doubling(Duration::from_millis(100), Duration::from_secs(30));
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);

/// Each gateway is tried until it accepts, or the result is dropped.
pub(crate) fn all(pod: &Pod, roster: &Roster, term: Term) -> JoinSet<()> {
    let (namespace, group) = (&pod.namespace, &pod.settings.group);
    let news = json!({"namespace": namespace, "group": group, "primary": pod.name, "ip": pod.ip, "term": term});
    let news = Bytes::from(news.to_string());
    let tell = async |index: usize, url: String, news: Bytes| {
        // A URL may hold a secret, so the log names it by its place in the list.
        for retry in 0.. {
            match post(&url, news.clone()).await {
                Ok(()) => return info!(index, "notified a gateway"),
                Err(error) => warn!(index, error = format!("{error:#}"), "cannot notify a gateway"),
            }
            sleep(RETRIES.delay(retry)).await;
        }
    };
    let gateways = roster.spec.notify.iter().enumerate();
    gateways.map(|(index, gateway)| tell(index, gateway.url.clone(), news.clone())).collect()
}

async fn post(url: &str, news: Bytes) -> anyhow::Result<()> {
    let request =
        Request::post(url).header(CONTENT_TYPE, "application/json").body(Full::new(news))?;
    let client = Client::builder(TokioExecutor::new()).build_http();
    let status = timeout(ATTEMPT_TIMEOUT, client.request(request)).await??.status();
    ensure!(status.is_success(), "status {status}");
    Ok(())
}
