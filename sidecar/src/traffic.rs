//! Sets the proxy up for the group's ports.

mod policy;

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use understudy_core::Barrier;
use understudy_crds::Protocol;
use understudy_peer::Network;
use understudy_proxy::{self as proxy, Config, Limits, Proxy};

use crate::elector::ElectionHandle;
use crate::kubernetes::Kubernetes;
use crate::pod::Pod;

pub(crate) fn start(
    pod: &Pod,
    network: &Network,
    election: &ElectionHandle,
    barrier: Option<Arc<dyn Barrier>>,
    kubernetes: &Kubernetes,
) -> anyhow::Result<Proxy> {
    let ports = pod.settings.ports.iter().map(|port| proxy::Port {
        name: port.name.clone(),
        protocol: match port.protocol {
            Protocol::Http => proxy::Protocol::Http,
            Protocol::Grpc => proxy::Protocol::Grpc,
            Protocol::Tcp => proxy::Protocol::Tcp,
        },
        listen: (Ipv6Addr::UNSPECIFIED, port.listen_port()).into(),
        app: (Ipv4Addr::LOCALHOST, port.port).into(),
    });
    let proxy = Proxy::start(Config {
        ports: ports.collect(),
        network: network.clone(),
        view: election.view.clone(),
        mandate: election.mandate.clone(),
        barrier,
        limits: Limits::default(),
    })?;
    policy::follow(proxy.clone(), pod, kubernetes.roster.clone());
    Ok(proxy)
}
