use std::net::{IpAddr, SocketAddr};
use std::ops::Index;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use understudy_core::{Barrier, Instant, Mandate, Member, MemberId, Term, View};
use understudy_peer::{Credentials, Network};
use understudy_proxy::{Config, Limits, Policy, Port, Protocol, Proxy};

use crate::app::{self, App};

pub(crate) const HTTP: u16 = 15_001;
pub(crate) const GRPC: u16 = 15_002;
pub(crate) const TCP: u16 = 15_003;
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) fn far_off() -> Instant {
    Instant::now() + PATIENCE
}

/// Fails the test instead of hanging it.
pub(crate) async fn soon<F: IntoFuture>(future: F) -> F::Output {
    timeout(PATIENCE, future).await.expect("it never finished")
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    soon(async {
        while !condition() {
            sleep(ms(2)).await;
        }
    })
    .await;
}

pub(crate) async fn stays_pending(future: impl Future) {
    assert!(timeout(ms(150), future).await.is_err(), "it finished too early");
}

#[derive(Default)]
pub(crate) struct Options {
    pub barrier: Option<Arc<dyn Barrier>>,
    pub limits: Limits,
}

/// A sidecar on a thread of its own, and its app.
pub(crate) struct Pod {
    pub member: Member,
    pub proxy: Proxy,
    pub app: App,
    pub mandate: Mandate,
    pub view: watch::Sender<View>,
    runtime: Option<Runtime>,
}

pub(crate) struct Group {
    pub pods: Vec<Pod>,
    pub term: Term,
}

impl Group {
    /// Members that know of each other, with the first as their serving primary.
    pub(crate) async fn start(size: u8) -> Self {
        Self::start_with(size, Options::default()).await
    }

    pub(crate) async fn start_with(size: u8, options: Options) -> Self {
        static GROUPS: AtomicU8 = AtomicU8::new(0);
        let (run, group) = (128 | std::process::id() as u8, GROUPS.fetch_add(1, Relaxed));
        let member = |index: u8| Member {
            id: MemberId(index.into()),
            name: format!("app-{index}").into(),
            ip: IpAddr::from([127, run, group, index + 1]),
        };
        let members: Vec<_> = (0..size).map(member).collect();
        let expires = SystemTime::now() + Duration::from_secs(3600);
        let credentials = Credentials::issue(&[Credentials::MEMBER.into()], expires).unwrap();
        let pods = members.iter().map(|me| Pod::start(me, &members, &credentials, &options));
        let mut group = Self { pods: pods.collect(), term: Term(0) };
        group.elect(0);
        group.open(0);
        group
    }

    /// Starts a new term, without opening its primary's app.
    pub(crate) fn elect(&mut self, index: usize) {
        self.term = self.term.next();
        self[index].mandate.set(self.term, Instant::NEVER);
        let primary = Some(self[index].member.clone());
        self.tell(|view| (view.term, view.primary) = (self.term, primary.clone()));
    }

    pub(crate) fn open(&self, index: usize) {
        self[index].proxy.open(self.term);
    }

    pub(crate) fn release(&self, index: usize) {
        self[index].mandate.set(self.term, Instant::ZERO);
        self.tell(|view| view.primary = None);
    }

    /// A planned move, as the sidecar conducts it.
    pub(crate) async fn hand_over(&mut self, from: usize, to: usize) {
        assert!(self[from].proxy.drain(far_off()).await);
        self.release(from);
        self.elect(to);
        self.open(to);
    }

    pub(crate) fn drop_from_views(&self, index: usize) {
        self.tell(|view| view.peers.retain(|peer| *peer != self[index].member));
    }

    pub(crate) fn tell(&self, change: impl Fn(&mut View)) {
        self.pods.iter().for_each(|pod| pod.view.send_modify(&change));
    }

    pub(crate) fn set_policy(&self, policy: &Policy) {
        for pod in &self.pods {
            for port in ["http", "grpc", "tcp"] {
                pod.proxy.set_policy(port, policy.clone());
            }
        }
    }

    /// How many requests each app has had.
    pub(crate) fn deliveries(&self) -> Vec<usize> {
        self.pods.iter().map(|pod| pod.app.deliveries()).collect()
    }
}

impl Index<usize> for Group {
    type Output = Pod;

    fn index(&self, index: usize) -> &Pod {
        &self.pods[index]
    }
}

impl Pod {
    fn start(me: &Member, all: &[Member], credentials: &Credentials, options: &Options) -> Self {
        let view = watch::Sender::new(View {
            peers: all.iter().filter(|other| *other != me).cloned().collect(),
            in_sync: all.iter().map(|member| member.id).collect(),
            ..View::alone(me.clone())
        });
        let port = |name: &str, protocol, listen, app| Port {
            name: name.into(),
            protocol,
            listen: (me.ip, listen).into(),
            app: (me.ip, app).into(),
        };
        let mandate = Mandate::default();
        let config = Config {
            ports: vec![
                port("http", Protocol::Http, HTTP, app::HTTP),
                port("grpc", Protocol::Grpc, GRPC, app::HTTP),
                port("tcp", Protocol::Tcp, TCP, app::TCP),
            ],
            network: Network::new(me.ip, credentials).unwrap(),
            view: view.subscribe(),
            mandate: mandate.clone(),
            barrier: options.barrier.clone(),
            limits: options.limits,
        };
        let app = App::start(me);
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let proxy = (runtime.enter(), Proxy::start(config).unwrap()).1;
        Self { member: me.clone(), proxy, app, mandate, view, runtime: Some(runtime) }
    }

    pub(crate) fn at(&self, port: u16) -> SocketAddr {
        (self.member.ip, port).into()
    }

    /// Puts the test itself in the place of the HTTP app.
    pub(crate) async fn impersonate_app(&self) -> TcpListener {
        self.app.kill().await;
        self.app.bind(app::HTTP)
    }

    /// Ends the sidecar's process.
    pub(crate) fn exit(&mut self) {
        self.runtime.take().map(Runtime::shutdown_background).unwrap_or_default();
    }

    /// Stops the sidecar, whose kernel goes on acknowledging, until the result is dropped.
    pub(crate) fn freeze(&self) -> mpsc::Sender<()> {
        let ((thaw, thawed), (freeze, frozen)) = (mpsc::channel(), mpsc::channel());
        self.runtime.as_ref().unwrap().spawn(async move { (freeze.send(()), thawed.recv()) });
        frozen.recv().unwrap();
        thaw
    }

    /// The value of the series that starts with `name`, or zero.
    pub(crate) fn metric(&self, name: &str) -> f64 {
        let (mut registry, mut text) = (Registry::default(), String::new());
        self.proxy.register_metrics(&mut registry);
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        let line = text.lines().find(|line| line.starts_with(name));
        line.map_or(0.0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    }

    pub(crate) async fn holds(&self, requests: u32) {
        until(|| self.metric("proxy_held_requests") == f64::from(requests)).await;
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        self.exit();
    }
}
