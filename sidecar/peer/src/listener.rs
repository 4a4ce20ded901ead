use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::network::{HANDSHAKE_TIMEOUT, buffered};
use crate::{Network, Service, Stream};

/// Past this many unfinished handshakes, new connections are closed at once.
const MAX_HANDSHAKES: usize = 1024;

/// Accepts the connections of other members, and nobody else's.
pub struct Listener {
    tcp: TcpListener,
    network: Network,
    service: Service,
    handshakes: JoinSet<Option<(Stream, IpAddr)>>,
}

impl Listener {
    pub(crate) fn new(tcp: TcpListener, network: Network, service: Service) -> Self {
        Self { tcp, network, service, handshakes: JoinSet::new() }
    }

    /// The next peer that has proved its membership. Safe to cancel.
    pub async fn accept(&mut self) -> (Stream, IpAddr) {
        loop {
            tokio::select! {
                Some(finished) = self.handshakes.join_next() => {
                    if let Ok(Some(accepted)) = finished {
                        return accepted;
                    }
                }
                accepted = self.tcp.accept() => match accepted {
                    Ok((tcp, address)) => self.start_handshake(tcp, address.ip()),
                    Err(error) => {
                        // Usually a lack of descriptors, which a retry at once would only spin on.
                        warn!(%error, port = self.service.port, "cannot accept a connection");
                        sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
    }

    fn start_handshake(&mut self, tcp: TcpStream, peer: IpAddr) {
        if self.handshakes.len() >= MAX_HANDSHAKES {
            return;
        }
        let acceptor = self.network.acceptor(self.service);
        let handshake = async move {
            tcp.set_nodelay(true)?;
            timeout(HANDSHAKE_TIMEOUT, acceptor.accept(buffered(tcp))).await?
        };
        self.handshakes.spawn(async move {
            let stream = handshake.await.inspect_err(|error| debug!(%peer, %error, "refused"));
            Some((stream.ok()?.into(), peer))
        });
    }
}

/// Listens in the clear on every address that the pod has, of either family.
pub fn listen_on_all(port: u16) -> std::io::Result<TcpListener> {
    let addresses = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let listener = std::net::TcpListener::bind(&addresses.map(|ip: IpAddr| (ip, port).into())[..])?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}
