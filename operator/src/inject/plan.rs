//! Moves the app's probes and lifecycle hooks from the kubelet to the supervisor.

use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use understudy_crds::ReplicationGroupSpec;
use understudy_supervisor::{Action, Plan, Probe};

use super::Refusal;

pub(super) fn take_over(
    app: &mut core::Container,
    group: &ReplicationGroupSpec,
) -> Result<Plan, Refusal> {
    let probes = [&mut app.startup_probe, &mut app.readiness_probe, &mut app.liveness_probe];
    let [startup, readiness, liveness] = probes.map(Option::take);
    let hooks = app.lifecycle.as_mut().map(|it| (it.post_start.take(), it.pre_stop.take()));
    let (post_start, pre_stop) = hooks.unwrap_or_default();
    let probe = |it: Option<core::Probe>| it.map_or(Ok(None), |it| probe(app, it));
    let hook = |it: Option<core::LifecycleHandler>| it.map_or(Ok(None), |it| action(app, it));
    Ok(Plan {
        ports: group.ports.iter().map(|port| port.port).collect(),
        startup: probe(startup)?,
        readiness: probe(readiness)?,
        liveness: probe(liveness)?,
        post_start: hook(post_start)?,
        pre_stop: hook(pre_stop.filter(|handler| handler.sleep.is_none()))?,
    })
}

/// A `preStop` sleep is there to outlast load balancers. The sidecar does that in the app's place,
/// so that clients do not wait through it on every planned move.
pub(super) fn pre_stop_sleep(app: &core::Container) -> Duration {
    let sleep = app.lifecycle.as_ref().and_then(|it| it.pre_stop.as_ref()?.sleep.as_ref());
    sleep.map_or(Duration::ZERO, |sleep| Duration::from_secs(sleep.seconds.unsigned_abs()))
}

fn probe(app: &core::Container, probe: core::Probe) -> Result<Option<Probe>, Refusal> {
    let count = |value: Option<i32>, default| value.map_or(default, i32::unsigned_abs);
    let seconds = |value, default| Duration::from_secs(count(value, default).into());
    let core::Probe { mut exec, http_get, tcp_socket, .. } = probe;
    for word in exec.iter_mut().flat_map(|exec| exec.command.iter_mut().flatten()) {
        *word = expand(word, app);
    }
    let action = match probe.grpc {
        Some(grpc) => {
            Some(Action::Grpc { port: grpc.port as u16, service: grpc.service.unwrap_or_default() })
        }
        None => action(app, core::LifecycleHandler { exec, http_get, tcp_socket, sleep: None })?,
    };
    Ok(action.map(|action| Probe {
        action,
        initial_delay: seconds(probe.initial_delay_seconds, 0),
        period: seconds(probe.period_seconds, 10),
        timeout: seconds(probe.timeout_seconds, 1),
        successes: count(probe.success_threshold, 1),
        failures: count(probe.failure_threshold, 3),
    }))
}

fn action(
    app: &core::Container,
    handler: core::LifecycleHandler,
) -> Result<Option<Action>, Refusal> {
    let core::LifecycleHandler { exec, http_get, tcp_socket, sleep } = handler;
    Ok(if let Some(exec) = exec {
        Some(Action::Exec(exec.command.unwrap_or_default()))
    } else if let Some(get) = http_get {
        let headers = get.http_headers.into_iter().flatten();
        Some(Action::Http {
            host: get.host,
            port: port(app, get.port)?,
            path: get.path.unwrap_or_default(),
            headers: headers.map(|header| (header.name, header.value)).collect(),
            tls: get.scheme.as_deref() == Some("HTTPS"),
        })
    } else if let Some(tcp) = tcp_socket {
        Some(Action::Tcp { host: tcp.host, port: port(app, tcp.port)? })
    } else {
        sleep.map(|sleep| Action::Sleep(Duration::from_secs(sleep.seconds.unsigned_abs())))
    })
}

fn port(app: &core::Container, port: IntOrString) -> Result<u16, Refusal> {
    match port {
        IntOrString::Int(number) => Ok(number as u16),
        IntOrString::String(name) => (app.ports.iter().flatten())
            .find(|port| port.name.as_ref() == Some(&name))
            .map(|port| port.container_port as u16)
            .ok_or(Refusal::UnknownPort(name)),
    }
}

/// As the kubelet does for a probe: `$(NAME)` is a literal variable's value, and `$$` is `$`.
fn expand(word: &str, app: &core::Container) -> String {
    let variables = || app.env.iter().flatten().rev();
    let expand_part = |part: &str| {
        variables().fold(part.to_owned(), |text, variable| {
            text.replace(&format!("$({})", variable.name), variable.value.as_deref().unwrap_or(""))
        })
    };
    word.split("$$").map(expand_part).collect::<Vec<_>>().join("$")
}
