use std::sync::Arc;
use std::time::Duration;

use prometheus_client::registry::Registry;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use understudy_core::{Instant, Term, View};
use understudy_peer::Service;

use crate::app::App;
use crate::balance::{AppLoad, LoadStatus, REPORT_INTERVAL, Tally};
use crate::link::{self, Links};
use crate::metrics::Metrics;
use crate::port::PortState;
use crate::sockets::Sockets;
use crate::{Config, Limits, Policy, StartError, Timeouts, api, entry};

/// However short the hold, requests in flight may have this long.
const BEARABLE_DRAIN: Duration = Duration::from_secs(10);

/// A member's proxy, and the controls with which the sidecar conducts a term. Clones are the same.
#[derive(Clone)]
pub struct Proxy(Arc<Shared>);

/// What every task of a proxy can see.
pub(crate) struct Shared {
    pub ports: Vec<Arc<PortState>>,
    pub view: watch::Receiver<View>,
    pub app: App,
    pub links: Links,
    pub limits: Limits,
    pub held: Tally,
    /// The bytes of the heads that clients have begun and not finished.
    pub unfinished_heads: Tally,
    pub sockets: Arc<Sockets>,
    pub metrics: Metrics,
    /// Every listener and accepted connection, for the final wait.
    pub connections: TaskTracker,
    pub leaving: CancellationToken,
    pub stopping: CancellationToken,
    pub stopped: CancellationToken,
    policy_changed: Notify,
}

impl Proxy {
    /// Listens on every port, and runs on the current tokio runtime until [`Self::shutdown`].
    ///
    /// The app gets nothing before [`Self::open`] or [`Self::set_worker_ready`].
    pub fn start(config: Config) -> Result<Self, StartError> {
        let Config { ports, network, view, mandate, barrier, limits } = config;
        let listeners = ports.iter().map(entry::bind).collect::<Result<Vec<_>, _>>()?;
        let members = network.listen(Service::TRAFFIC).map_err(StartError::Members)?;

        let metrics = Metrics::default();
        let sockets = Arc::new(Sockets::new(limits.connections));
        let app = App::new(ports.clone(), view.clone(), mandate, barrier, sockets.clone());
        let ports = ports.into_iter().enumerate();
        let ports = ports.map(|(index, port)| PortState::new(index, port, &metrics).map(Arc::new));
        let shared = Arc::new(Shared {
            ports: ports.collect::<Result<_, _>>()?,
            view,
            app,
            links: Links::new(network),
            limits,
            held: Tally::default(),
            unfinished_heads: Tally::default(),
            sockets,
            metrics,
            connections: TaskTracker::new(),
            leaving: CancellationToken::new(),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
            policy_changed: Notify::new(),
        });
        for (listener, port) in listeners.into_iter().zip(&shared.ports) {
            shared.connections.spawn(entry::accept(shared.clone(), port.clone(), listener));
        }
        shared.connections.spawn(link::accept(shared.clone(), members));
        tokio::spawn(shared.stopped.clone().run_until_cancelled_owned(shared.clone().follow()));
        Ok(Self(shared))
    }

    /// Lets the primary's traffic reach the app for `term`, or again after a drain or a close.
    ///
    /// The app need not listen yet: requests are held until it does.
    pub fn open(&self, term: Term) {
        self.0.app.open(term);
    }

    /// Says whether the app can work as a replica. It gets work only while it is in sync too.
    ///
    /// `false` lets requests in flight finish.
    pub fn set_worker_ready(&self, ready: bool) {
        self.0.app.set_worker_ready(ready && !self.0.leaving.is_cancelled());
    }

    /// Frees the app of all traffic, the primary's and a worker's, for a planned stop.
    ///
    /// New requests are held or go elsewhere, streams are closed, and requests in flight have until
    /// `deadline`. Returns whether they all finished. If the future is dropped they go on.
    ///
    /// A primary waits less than that where the held requests would otherwise all fail.
    pub async fn drain(&self, deadline: Instant) -> bool {
        let holds = self.0.ports.iter().map(|port| port.policy.load().timeouts.hold);
        let hold = holds.min().filter(|_| self.0.view.borrow().is_primary());
        let bearable = hold.map_or(Duration::MAX, |hold| (hold / 2).max(BEARABLE_DRAIN));
        self.0.app.drain((deadline - Instant::now()).min(bearable)).await
    }

