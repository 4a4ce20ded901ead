use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use nix::sys::socket::setsockopt;
use nix::{libc, setsockopt_impl, sockopt_impl};
use tokio::net::{TcpSocket, TcpStream};

use crate::Port;

/// Where an IPv6 pod's connections to an app that has only IPv4 come from.
const NOT_LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 6));

sockopt_impl!(LatePort, SetOnly, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, bool);

/// Connects to one port of the app, and never as `127.0.0.1`.
///
/// Many apps ask localhost for no password, and every client would get that trust.
pub(super) struct Dialer {
    pod_ip: IpAddr,
    addresses: Vec<SocketAddr>,
}

impl Dialer {
    pub(super) fn new(port: &Port, pod_ip: IpAddr) -> Self {
        // Some apps listen on the pod's address alone. Loopback comes first where it can, since
        // only there does the kernel reuse a port that is in TIME_WAIT.
        let on_pod_ip = SocketAddr::new(pod_ip, port.app.port());
        let differs = on_pod_ip != port.app && port.app.port() != port.listen.port();
        let mut addresses: Vec<_> =
            [port.app].into_iter().chain(differs.then_some(on_pod_ip)).collect();
        addresses.sort_by_key(|address| address.is_ipv4() != pod_ip.is_ipv4());
        Self { pod_ip, addresses }
    }

    pub(super) async fn connect(&self) -> io::Result<TcpStream> {
        let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in &self.addresses {
            outcome = self.connect_to(*address).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        let same_family = address.is_ipv4() == self.pod_ip.is_ipv4();
        socket.set_nodelay(true)?;
        let _ = setsockopt(&socket, LatePort, &true);
        socket.bind((if same_family { self.pod_ip } else { NOT_LOCALHOST }, 0).into())?;
        socket.connect(address).await
    }
}
