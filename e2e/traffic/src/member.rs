//! The proxy as the sidecar runs it, on one thread, in a group whose first member always leads.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use understudy_core::{Instant, Mandate, Member, MemberId, Term, View};
use understudy_peer::{Credentials, Network};
use understudy_proxy::{
    Balancing, Config, Destination, Limits, Policy, Port, Protocol, Proxy, Route,
};

use crate::process::Process;

pub const HTTP: u16 = 15_001;
pub const GRPC: u16 = 15_002;
pub const TCP: u16 = 15_003;
/// Where the app of each member listens, for HTTP/1 and TCP, and for HTTP/2.
pub const APP: u16 = 15_011;
pub const APP_HTTP2: u16 = 15_012;
/// For TCP on a cluster, where no two ports of a group may be the same.
pub const APP_TCP: u16 = 15_013;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Group {
    pub ips: Vec<IpAddr>,
    pub spread: Option<Spread>,
    pub dead_peer: Option<Duration>,
}

/// Sends everything to the workers.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Spread {
    RoundRobin,
    LoadFactor,
}

#[derive(Serialize, Deserialize)]
struct Orders {
    group: Group,
    index: usize,
    credentials: [String; 3],
}

impl Group {
    /// `size` members at 127.77.`subnet`.1 and up.
    pub fn on_loopback(subnet: u8, size: u8) -> Self {
        let ips = (1..=size).map(|host| IpAddr::from([127, 77, subnet, host])).collect();
        Self { ips, ..Self::default() }
    }

    pub fn at(&self, member: usize, port: u16) -> SocketAddr {
        (self.ips[member], port).into()
    }

    /// `program` gives the command that runs this package's binary for a member.
    pub fn start(&self, program: impl Fn(usize) -> Command) -> Result<Vec<Process>> {
        let expires = SystemTime::now() + Duration::from_secs(3600);
        let Credentials { authorities, certificate, key } =
            Credentials::issue(&[Credentials::MEMBER.into()], expires)?;
        let credentials = [authorities, certificate, key];
        let start = |index| {
            let mut command = program(index);
            command.arg("member").stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut process = Process::start(&mut command)?;
            let orders = Orders { group: self.clone(), index, credentials: credentials.clone() };
            serde_json::to_writer(process.0.stdin.take().context("no input")?, &orders)?;
            let output = BufReader::new(process.0.stdout.take().context("no output")?);
            output.lines().next().context("the member did not start")??;
            Ok(process)
        };
        (0..self.ips.len()).map(start).collect()
    }

    fn policy(&self) -> Policy {
        let mut policy = Policy::default();
        policy.timeouts.dead_peer = self.dead_peer.unwrap_or(policy.timeouts.dead_peer);
        if let Some(spread) = self.spread {
            let to = Destination::Workers;
            policy.routes = vec![Route { methods: Vec::new(), path_prefix: "/".into(), to }];
            policy.balancing = match spread {
                Spread::RoundRobin => Balancing::RoundRobin,
                Spread::LoadFactor => Balancing::LoadFactor,
            };
        }
        policy
    }
}

/// Is the member that standard input describes, until killed.
pub async fn run() -> Result<()> {
    let Orders { group, index, credentials } = serde_json::from_reader(std::io::stdin())?;
    let [authorities, certificate, key] = credentials;
    let member = |(id, ip): (u64, &IpAddr)| Member {
        id: MemberId(id),
        name: format!("member-{id}").into(),
        ip: *ip,
    };
    let mut peers: Vec<_> = (0..).zip(&group.ips).map(member).collect();
    let (term, primary) = (Term(1), peers.first().cloned());
    let in_sync = peers.iter().map(|member| member.id).collect();
    let me = peers.remove(index);
    let (_sender, view) = watch::channel(View { term, primary, peers, in_sync, ..View::alone(me) });

    let port = |name: &str, protocol, listen, app| Port {
        name: name.into(),
        protocol,
        listen: group.at(index, listen),
        app: group.at(index, app),
    };
    let ports = vec![
        port("http", Protocol::Http, HTTP, APP),
        port("grpc", Protocol::Grpc, GRPC, APP_HTTP2),
        port("tcp", Protocol::Tcp, TCP, APP),
    ];
    let mandate = Mandate::default();
    let proxy = Proxy::start(Config {
        ports: ports.clone(),
        network: Network::new(group.ips[index], &Credentials { authorities, certificate, key })?,
        view,
        mandate: mandate.clone(),
        barrier: None,
        limits: Limits::default(),
    })?;
    ports.iter().for_each(|port| proxy.set_policy(&port.name, group.policy()));
    proxy.set_worker_ready(true);
    if index == 0 {
        mandate.set(term, Instant::NEVER);
        proxy.open(term);
    }
    println!("ready");
    std::future::pending().await
}
