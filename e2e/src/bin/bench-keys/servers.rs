//! Three servers of either kind, in the same three pods' networks and on the same disk.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Child;
use understudy_crds::sessions::ZOOKEEPER_PORT;
use understudy_e2e::{Loopback, Member, Process, Site, cluster, until};

use crate::wire::{Client, four_letters};

const REAL_PORT: u16 = 2182;

pub(crate) struct Servers {
    port: u16,
    /// The leader comes first.
    all: Vec<(Loopback, Process)>,
    _children: Vec<Child>,
}

impl Servers {
    pub(crate) fn sidecars(members: &[Member]) -> Self {
        let all = members.iter().map(|it| (Loopback::of(it).unwrap(), it.sidecar())).collect();
        Self { port: ZOOKEEPER_PORT, all, _children: Vec::new() }
    }

    /// With the settings of its sample configuration, so it syncs each write to disk.
    pub(crate) async fn zookeeper(site: &Site, members: &[Member]) -> Self {
        let peers =
            members.iter().enumerate().map(|(id, it)| format!("server.{id}={}:2888:3888\n", it.ip));
        let peers: String = peers.collect();
        let mut servers = Self { port: REAL_PORT, all: Vec::new(), _children: Vec::new() };
        for (id, member) in members.iter().enumerate() {
            let directory = cluster::state().join(format!("{}-{id}", site.namespace));
            fs::create_dir(&directory).unwrap();
            fs::write(directory.join("myid"), id.to_string()).unwrap();
            let settings = "tickTime=2000\ninitLimit=10\nsyncLimit=5\nadmin.enableServer=false";
            let place = format!("dataDir={}\nclientPort={REAL_PORT}", directory.display());
            fs::write(directory.join("zoo.cfg"), format!("{settings}\n{place}\n{peers}")).unwrap();
            let mut java = member.command("java");
            java.args(["-Xmx1000m", "-cp", "/usr/share/java/zookeeper.jar"]);
            java.arg("org.apache.zookeeper.server.quorum.QuorumPeerMain");
            java.arg(directory.join("zoo.cfg")).stdout(Stdio::null()).stderr(Stdio::null());
            let child = java.kill_on_drop(true).spawn().unwrap();
            servers.all.push((Loopback::of(member).unwrap(), Process(child.id().unwrap() as i32)));
            servers._children.push(child);
        }
        let leader = until("ZooKeeper to have a leader", async || {
            let states = [0, 1, 2].map(|server| servers.ask(server, "srvr"));
            let all_serve = states.iter().all(|state| state.contains("Mode: "));
            states.iter().position(|state| all_serve && state.contains("Mode: leader"))
        });
        let leader = leader.await;
        servers.all.swap(0, leader);
        servers
    }

    pub(crate) fn at(&self, server: usize) -> (&Loopback, u16) {
        (&self.all[server].0, self.port)
    }

    pub(crate) fn client(&self, server: usize, timeout: Duration) -> Client {
        Client::connect(self.at(server), timeout, None).unwrap()
    }

    pub(crate) fn ask(&self, server: usize, word: &str) -> String {
        four_letters(self.at(server), word)
    }

    /// Of all three together.
    pub(crate) fn cpu_seconds(&self) -> f64 {
        let ticks = self.all.iter().map(|(_, process)| {
            let stat = process.read("stat");
            let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
            times.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        });
        ticks.sum::<f64>() / 100.0
    }

    /// The resident memory of the largest.
    pub(crate) fn mebibytes(&self) -> f64 {
        self.all.iter().map(|(_, process)| process.mebibytes("VmRSS")).fold(0.0, f64::max)
    }
}
