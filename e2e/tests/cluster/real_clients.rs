//! Other people's clients and servers, through real sidecars. Each server is this machine's own
//! program, run on the primary's network.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use understudy_e2e::hosted::{APP, APP_HTTP2, APP_TCP, GRPC, HTTP, Hosted, TCP, local};
use understudy_e2e::program::{Program, command, output, wait_for};
use understudy_e2e::servers::{LARGE_BYTES, file_server};
use understudy_e2e::{Loopback, Site, policy, secs};

use crate::traffic::verdict;

/// As much of etcd's API as the test calls.
const ETCD_API: &str = r#"
syntax = "proto3";
package etcdserverpb;
service KV { rpc Put(Entry) returns (Empty); }
service Watch { rpc Watch(stream Subscription) returns (stream Changes); }
message Empty {}
message Entry { string key = 1; string value = 2; }
message Subscription { Entry create = 1; }
message Pair { string value = 5; }
message Change { Pair pair = 2; }
message Changes { bool created = 3; repeated Change changes = 11; }
"#;

/// An echo server and its clients. The arguments are the server's host and port, and the URLs.
const WEBSOCKETS: &str = r#"
import asyncio, os, sys, websockets

async def echo(socket):
    async for message in socket:
        await socket.send(message)
    await socket.close()

async def main(host, port, *urls):
    async with websockets.serve(echo, host, int(port), subprotocols=["chat"]):
        for url in urls:
            async with websockets.connect(url, subprotocols=["chat"]) as socket:
                for message in ["text", b"", os.urandom(900_000)]:
                    await socket.send(message)
                    assert await socket.recv() == message
                await (await socket.ping())
                await socket.close(4000)
                print(socket.subprotocol, socket.extensions[0].name, socket.close_code)

asyncio.run(asyncio.wait_for(main(*sys.argv[1:]), 60))
"#;

#[tokio::test]
async fn pythons_websockets_negotiate_echo_and_close_through_one_sidecar_and_two() -> Result<()> {
    let site = Site::shared("websockets").await;
    let Hosted { members, primary } = Hosted::start(&site).await;
    let mut python = command("/usr/bin/python3 -c");
    python.args([WEBSOCKETS, &local(APP).ip().to_string(), &APP.to_string()]);
    python.args([0, 1].map(|entry| format!("ws://{}/", members[entry].address(HTTP))));
    assert_eq!(primary.enter(|| output(&mut python))?, "chat permessage-deflate 4000\n".repeat(2));
    Ok(())
}

