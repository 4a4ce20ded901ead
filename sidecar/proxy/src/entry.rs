//! The side that faces clients: it accepts them, and finds each request a member that serves it.

mod dispatch;
mod hold;
mod http;
mod idle;
mod normalize;
mod rejection;
mod socket;
mod target;
mod tcp;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use axum::serve::Listener;
use futures::FutureExt;
use socket::ClientSocket;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tracing::debug;

use crate::port::PortState;
use crate::proxy::Shared;
use crate::seldom::seldom;
use crate::{Port, Protocol, StartError};

const BACKLOG: i32 = 4096;

/// One accepted connection.
struct Client {
    shared: Arc<Shared>,
    port: Arc<PortState>,
    ip: IpAddr,
}

pub(crate) fn bind(port: &Port) -> Result<TcpListener, StartError> {
    let listen = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        TcpListener::from_std(socket.into())
    };
    let address = port.listen;
    let bound = listen(address).or_else(|error: io::Error| {
        let no_ipv6 = error.kind() != io::ErrorKind::AddrInUse;
        if no_ipv6 && address.ip() == Ipv6Addr::UNSPECIFIED {
            return listen((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        Err(error)
    });
    bound.map_err(|source| StartError::Listen { name: port.name.clone(), address, source })
}

pub(crate) async fn accept(shared: Arc<Shared>, port: Arc<PortState>, mut listener: TcpListener) {
    let admit = |(socket, address): (TcpStream, SocketAddr)| {
        let Some(counted) = shared.sockets.for_client() else {
            return shared.metrics.rejected(&port.config.name, "TooManyConnections");
        };
        let ip = address.ip().to_canonical();
        let client = Client { shared: shared.clone(), port: port.clone(), ip };
        shared.connections.spawn(client.serve(socket).map(|()| drop(counted)));
    };
    while let Some(accepted) =
        shared.stopping.run_until_cancelled(Listener::accept(&mut listener)).await
    {
        admit(accepted);
    }
    // Closing the listener would reset the connections that the kernel has accepted already.
    if let Ok(listener) = listener.into_std() {
        for (socket, address) in std::iter::from_fn(|| listener.accept().ok()) {
            let socket = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket));
            socket.into_iter().for_each(|socket| admit((socket, address)));
        }
    }
}

impl Client {
    async fn serve(self, socket: TcpStream) {
        let (reader, socket) = ClientSocket::split(socket);
        let (stopped, ip) = (self.shared.stopped.clone(), self.ip);
        let mut dead_peer = self.port.dead_peer.subscribe();
        let serving = match self.port.config.protocol {
            Protocol::Tcp => tcp::serve(self, reader, socket.clone()).boxed(),
            Protocol::Http | Protocol::Grpc => http::serve(self, reader, socket.clone()).boxed(),
        };
        let cut_off = async {
            loop {
                let limit = *dead_peer.borrow_and_update();
                tokio::select! {
                    () = socket.vanished(limit) => break "the client has vanished",
                    () = stopped.cancelled() => break "the sidecar has stopped",
                    Ok(()) = dead_peer.changed() => {}
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = serving => outcome,
            reason = seldom(cut_off) => Err(reason.into()),
        };
        match outcome {
            Ok(()) => socket.linger().await,
            Err(error) => {
                debug!(client = %ip, %error, "resetting a connection");
                socket.reset();
            }
        }
    }
}
