//! Carries out a probe or a lifecycle hook as the kubelet would.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::{BufMut, Bytes};
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::Request;
use hyper::client::conn::{http1, http2};
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, TE, USER_AGENT};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;
use understudy_peer::crypto;
use understudy_supervisor::{Action, Hook};

use crate::processes::Processes;

/// A gRPC frame holding `HealthCheckResponse { status: SERVING }`.
const SERVING: [u8; 7] = [0, 0, 0, 0, 2, 0x08, 1];

#[derive(Clone)]
pub(crate) struct Actions {
    pub(crate) processes: Processes,
    pub(crate) pod_ip: IpAddr,
}

impl Actions {
    pub(crate) async fn hook(&self, hook: &Hook, capture: bool) -> Result<String, String> {
        let outcome = within(hook.timeout, self.processes.run(&hook.command, capture)).await;
        outcome.map_err(|failure| format!("the {} hook {failure}", hook.name))
    }

    /// `quiet` keeps a command's output out of the log.
    pub(crate) async fn perform(&self, action: &Action, quiet: bool) -> Result<(), String> {
        let outcome = match action {
            Action::Exec(words) => return self.processes.run(words, quiet).await.map(drop),
            Action::Sleep(duration) => {
                tokio::time::sleep(*duration).await;
                Ok(())
            }
            Action::Tcp { host, port } => self.connect(host, *port).await.map(drop),
            Action::Http { host, port, path, headers, tls } => {
                self.http_get(host, *port, path, headers, *tls).await
            }
            Action::Grpc { port, service } => self.grpc_health(*port, service).await,
        };
        outcome.map_err(|error| format!("failed: {error:#}"))
    }

    /// The connection, and the authority by which to address it.
    async fn connect(
        &self,
        host: &Option<String>,
        port: u16,
    ) -> anyhow::Result<(TcpStream, String)> {
        let host = host.clone().unwrap_or_else(|| self.pod_ip.to_string());
        let stream = TcpStream::connect((host.as_str(), port)).await?;
        stream.set_nodelay(true)?;
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        Ok((stream, format!("{host}:{port}")))
    }

    async fn http_get(
        &self,
        host: &Option<String>,
        port: u16,
        path: &str,
        headers: &[(String, String)],
        tls: bool,
    ) -> anyhow::Result<()> {
        let (tcp, authority) = self.connect(host, port).await?;
        let stream = if tls {
            let config = ClientConfig::builder_with_provider(crypto())
                .with_safe_default_protocol_versions()?
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AnyCertificate))
                .with_no_client_auth();
            let name = ServerName::from(tcp.peer_addr()?.ip());
            Either::Left(TlsConnector::from(Arc::new(config)).connect(name, tcp).await?)
        } else {
            Either::Right(tcp)
        };
        let (mut client, connection) = http1::handshake(TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));

        let request = Request::get(format!("/{}", path.trim_start_matches('/')));
        let request = headers.iter().fold(request, |it, (name, value)| it.header(name, value));
        let mut request = request.body(Empty::<Bytes>::new())?;
        // Apps tell probes from users by this agent.
        for (name, value) in [(HOST, &*authority), (USER_AGENT, "kube-probe/1"), (ACCEPT, "*/*")] {
            request.headers_mut().entry(name).or_insert(value.parse()?);
        }
        let status = client.send_request(request).await?.status();
        ensure!(status.is_success() || status.is_redirection(), "status {status}");
        Ok(())
    }

    async fn grpc_health(&self, port: u16, service: &str) -> anyhow::Result<()> {
        let (tcp, authority) = self.connect(&None, port).await?;
        let (mut client, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(tcp)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));

        let request = Request::post(format!("http://{authority}/grpc.health.v1.Health/Check"))
            .header(CONTENT_TYPE, "application/grpc")
            .header(TE, "trailers")
            .body(Full::new(health_check_request(service)))?;
        let body = Limited::new(client.send_request(request).await?.into_body(), 4096);
        let body = body.collect().await.map_err(|error| anyhow!(error))?.to_bytes();
        (body[..] == SERVING).then_some(()).context("not serving")
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    let outcome = tokio::time::timeout(limit, work).await;
    outcome.unwrap_or_else(|_| Err(format!("did not finish within {limit:.0?}")))
}

/// A gRPC frame holding `HealthCheckRequest { service }`.
fn health_check_request(service: &str) -> Bytes {
    let mut message = vec![0x0a];
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length as u8 | 0x80);
        length >>= 7;
    }
    message.push(length as u8);
    message.extend(service.as_bytes());
    let mut frame = vec![0];
    frame.put_u32(message.len() as u32);
    frame.extend(message);
    frame.into()
}

/// The kubelet does not verify the certificate of an HTTPS probe either.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}
