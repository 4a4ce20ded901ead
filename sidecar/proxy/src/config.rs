use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use understudy_core::{Barrier, Mandate, View};
use understudy_peer::Network;

/// What a proxy keeps for its whole life.
pub struct Config {
    pub ports: Vec<Port>,
    pub network: Network,
    pub view: watch::Receiver<View>,
    pub mandate: Mandate,
    /// Asked before anything that the primary's app sent is passed on.
    pub barrier: Option<Arc<dyn Barrier>>,
    pub limits: Limits,
}

/// One of the group's ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The same on every member.
    pub name: String,
    pub protocol: Protocol,
    /// Where clients connect. `[::]` takes IPv4 too, and IPv4 alone on a node without IPv6.
    pub listen: SocketAddr,
    /// Where this member's app listens.
    pub app: SocketAddr,
}

/// What the app speaks. On `Http` and `Grpc` ports, clients may use HTTP/1 or HTTP/2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1, with WebSocket.
    Http,
    /// HTTP/2 without TLS.
    Grpc,
    Tcp,
}

/// Bounds on what clients can make one member keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Connections from clients, over all ports, and as many to the app, if open files allow.
    pub connections: usize,
    /// Requests and new TCP connections that wait for a primary.
    pub held: usize,
    /// How long a client may take over a request's head, counted from its previous reply.
    ///
    /// The default outlasts the minute for which common load balancers keep an idle connection.
    pub head_timeout: Duration,
    /// Past this many bytes of unfinished HTTP/1 heads, a client that pauses in a long one is cut off.
    pub unfinished_head_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 16_384,
            held: 4096,
            head_timeout: Duration::from_secs(75),
            unfinished_head_bytes: 16 << 20,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "cannot listen on {address} for the port {name:?}: {source}; no container may use that port"
    )]
    Listen { name: String, address: SocketAddr, source: io::Error },
    #[error("cannot listen for the other members' traffic: {0}")]
    Members(io::Error),
    #[error("the port name {0:?} has control characters")]
    Name(String),
}
