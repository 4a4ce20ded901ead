//! What the servers for other pods have in common.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use rustls::ServerConfig;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::debug;

/// On one port. Past this, new connections are closed at once.
const MAX_CONNECTIONS: usize = 16_384;
const HANDSHAKE: Duration = Duration::from_secs(5);

/// How other pods know this group, and how it knows them.
#[derive(Clone)]
pub struct Exposure {
    pub token: String,
    pub tls: Arc<ServerConfig>,
}

impl Exposure {
    pub fn accepts(&self, token: &[u8]) -> bool {
        !token.is_empty() && bool::from(self.token.as_bytes().ct_eq(token))
    }

    pub async fn secure(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        timeout(HANDSHAKE, TlsAcceptor::from(self.tls.clone()).accept(stream)).await?
    }
}

/// Runs `serve` for each connection. Dropping the future closes them all.
pub async fn accept<F>(
    mut listener: TcpListener,
    mut serve: impl FnMut(TcpStream, SocketAddr) -> F,
) -> Infallible
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = connections.join_next() => {}
            (stream, peer) = Listener::accept(&mut listener) => {
                if connections.len() >= MAX_CONNECTIONS {
                    debug!(%peer, "refused: too many connections");
                    continue;
                }
                let _ = stream.set_nodelay(true);
                let served = serve(stream, peer);
                connections.spawn(async move {
                    served.await.unwrap_or_else(|error| debug!(%peer, %error, "connection ended"));
                });
            }
        }
    }
}
