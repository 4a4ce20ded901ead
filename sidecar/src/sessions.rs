//! Sets up sessions, keys and locks, and opens their ports as the group's spec asks.

use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};
use understudy_core::Problem;
use understudy_crds::Roster;
use understudy_crds::sessions::{
    EXPOSED_HTTPS_PORT, EXPOSED_ZOOKEEPER_PORT, SERVER_PREFIX, TOKEN, ZOOKEEPER_PORT,
};
use understudy_log::Log;
use understudy_peer::{Credentials, listen_on_all};
use understudy_sessions::{Config, Exposure, Sessions, http};

use crate::credentials;
use crate::kubernetes::Kubernetes;
use crate::pod::Pod;

const RETRY: Duration = Duration::from_secs(1);
/// What a failover takes beyond the silence that starts it.
const TAKEOVER: Duration = Duration::from_secs(1);
/// From a pod being in sync to its Service sending it traffic: a probe, then the endpoints.
const SERVICE_DELAY: Duration = Duration::from_secs(10);

pub(crate) fn new(pod: &Pod, log: &Log, kubernetes: &Kubernetes) -> Sessions {
    let config = kubernetes.derive(|Roster { spec, .. }| Config {
        min_timeout: spec.sessions.min_timeout.0,
        max_timeout: spec.sessions.max_timeout.0,
        hold: spec.election.lease_duration.0 + TAKEOVER,
        warm_up: if spec.sessions.expose { SERVICE_DELAY } else { Duration::ZERO },
        ..Config::default()
    });
    Sessions::new(log.clone(), &pod.name, config)
}

/// Starts all but the local HTTP API. Returns what keeps a port from opening.
pub(crate) fn start(sessions: &Sessions, kubernetes: &Kubernetes) -> watch::Receiver<Vec<Problem>> {
    let ports = Ports { sessions: sessions.clone(), problems: watch::Sender::default() };
    let problems = ports.problems.subscribe();
    let zookeeper = kubernetes.derive(|roster| roster.spec.sessions.zookeeper);
    let expose = kubernetes.derive(|roster| roster.spec.sessions.expose);
    tokio::spawn(sessions.clone().run());
    tokio::spawn(async move {
        tokio::select! {
            never = while_on(zookeeper.clone(), || ports.serve_own_pod()) => never,
            never = while_on(expose, || ports.serve_other_pods(&zookeeper)) => never,
        }
    });
    problems
}

struct Ports {
    sessions: Sessions,
    problems: watch::Sender<Vec<Problem>>,
}

impl Ports {
    async fn serve_own_pod(&self) -> Infallible {
        let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, ZOOKEEPER_PORT));
        understudy_zookeeper::serve(self.open(ZOOKEEPER_PORT, bind).await, self.sessions.clone())
            .await
    }

    async fn serve_other_pods(&self, zookeeper: &watch::Receiver<bool>) -> Infallible {
        let mut secret = None;
        let exposure = watch::Sender::new(next_exposure(&mut secret).await);
        let open = |port| self.open(port, move || std::future::ready(listen_on_all(port)));
        let https = async {
            let listener = open(EXPOSED_HTTPS_PORT).await;
            http::serve_exposed(listener, self.sessions.clone(), exposure.subscribe()).await
        };
        let zookeeper = while_on(zookeeper.clone(), || async {
            let (listener, sessions) = (open(EXPOSED_ZOOKEEPER_PORT).await, self.sessions.clone());
            understudy_zookeeper::serve_exposed(listener, sessions, exposure.subscribe()).await
        });
        let follow_secret = async {
            loop {
                exposure.send_replace(next_exposure(&mut secret).await);
            }
        };
        tokio::select! {
            never = https => never,
            never = zookeeper => never,
            never = follow_secret => never,
        }
    }

    /// Tries until it succeeds, and reports the port meanwhile.
    async fn open<F>(&self, port: u16, bind: impl Fn() -> F) -> TcpListener
    where
        F: Future<Output = io::Result<TcpListener>>,
    {
        let mut reported = None;
        loop {
            match bind().await {
                Ok(listener) => return listener,
                Err(error) => reported.get_or_insert_with(|| {
                    let message = format!(
                        "cannot serve sessions on port {port}: {error}; move what listens there \
                         in the pod, or turn the setting under `sessions` off"
                    );
                    Reported::new(&self.problems, Problem { reason: "PortTaken".into(), message })
                }),
            };
            sleep(RETRY).await;
        }
    }
}

/// A problem that lasts until this is dropped.
struct Reported<'a>(&'a watch::Sender<Vec<Problem>>, Problem);

impl<'a> Reported<'a> {
    fn new(problems: &'a watch::Sender<Vec<Problem>>, problem: Problem) -> Self {
        warn!("{}", problem.message);
        problems.send_modify(|all| all.push(problem.clone()));
        Self(problems, problem)
    }
}

impl Drop for Reported<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|all| all.retain(|problem| *problem != self.1));
    }
}

/// Runs `serve` whenever `setting` is on. Turning it off closes the connections too.
async fn while_on<F>(mut setting: watch::Receiver<bool>, serve: impl Fn() -> F) -> Infallible
where
    F: Future<Output = Infallible>,
{
    loop {
        let on = *setting.borrow_and_update();
        tokio::select! {
            never = async { serve().await }, if on => return never,
            Ok(()) = setting.changed() => {}
            else => return std::future::pending().await,
        }
    }
}

/// Waits until the group's Secret holds a certificate and token other than those `seen`.
async fn next_exposure(seen: &mut Option<(Credentials, String)>) -> Exposure {
    loop {
        let read = credentials::read_under(SERVER_PREFIX).and_then(|certificate| {
            let token = credentials::path(&format!("{SERVER_PREFIX}{TOKEN}"));
            // A token that a person has put there often ends in a newline.
            Ok((certificate, std::fs::read_to_string(token)?.trim().to_owned()))
        });
        if let Some(new) = read.ok().filter(|new| Some(new) != seen.as_ref()) {
            let (certificate, token) = seen.insert(new);
            match certificate.server() {
                Ok(tls) => {
                    info!("took up the certificate and token for other pods");
                    return Exposure { token: token.clone(), tls: Arc::new(tls) };
                }
                Err(error) => warn!(%error, "cannot use the certificate for other pods"),
            }
        }
        sleep(RETRY).await;
    }
}
