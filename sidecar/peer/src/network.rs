use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ServerConfig};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::BufReader;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Credentials, CredentialsError, Framed, Listener, framed};

/// A lost SYN is better sent again on a new socket than after the kernel's growing pauses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// An authenticated connection to another member.
pub type Stream = tokio_rustls::TlsStream<BufReader<TcpStream>>;

/// rustls asks for 4 KiB at a time, and each would be a system call.
pub(crate) fn buffered(tcp: TcpStream) -> BufReader<TcpStream> {
    BufReader::with_capacity(64 << 10, tcp)
}

/// One kind of conversation between members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    pub port: u16,
    /// Its name and format version. TLS refuses a peer that speaks another.
    pub protocol: &'static str,
}

impl Service {
    pub const ELECTION: Self = Self { port: 7302, protocol: "understudy-election/1" };
    pub const TRAFFIC: Self = Self { port: 7303, protocol: "understudy-traffic/1" };
    pub const LOG: Self = Self { port: 7304, protocol: "understudy-log/1" };
    pub const FILES: Self = Self { port: 7305, protocol: "understudy-files/1" };
}

/// One member's end of the group's network. Clones share their credentials.
#[derive(Clone)]
pub struct Network {
    ip: IpAddr,
    tls: Arc<ArcSwap<(ClientConfig, ServerConfig)>>,
}

impl Network {
    pub fn new(ip: IpAddr, credentials: &Credentials) -> Result<Self, CredentialsError> {
        Ok(Self { ip, tls: Arc::new(ArcSwap::from_pointee(credentials.mutual()?)) })
    }

    /// Uses `credentials` for every new connection, and leaves the open ones alone.
    pub fn rotate(&self, credentials: &Credentials) -> Result<(), CredentialsError> {
        self.tls.store(Arc::new(credentials.mutual()?));
        Ok(())
    }

    pub fn listen(&self, service: Service) -> io::Result<Listener> {
        let socket = self.socket()?;
        socket.set_reuseaddr(true)?;
        socket.bind(SocketAddr::new(self.ip, service.port))?;
        Ok(Listener::new(socket.listen(1024)?, self.clone(), service))
    }

    pub async fn connect(&self, peer: IpAddr, service: Service) -> io::Result<Stream> {
        let socket = self.socket()?;
        socket.bind(SocketAddr::new(self.ip, 0))?;
        let address = SocketAddr::new(peer, service.port);
        let tcp = timeout(CONNECT_TIMEOUT, socket.connect(address)).await??;
        tcp.set_nodelay(true)?;

        let mut config = self.tls.load().0.clone();
        config.alpn_protocols = vec![service.protocol.into()];
        let name = ServerName::try_from(Credentials::MEMBER).map_err(io::Error::other)?;
        let handshake = TlsConnector::from(Arc::new(config)).connect(name, buffered(tcp));
        Ok(timeout(HANDSHAKE_TIMEOUT, handshake).await??.into())
    }

    pub(crate) fn acceptor(&self, service: Service) -> TlsAcceptor {
        let mut config = self.tls.load().1.clone();
        config.alpn_protocols = vec![service.protocol.into()];
        Arc::new(config).into()
    }

    fn socket(&self) -> io::Result<TcpSocket> {
        if self.ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
    }
}

/// Speaks in messages of at most `max_bytes`, to a member that may vanish for at most `dead_peer`.
pub fn conversation<In, Out>(
    stream: Stream,
    max_bytes: usize,
    dead_peer: Duration,
) -> io::Result<Framed<Stream, In, Out>> {
    detect_dead_peer(stream.get_ref().0.get_ref(), dead_peer)?;
    Ok(framed(stream, max_bytes))
}

/// Has the kernel fail `socket` once its peer has acknowledged nothing for `limit`, idle or not.
///
/// This also fails a live peer that keeps its window shut for that long.
pub fn detect_dead_peer(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    let probe = (limit / 3).max(Duration::from_secs(1));
    let socket = SockRef::from(socket);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(probe).with_interval(probe))?;
    socket.set_tcp_user_timeout(Some(limit))
}
