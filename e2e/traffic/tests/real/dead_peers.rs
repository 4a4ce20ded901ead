//! Clients and members that vanish without a FIN, in network namespaces with no route out.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use understudy_traffic::member::{APP, Group, HTTP, TCP};
use understudy_traffic::process::{Process, command, output, wait_for};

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

fn postgres(program: &str, arguments: &str) -> Result<Command> {
    let directory = output(&mut command("pg_config --bindir"))?;
    let user = "setpriv --reuid nobody --regid nogroup --clear-groups";
    let mut postgres = command(&format!("{user} {}/{program} {arguments}", directory.trim()));
    postgres.current_dir("/");
    Ok(postgres)
}

#[test]
fn a_row_lock_in_postgresql_is_freed_when_the_cable_of_its_client_or_entry_point_is_cut()
-> Result<()> {
    let (hosts, directory) = (Hosts::new("lock")?, tempfile::tempdir()?);
    let (group, _members) = hosts.group()?;
    fs::set_permissions(&directory, Permissions::from_mode(0o777))?;
    let data = directory.path().join("data");
    output(postgres("initdb", "--no-sync --no-locale -U test -D")?.arg(&data))?;
    fs::write(data.join("pg_hba.conf"), "host all all samenet trust")?;
    let mut server =
        postgres("postgres", &format!("-h {NEAR} -p {APP} -c unix_socket_directories= -D"))?;
    let _server = Process::serve(server.arg(&data).stderr(Stdio::null()), group.at(0, APP))?;

    let psql =
        |entry: IpAddr| postgres("psql", &format!("-XqAt -h {entry} -p {TCP} -U test postgres"));
    let run = |sql: &str| output(psql(NEAR)?.args(["-c", sql]));
    wait_for("PostgreSQL", || run("CREATE TABLE t AS VALUES (1), (2)").is_ok())?;
    let lock = |(row, entry): (u8, IpAddr)| {
        let mut client = Process::start(psql(entry)?.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let input = client.0.stdin.as_mut().context("no input")?;
        writeln!(input, "BEGIN; SELECT * FROM t WHERE column1 = {row} FOR UPDATE;")?;
        BufReader::new(client.0.stdout.as_mut().context("no output")?)
            .read_line(&mut String::new())?;
        anyhow::Ok(client)
    };
    let _holders = hosts.on_far(|| Ok([lock((1, NEAR))?, lock((2, FAR))?]))?;

    // Idle but alive, they keep their locks.
    thread::sleep(DEAD_PEER + Duration::from_secs(1));
    assert_eq!(run("SELECT * FROM t FOR UPDATE SKIP LOCKED")?, "");
    let cut = hosts.cut()?;
    assert_eq!(run("SET lock_timeout = '30s'; SELECT * FROM t FOR UPDATE")?, "1\n2\n");
    println!("both locks were free after {:.1?}, with a deadPeer of {DEAD_PEER:?}", cut.elapsed());
    assert!(cut.elapsed() < BOUND, "{:?}", cut.elapsed());
    Ok(())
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
