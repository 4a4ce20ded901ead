//! A plain HTTP client, which never repeats a request that it has sent.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;

use crate::secs;

/// Keeps its connections alive.
#[derive(Clone)]
pub struct Client {
    pool: legacy::Client<HttpConnector, Full<Bytes>>,
    timeout: Duration,
}

impl Client {
    pub fn new(timeout: Duration) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self { pool: legacy::Client::builder(TokioExecutor::new()).build(connector), timeout }
    }

    /// The body of a 2xx reply.
    pub async fn send(
        &self,
        method: &str,
        to: SocketAddr,
        path: &str,
        body: &str,
    ) -> anyhow::Result<String> {
        let request = Request::builder().method(method).uri(format!("http://{to}{path}"));
        let exchange = async {
            let response = self.pool.request(request.body(body.to_owned().into())?).await?;
            let status = response.status();
            let body = String::from_utf8(response.into_body().collect().await?.to_bytes().into())?;
            ensure!(status.is_success(), "{status}: {body}");
            Ok(body)
        };
        tokio::time::timeout(self.timeout, exchange).await?
    }
}

/// On a new connection, with patience for a held request.
pub async fn get(to: SocketAddr, path: &str) -> anyhow::Result<String> {
    Client::new(secs(40)).send("GET", to, path, "").await
}
