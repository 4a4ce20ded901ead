//! A group of two whose app is any server of this machine's, run on the primary's network.

use std::net::{Ipv4Addr, SocketAddr};

use crate::{Loopback, Member, Site, Specimen};

/// Where the sidecars listen.
pub const HTTP: u16 = 15_001;
pub const GRPC: u16 = 15_002;
pub const TCP: u16 = 15_003;
/// Where they look for the app.
pub const APP: u16 = 15_011;
pub const APP_HTTP2: u16 = 15_012;
pub const APP_TCP: u16 = 15_013;

pub struct Hosted {
    /// The primary comes first.
    pub members: Vec<Member>,
    pub primary: Loopback,
}

impl Hosted {
    pub async fn start(site: &Site) -> Self {
        let ports = format!(
            "ports: [{{name: own, port: 8080}}, {{name: http, port: {APP}, proxyPort: {HTTP}}},
              {{name: grpc, port: {APP_HTTP2}, proxyPort: {GRPC}, protocol: GRPC}},
              {{name: tcp, port: {APP_TCP}, proxyPort: {TCP}, protocol: TCP}}]"
        );
        Specimen::stateful_set(site, 2).group(&ports).apply(site).await;
        let members = site.healthy("app", 2).await;
        Self { primary: Loopback::of(&members[0]).unwrap(), members }
    }

    /// The way in through one sidecar, and the way through two.
    pub fn entries(&self, port: u16) -> [SocketAddr; 2] {
        [0, 1].map(|member| self.members[member].address(port))
    }
}

/// Where a server listens, on the primary's network.
pub fn local(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
