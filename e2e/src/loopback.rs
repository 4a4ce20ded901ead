//! Reaches what a pod serves only to its own containers.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use rustix::thread::move_into_link_name_space;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::{Member, Site, millis, secs};

/// One pod's own 127.0.0.1.
pub struct Loopback(File);

impl Loopback {
    /// `None` while the pod's sidecar does not run.
    pub fn of(member: &Member) -> Option<Self> {
        let sidecar = member.process(Member::SIDECAR)?;
        File::open(format!("/proc/{}/ns/net", sidecar.0)).ok().map(Self)
    }

    /// The sockets and processes that `work` makes are on the pod's network, and stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), None).expect("root can enter a network");
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// Loopback accepts or refuses at once, unless the listener's backlog is full.
    pub fn connect_blocking(&self, port: u16) -> io::Result<std::net::TcpStream> {
        let address = (Ipv4Addr::LOCALHOST, port).into();
        let stream = self.enter(|| std::net::TcpStream::connect_timeout(&address, secs(1)))?;
        stream.set_nodelay(true).map(|()| stream)
    }

    pub fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let stream = self.connect_blocking(port)?;
        stream.set_nonblocking(true)?;
        TcpStream::from_std(stream)
    }
}

/// A local address for a port on the loopback of whichever pod has a name, through its restarts.
pub struct Relay {
    pub address: SocketAddr,
    /// While this is false, every connection is closed.
    pub open: watch::Sender<bool>,
    _task: JoinSet<()>,
}

impl Relay {
    pub async fn start(site: &Site, pod: &str, port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (open, is_open)) = (listener.local_addr().unwrap(), watch::channel(true));
        let mut task = JoinSet::new();
        task.spawn(relay(listener, is_open, Target { pods: site.api(), pod: pod.into(), port }));
        Self { address, open, _task: task }
    }
}

struct Target {
    pods: Api<Pod>,
    pod: String,
    port: u16,
}

impl Target {
    async fn connect(&self, known: &mut Option<Loopback>) -> Option<TcpStream> {
        if let Some(loopback) = known
            && let Ok(stream) = loopback.connect(self.port)
        {
            return Some(stream);
        }
        // Finding the process is costly, and clients come again at once.
        sleep(millis(50)).await;
        let pod = timeout(secs(1), self.pods.get(&self.pod)).await.ok()?.ok()?;
        *known = Member::new(&pod).as_ref().and_then(Loopback::of);
        known.as_ref()?.connect(self.port).ok()
    }
}

async fn relay(listener: TcpListener, mut open: watch::Receiver<bool>, target: Target) {
    let (mut known, mut connections) = (None, JoinSet::new());
    loop {
        tokio::select! {
            Ok((mut client, _)) = listener.accept() => {
                if *open.borrow() && let Some(mut server) = target.connect(&mut known).await {
                    _ = client.set_nodelay(true);
                    connections.spawn(async move {
                        tokio::io::copy_bidirectional(&mut client, &mut server).await
                    });
                }
            }
            Ok(()) = open.changed() => if !*open.borrow() { connections.abort_all() },
            Some(_) = connections.join_next() => {}
        }
    }
}
