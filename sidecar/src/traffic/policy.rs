//! Keeps the proxy's policies and performance factor as the roster has them.

use std::sync::Arc;

use tokio::sync::watch;
use understudy_core::Backoff;
use understudy_crds::Roster;
use understudy_crds::policy::{self as spec, LoadBalancingPolicySpec};
use understudy_proxy::{
    Affinity, Balancing, Cause, Destination, Policy, Proxy, Retry, Route, Timeouts,
};

use crate::pod::Pod;

/// Applies the present roster before it returns, and each later one as it comes.
pub(super) fn follow(proxy: Proxy, pod: &Pod, mut rosters: watch::Receiver<Arc<Roster>>) {
    let (ports, uid) = (pod.settings.ports.clone(), pod.uid.clone());
    let apply = move |roster: &Roster| {
        for port in &ports {
            let policy = roster.policies.get(&port.name).map(compile);
            proxy.set_policy(&port.name, policy.unwrap_or_default());
        }
        let factor = roster.member(&uid).and_then(|me| me.performance_factor);
        proxy.set_performance_factor(factor.unwrap_or(1.0));
    };
    apply(&rosters.borrow_and_update());
    tokio::spawn(async move {
        while rosters.changed().await.is_ok() {
            apply(&rosters.borrow_and_update());
        }
    });
}

fn compile(spec: &LoadBalancingPolicySpec) -> Policy {
    let spec::Timeouts { hold, dead_peer, request, attempt } = &spec.timeouts;
    Policy {
        routes: spec.routes.iter().filter(|_| spec.enabled).map(route).collect(),
        balancing: match spec.method {
            spec::Method::RoundRobin => Balancing::RoundRobin,
            spec::Method::LoadFactor => Balancing::LoadFactor,
        },
        worker_threads: spec.worker_threads.unwrap_or(1),
        affinity: spec.affinity.as_ref().and_then(affinity),
        retry: retry(&spec.retry),
        timeouts: Timeouts {
            hold: hold.0,
            dead_peer: dead_peer.0,
            request: request.map(|limit| limit.0),
            attempt: attempt.map(|limit| limit.0),
        },
        access_log: spec.access_log,
    }
}

fn route(spec: &spec::Route) -> Route {
    let methods: Result<_, _> = spec.methods.iter().map(|method| method.parse()).collect();
    let to = match spec.to {
        spec::Destination::Workers if methods.is_ok() => Destination::Workers,
        spec::Destination::Any if methods.is_ok() => Destination::Any,
        // The schema admits no bad method, but a route that lost its methods would match them all.
        _ => Destination::Primary,
    };
    Route { methods: methods.unwrap_or_default(), path_prefix: spec.path_prefix.clone(), to }
}

fn affinity(spec: &spec::Affinity) -> Option<Affinity> {
    match spec {
        spec::Affinity { cookie: Some(name), .. } => Some(Affinity::Cookie(name.clone())),
        spec::Affinity { header: Some(name), .. } => name.parse().ok().map(Affinity::Header),
        spec::Affinity { client_ip, .. } => client_ip.filter(|on| *on).map(|_| Affinity::ClientIp),
    }
}

fn retry(spec: &spec::Retry) -> Retry {
    let causes = spec.retry_on.iter().map(|cause| match cause {
        spec::RetryOn::ConnectFailure => Cause::ConnectFailure,
        spec::RetryOn::Reset => Cause::Reset,
        spec::RetryOn::Timeout => Cause::Timeout,
    });
    Retry {
        on: causes.chain(spec.status_codes.iter().copied().map(Cause::Status)).collect(),
        backoff: Backoff {
            initial: spec.initial_delay.0,
            multiplier: spec.multiplier,
            max: spec.max_delay.0,
            jitter: spec.jitter.0,
        },
        max_retries: spec.max_retries,
        budget_percent: spec.budget_percent,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::{Value, json};

    use super::*;

    fn compiled(mut spec: Value) -> Policy {
        spec["group"] = "app".into();
        compile(&serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn an_empty_policy_is_the_same_as_none_and_a_disabled_one_has_no_routes() {
        assert_eq!(compiled(json!({})), Policy::default());
        let disabled = json!({"enabled": false, "routes": [{"to": "Workers"}]});
        assert_eq!(compiled(disabled), Policy::default());
    }

    #[test]
    fn every_field_reaches_the_proxy() {
        let ms = Duration::from_millis;
        let spec = json!({
            "method": "LoadFactor",
            "routes": [{"methods": ["GET"], "pathPrefix": "/jobs", "to": "Any"}],
            "workerThreads": 16,
            "affinity": {"header": "X-User"},
            "retry": {
                "retryOn": ["Timeout"], "statusCodes": [503], "initialDelay": "500ms",
                "multiplier": 3, "maxDelay": "10s", "jitter": "100ms", "maxRetries": 20,
                "budgetPercent": 50,
            },
            "timeouts": {"hold": "1s", "deadPeer": "2s", "request": "4s", "attempt": "3s"},
            "accessLog": true,
        });
        let (methods, path_prefix) = (vec![hyper::Method::GET], "/jobs".into());
        let expected = Policy {
            routes: vec![Route { methods, path_prefix, to: Destination::Any }],
            balancing: Balancing::LoadFactor,
            worker_threads: 16,
            affinity: Some(Affinity::Header("x-user".parse().unwrap())),
            retry: Retry {
                on: vec![Cause::Timeout, Cause::Status(503)],
                backoff: Backoff {
                    initial: ms(500),
                    multiplier: 3.0,
                    max: ms(10_000),
                    jitter: ms(100),
                },
                max_retries: 20,
                budget_percent: 50,
            },
            timeouts: Timeouts {
                hold: ms(1000),
                dead_peer: ms(2000),
                request: Some(ms(4000)),
                attempt: Some(ms(3000)),
            },
            access_log: true,
        };
        assert_eq!(compiled(spec), expected);
    }
}
