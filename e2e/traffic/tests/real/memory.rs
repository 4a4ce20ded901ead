use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use understudy_traffic::member::{Group, HTTP};
use understudy_traffic::peers::file_server;

use crate::member;

const CONNECTIONS: usize = 10_000;
const REQUEST: &[u8] = b"GET /small HTTP/1.1\r\nHost: test\r\n\r\n";

fn exchange(socket: &mut TcpStream, request: &[u8]) -> Result<()> {
    socket.write_all(request)?;
    let mut reply = [0; 1024];
    let length = socket.read(&mut reply)?;
    assert!(reply[..length].starts_with(b"HTTP/1.1 200"));
    Ok(())
}

#[test]
fn ten_thousand_idle_and_slow_connections_take_bounded_memory_and_all_still_work() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (directory, group) = (tempfile::tempdir()?, Group::on_loopback(13, 1));
    let (_app, members) = (file_server(directory.path(), &group)?, group.start(member)?);
    let before = members[0].peak_memory()?;

    let (start, rest) = REQUEST.split_at(20);
    let mut sockets = Vec::new();
    for _ in 0..CONNECTIONS {
        let mut socket = TcpStream::connect(group.at(0, HTTP))?;
        exchange(&mut socket, REQUEST)?;
        socket.write_all(start)?;
        sockets.push(socket);
    }
    for socket in sockets.iter_mut().step_by(100) {
        exchange(socket, rest)?;
    }
    let each = (members[0].peak_memory()? - before) * 1024.0 / CONNECTIONS as f64;
    println!("{each:.1} KiB for each connection");
    assert!(each < 32.0, "{each} KiB for each connection");
    Ok(())
}
