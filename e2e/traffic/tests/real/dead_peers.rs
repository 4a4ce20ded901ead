//! Clients that vanish without a FIN, in network namespaces with no route out.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use understudy_traffic::member::{APP, Group, HTTP, TCP};
use understudy_traffic::process::{Process, command, output};

use crate::PROGRAM;

const DEAD_PEER: Duration = Duration::from_secs(3);
const BOUND: Duration = Duration::from_secs(DEAD_PEER.as_secs() + 2);
const NEAR: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 77, 0, 1));
const FAR: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 77, 0, 2));

/// Two hosts and a cable. The test's thread, and all that it starts, is on the near one.
struct Hosts([String; 2]);

impl Hosts {
    fn new(test: &str) -> Result<Self> {
        let hosts = Self(["near", "far"].map(|end| format!("{test}-{end}-{}", std::process::id())));
        let [near, far] = &hosts.0;
        for line in [
            format!("netns add {near}"),
            format!("netns add {far}"),
            format!("-n {near} link add cable type veth peer name cable netns {far}"),
            format!("-n {near} address add {NEAR}/24 dev cable"),
            format!("-n {far} address add {FAR}/24 dev cable"),
        ] {
            output(&mut command(&format!("ip {line}"))).context("this test needs root")?;
        }
        for (host, link) in [(near, "lo"), (near, "cable"), (far, "lo"), (far, "cable")] {
            output(&mut command(&format!("ip -n {host} link set {link} up")))?;
        }
        hosts.enter(0)?;
        Ok(hosts)
    }

    fn enter(&self, host: usize) -> Result<()> {
        let namespace = fs::File::open(format!("/run/netns/{}", self.0[host]))?;
        Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    fn on_far<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(1)?;
        let outcome = action();
        self.enter(0).and(outcome)
    }

    /// The near host has the primary, and the far one a replica.
    fn group(&self) -> Result<(Group, Vec<Process>)> {
        let group = Group { ips: vec![NEAR, FAR], dead_peer: Some(DEAD_PEER), spread: None };
        let program = |member: usize| {
            let mut program = command(&format!("ip netns exec {}", self.0[member]));
            program.arg(PROGRAM);
            program
        };
        let members = group.start(program)?;
        Ok((group, members))
    }

    /// Packets for the far host vanish, and nothing tells the near one.
    fn cut(&self) -> Result<Instant> {
        output(&mut command(&format!("ip -n {} address flush dev cable", self.0[1])))?;
        Ok(Instant::now())
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(|host| _ = command(&format!("ip netns delete {host}")).output());
    }
}

#[test]
fn a_busy_connection_ends_when_its_client_vanishes_but_not_while_it_is_only_slow() -> Result<()> {
    let hosts = Hosts::new("busy")?;
    let (group, _members) = hosts.group()?;
    let app = TcpListener::bind(group.at(0, APP))?;
    let connect = |port| {
        let mut client = hosts.on_far(|| Ok(TcpStream::connect(group.at(0, port))?))?;
        client.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")?;
        let mut served = app.accept()?.0;
        served.read_exact(&mut [0; 30])?;
        served.set_read_timeout(Some(10 * BOUND))?;
        anyhow::Ok((client, served))
    };

    // This client reads nothing for longer than the limit, so its window stays shut.
    let (mut slow, mut served) = connect(TCP)?;
    let sending = thread::spawn(move || served.write_all(&vec![0; 64 << 20]).map(|()| served));
    let (_waiting, mut unanswered) = connect(HTTP)?;
    thread::sleep(DEAD_PEER + Duration::from_secs(1));
    slow.read_exact(&mut vec![0; 64 << 20])?;
    let mut streaming = sending.join().expect("the app panicked")?;

    // Data that is never acknowledged keeps the kernel from sending keepalive probes.
    let cut = hosts.cut()?;
    streaming.write_all(b"more")?;
    for served in [&mut streaming, &mut unanswered] {
        _ = served.read_to_end(&mut Vec::new());
        let waited = cut.elapsed();
        assert!(Duration::from_secs(1) < waited && waited < BOUND, "{waited:?}");
    }
    Ok(())
}
