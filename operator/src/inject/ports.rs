//! Moves the names of the group's ports to the sidecar, so that Services which use them follow.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, ContainerPort, PodSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use understudy_crds::Port;
use understudy_crds::names::RESERVED_PORTS;

use super::{Refusal, containers};

fn is_tcp(port: &ContainerPort) -> bool {
    port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
}

/// Returns the ports for the sidecar to declare.
pub(super) fn move_to_sidecar(
    spec: &mut PodSpec,
    ports: &[Port],
) -> Result<Vec<ContainerPort>, Refusal> {
    let declared = || containers(spec).flat_map(|container| container.ports.iter().flatten());
    let mut taken: BTreeSet<_> =
        declared().filter(|it| is_tcp(it)).map(|it| it.container_port).collect();
    let names: BTreeSet<_> = declared().filter_map(|port| port.name.clone()).collect();
    let reserved = || RESERVED_PORTS.map(i32::from);
    if let Some(port) = reserved().find(|port| taken.contains(port)) {
        return Err(Refusal::ReservedPort(port));
    }
    taken.extend(reserved().chain(ports.iter().map(|port| port.port.into())));

    let mut listeners = Vec::new();
    for port in ports {
        let container_port = port.listen_port().into();
        if !taken.insert(container_port) {
            return Err(Refusal::ListenerTaken {
                name: port.name.clone(),
                port: port.listen_port(),
            });
        }
        spec.containers.iter_mut().for_each(|container| number_probes(container, port.port));
        let declared = spec.containers.iter_mut().flat_map(|it| it.ports.iter_mut().flatten());
        let mut moved: Vec<_> = declared
            .filter(|it| is_tcp(it) && it.container_port == i32::from(port.port))
            .map(|it| ContainerPort {
                container_port,
                name: it.name.take(),
                host_port: it.host_port.take(),
                host_ip: it.host_ip.take(),
                protocol: None,
            })
            .collect();
        if moved.is_empty() {
            moved.push(ContainerPort { container_port, ..ContainerPort::default() });
        }
        if moved[0].name.is_none() && !names.contains(&port.name) {
            moved[0].name = Some(port.name.clone());
        }
        listeners.append(&mut moved);
    }
    Ok(listeners)
}

/// A container's probes and hooks can name only its own ports, and `port` is about to lose its name.
fn number_probes(container: &mut Container, port: u16) {
    let Container { ports, startup_probe, readiness_probe, liveness_probe, lifecycle, .. } =
        container;
    let own =
        ports.iter().flatten().filter(|it| is_tcp(it) && it.container_port == i32::from(port));
    let names = Vec::from_iter(own.filter_map(|it| it.name.clone().map(IntOrString::String)));
    let probes = [startup_probe, readiness_probe, liveness_probe].into_iter().flatten();
    let hooks =
        lifecycle.iter_mut().flat_map(|it| [&mut it.post_start, &mut it.pre_stop]).flatten();
    let actions = (probes.map(|it| (&mut it.http_get, &mut it.tcp_socket)))
        .chain(hooks.map(|it| (&mut it.http_get, &mut it.tcp_socket)));
    for (http, tcp) in actions {
        let targets = [http.as_mut().map(|it| &mut it.port), tcp.as_mut().map(|it| &mut it.port)];
        for target in targets.into_iter().flatten().filter(|it| names.contains(it)) {
            *target = IntOrString::Int(port.into());
        }
    }
}
