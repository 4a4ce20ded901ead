//! The way to the API server, and through it to a member's sidecar.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use understudy_crds::ReplicationGroup;
use understudy_crds::names::API_PORT;

const MAX_REPLY: usize = 64 << 20;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// The namespace; by default, the context's
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
    /// The user to impersonate
    #[arg(long = "as", global = true)]
    user: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) namespace: String,
}

impl Cluster {
    pub(crate) async fn connect(connection: &Connection) -> anyhow::Result<Self> {
        let options =
            KubeConfigOptions { context: connection.context.clone(), ..Default::default() };
        let mut config = match &connection.kubeconfig {
            Some(path) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await?,
        };
        config.auth_info.impersonate = connection.user.clone().or(config.auth_info.impersonate);
        config.connect_timeout = Some(Duration::from_secs(10));
        config.default_retry = false;
        let namespace = connection.namespace.clone().unwrap_or(config.default_namespace.clone());
        Ok(Self { client: config.try_into()?, namespace })
    }

    pub(crate) fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub(crate) async fn group(&self, name: &str) -> anyhow::Result<ReplicationGroup> {
        let group = self.api().get_opt(name).await?;
        group.with_context(|| format!("there is no group {name:?} in namespace {}", self.namespace))
    }

    /// Calls the loopback API of a pod's sidecar by port-forwarding. Any status but 2xx is an error.
    pub(crate) async fn call(
        &self,
        pod: &str,
        method: Method,
        path: &str,
    ) -> anyhow::Result<Response<Incoming>> {
        let mut forward = self.api::<Pod>().portforward(pod, &[API_PORT]).await?;
        let stream = forward.take_stream(API_PORT).context("the port was not forwarded")?;
        let (mut client, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(async move { (connection.await, forward.abort()) });
        let request = Request::builder().method(method).uri(path).header("host", "localhost");
        let response = client.send_request(request.body(Empty::<Bytes>::new())?).await?;
        let status = response.status();
        ensure!(
            status.is_success(),
            "{pod} answered {status}: {}",
            String::from_utf8_lossy(&read(response).await?)
        );
        Ok(response)
    }

    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        pod: &str,
        path: &str,
    ) -> anyhow::Result<T> {
        Ok(serde_json::from_slice(&read(self.call(pod, Method::GET, path).await?).await?)?)
    }
}

async fn read(response: Response<Incoming>) -> anyhow::Result<Bytes> {
    let body = Limited::new(response.into_body(), MAX_REPLY).collect().await;
    Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes())
}

/// The API server's own words are clearer than kube's account of them.
pub(crate) fn explain(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.message.clone(),
        _ => format!("{error:#}"),
    }
}