    /// Fails every exchange with the app at once, because it died or this member was deposed.
    pub fn close(&self) {
        self.0.app.close();
    }

    /// Goes on serving, but has keep-alive clients reconnect, and takes no more work as a worker.
    pub fn leave(&self) {
        self.0.leaving.cancel();
        self.0.app.set_worker_ready(false);
    }

    /// Stops listening, closes streams and idle connections, and waits for requests in flight.
    ///
    /// Held requests need the view to go on changing. Returns whether all finished by `deadline`.
    pub async fn shutdown(&self, deadline: Instant) -> bool {
        self.leave();
        self.0.stopping.cancel();
        self.0.connections.close();
        let finished = timeout(deadline - Instant::now(), self.0.connections.wait()).await.is_ok();
        self.0.stopped.cancel();
        self.0.links.close();
        self.close();
        finished
    }

    /// Applies `policy` to new requests on the port `name`, if this member has such a port.
    pub fn set_policy(&self, name: &str, policy: Policy) {
        if let Some(port) = self.0.port(name).filter(|port| **port.policy.load() != policy) {
            let limit = policy.timeouts.dead_peer;
            port.dead_peer.send_if_modified(|old| std::mem::replace(old, limit) != limit);
            port.policy.store(Arc::new(policy));
            self.0.policy_changed.notify_one();
        }
    }

    /// Multiplies this member's load factor, so that a higher one gets less work.
    pub fn set_performance_factor(&self, factor: f64) {
        self.0.app.load.set_performance_factor(factor);
    }

    /// Adds what only the app knows to this member's load.
    pub fn report_load(&self, load: AppLoad) {
        self.0.app.load.set_app_load(load, Instant::now());
    }

    pub fn load(&self) -> LoadStatus {
        let threads = self.0.ports.iter().map(|port| port.policy.load().worker_threads).max();
        self.0.app.report(0, &self.0.view.borrow()).status(threads.unwrap_or(1))
    }

    /// `GET` and `PUT /v1/load`.
    pub fn api(&self) -> axum::Router {
        api::routes(self.clone())
    }

    /// Adds the proxy's metrics, whose names start with `proxy_` after the registry's own prefix.
    pub fn register_metrics(&self, registry: &mut Registry) {
        let proxy = self.clone();
        let gauges =
            move || (proxy.0.sockets.clients.get(), proxy.0.held.get(), proxy.load().load_factor);
        self.0.metrics.register(registry.sub_registry_with_prefix("proxy"), gauges);
    }
}

impl Shared {
    pub(crate) fn port(&self, name: &str) -> Option<&Arc<PortState>> {
        self.ports.iter().find(|port| port.config.name == name)
    }

    /// The strictest `deadPeer` of any port, since all ports share the links between members.
    fn dead_member(&self) -> Duration {
        let limits = self.ports.iter().map(|port| port.policy.load().timeouts.dead_peer);
        limits.min().unwrap_or(Timeouts::default().dead_peer)
    }

    /// Acts on each new view, and keeps the workers' reports fresh while a policy needs them.
    async fn follow(self: Arc<Self>) {
        let mut views = self.view.clone();
        loop {
            let view = views.borrow_and_update().clone();
            self.app.end_terms_before(view.term);
            if view.is_primary() {
                self.app.retire_as_worker();
            }
            self.links.follow(&view);
            self.links.watchdog.set_limit(self.dead_member());
            let balances = self.ports.iter().any(|port| port.policy.load().balances());
            if balances {
                self.links.ask_for_reports(&view);
            }
            tokio::select! {
                Ok(()) = views.changed() => {}
                () = self.policy_changed.notified() => {}
                () = sleep(REPORT_INTERVAL), if balances => {}
            }
        }
    }
}