#[tokio::test]
async fn curl_and_h2load_reach_nginx_by_every_protocol() -> Result<()> {
    let (site, directory) = (Site::shared("nginx").await, tempfile::tempdir()?);
    let Hosted { members, primary } = Hosted::start(&site).await;
    let _nginx = primary.enter(|| file_server(directory.path()))?;
    for entry in [0, 1] {
        for (options, port) in [
            ("--http1.0", HTTP),
            ("--http1.1", HTTP),
            ("--http2", HTTP),
            ("--http2-prior-knowledge", HTTP),
            ("--http2-prior-knowledge", GRPC),
            ("--http1.1", TCP),
        ] {
            let url = format!("http://{}/large", members[entry].address(port));
            let body =
                output(&mut command(&format!("curl -fsS -m 20 --noproxy * {options} {url}")))?;
            assert_eq!(body.len(), LARGE_BYTES, "{options} {url}");
        }
        for (options, port) in [("--h1 -m4", HTTP), ("-m16", HTTP), ("-m16", GRPC)] {
            let url = format!("http://{}/small", members[entry].address(port));
            let report = output(&mut command(&format!("h2load -n500 -c4 -T20 {options} {url}")))?;
            assert!(report.contains("status codes: 500 2xx"), "{options} {url}: {report}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn grpcurl_calls_and_watches_etcd_and_sees_its_errors_unchanged() -> Result<()> {
    let (site, directory) = (Site::shared("grpc").await, tempfile::tempdir()?);
    let Hosted { members, primary } = Hosted::start(&site).await;
    let (etcd, peer) = (local(APP_HTTP2), local(15_020));
    let mut server = command(&format!(
        "etcd --listen-client-urls http://{etcd} --advertise-client-urls http://{etcd} \
         --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer} \
         --initial-cluster default=http://{peer} --heartbeat-interval 10 --election-timeout 100"
    ));
    server.current_dir(&directory).stderr(Stdio::null());
    let _etcd = primary.enter(|| Program::serve(&mut server, etcd))?;
    fs::write(directory.path().join("etcd.proto"), ETCD_API)?;
    let grpcurl = |address, method: &str, data: &str| -> Command {
        let mut grpcurl = command("grpcurl -plaintext -max-time 30 -proto etcd.proto -d");
        let target = [format!("{address}"), format!("etcdserverpb.{method}")];
        grpcurl.arg(data).args(target).current_dir(&directory);
        grpcurl
    };
    let refusal = |address| grpcurl(address, "KV/Put", "{}").output().map(|output| output.stderr);

    for entry in [0, 1].map(|member| members[member].address(GRPC)) {
        let mut watch = grpcurl(entry, "Watch/Watch", "@");
        let mut watch = Program::start(watch.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let requests = watch.0.stdin.as_mut().context("no input")?;
        writeln!(requests, r#"{{"create": {{"key": "k"}}}}"#)?;
        let mut replies = BufReader::new(watch.0.stdout.take().context("no output")?).lines();
        let mut sees = |text| replies.any(|line| line.is_ok_and(|line| line.contains(text)));
        assert!(sees("created"));
        output(&mut grpcurl(entry, "KV/Put", r#"{"key": "k", "value": "hello"}"#))?;
        assert!(sees("hello"));

        let direct = String::from_utf8(primary.enter(|| refusal(etcd))?)?;
        assert!(direct.contains("InvalidArgument"), "{direct}");
        assert_eq!(String::from_utf8(refusal(entry)?)?, direct);
    }
    Ok(())
}

fn postgres(program: &str, arguments: &str) -> Result<Command> {
    let directory = output(&mut command("pg_config --bindir"))?;
    let user = "setpriv --reuid nobody --regid nogroup --clear-groups";
    let mut postgres = command(&format!("{user} {}/{program} {arguments}", directory.trim()));
    postgres.current_dir("/");
    Ok(postgres)
}

#[tokio::test]
async fn a_row_lock_in_postgresql_is_freed_when_the_cable_of_its_client_or_entry_point_is_cut()
-> Result<()> {
    let (site, directory) = (Site::shared("postgres").await, tempfile::tempdir()?);
    let dead_peer = secs(3);
    site.apply(&policy("app", &format!("timeouts: {{deadPeer: {dead_peer:?}}}"))).await;
    let Hosted { members, primary } = Hosted::start(&site).await;
    verdict(&site, "app", "Accepted").await;

    fs::set_permissions(&directory, Permissions::from_mode(0o777))?;
    let data = directory.path().join("data");
    output(postgres("initdb", "--no-sync --no-locale -U test -D")?.arg(&data))?;
    fs::write(data.join("pg_hba.conf"), "host all all samenet trust")?;
    let options = format!("-h {} -p {APP_TCP} -c unix_socket_directories= -D", local(APP_TCP).ip());
    let mut server = postgres("postgres", &options)?;
    server.arg(&data).stderr(Stdio::null());
    let _server = primary.enter(|| Program::serve(&mut server, local(APP_TCP)))?;

    let psql = |entry: usize| {
        postgres("psql", &format!("-XqAt -h {} -p {TCP} -U test postgres", members[entry].ip))
    };
    let run = |sql: &str| output(psql(0)?.args(["-c", sql]));
    wait_for("PostgreSQL", || run("CREATE TABLE t AS VALUES (0), (1)").is_ok())?;
    let lock = |entry: usize| {
        let mut client = Program::start(psql(entry)?.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let input = client.0.stdin.as_mut().context("no input")?;
        writeln!(input, "BEGIN; SELECT * FROM t WHERE column1 = {entry} FOR UPDATE;")?;
        BufReader::new(client.0.stdout.as_mut().context("no output")?)
            .read_line(&mut String::new())?;
        anyhow::Ok(client)
    };
    // Both are in the replica's pod. One goes straight to the primary, and one through its sidecar.
    let _holders = Loopback::of(&members[1]).unwrap().enter(|| anyhow::Ok([lock(0)?, lock(1)?]))?;

    // Idle but alive, they keep their locks.
    tokio::time::sleep(dead_peer + secs(1)).await;
    assert_eq!(run("SELECT * FROM t FOR UPDATE SKIP LOCKED")?, "");
    members[1].drop_packets("output", "oifname eth0").await;
    let cut = Instant::now();
    assert_eq!(run("SET lock_timeout = '30s'; SELECT * FROM t FOR UPDATE")?, "0\n1\n");
    println!("both locks were free after {:.1?}, with a deadPeer of {dead_peer:?}", cut.elapsed());
    assert!(cut.elapsed() < dead_peer + secs(2), "{:?}", cut.elapsed());
    members[1].heal().await;
    Ok(())
}
