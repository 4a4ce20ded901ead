use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use understudy_traffic::member::{APP, APP_HTTP2, GRPC, Group, HTTP, TCP};
use understudy_traffic::peers::{LARGE_BYTES, file_server};
use understudy_traffic::process::{Process, command, output};

use crate::member;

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

#[test]
fn pythons_websockets_negotiate_echo_and_close_through_one_sidecar_and_two() -> Result<()> {
    let group = Group::on_loopback(14, 2);
    let _members = group.start(member)?;
    let mut python = command("/usr/bin/python3 -c");
    python.args([WEBSOCKETS, &group.ips[0].to_string(), &APP.to_string()]);
    python.args([0, 1].map(|entry| format!("ws://{}/", group.at(entry, HTTP))));
    assert_eq!(output(&mut python)?, "chat permessage-deflate 4000\n".repeat(2));
    Ok(())
}

#[test]
fn curl_and_h2load_reach_nginx_by_every_protocol() -> Result<()> {
    let (directory, group) = (tempfile::tempdir()?, Group::on_loopback(11, 2));
    let _running = (file_server(directory.path(), &group)?, group.start(member)?);
    for entry in [0, 1] {
        for (options, port) in [
            ("--http1.0", HTTP),
            ("--http1.1", HTTP),
            ("--http2", HTTP),
            ("--http2-prior-knowledge", HTTP),
            ("--http2-prior-knowledge", GRPC),
            ("--http1.1", TCP),
        ] {
            let url = format!("http://{}/large", group.at(entry, port));
            let body =
                output(&mut command(&format!("curl -fsS -m 20 --noproxy * {options} {url}")))?;
            assert_eq!(body.len(), LARGE_BYTES, "{options} {url}");
        }
        for (options, port) in [("--h1 -m4", HTTP), ("-m16", HTTP), ("-m16", GRPC)] {
            let url = format!("http://{}/small", group.at(entry, port));
            let report = output(&mut command(&format!("h2load -n500 -c4 -T20 {options} {url}")))?;
            assert!(report.contains("status codes: 500 2xx"), "{options} {url}: {report}");
        }
    }
    Ok(())
}

#[test]
fn grpcurl_calls_and_watches_etcd_and_sees_its_errors_unchanged() -> Result<()> {
    let (directory, group) = (tempfile::tempdir()?, Group::on_loopback(12, 2));
    let (etcd, peer) = (group.at(0, APP_HTTP2), group.at(0, 15_020));
    let mut server = command(&format!(
        "etcd --listen-client-urls http://{etcd} --advertise-client-urls http://{etcd} \
         --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer} \
         --initial-cluster default=http://{peer} --heartbeat-interval 10 --election-timeout 100"
    ));
    let _etcd = Process::serve(server.current_dir(&directory).stderr(Stdio::null()), etcd)?;
    let _members = group.start(member)?;
    fs::write(directory.path().join("etcd.proto"), ETCD_API)?;
    let grpcurl = |address, method: &str, data: &str| -> Command {
        let mut grpcurl = command("grpcurl -plaintext -max-time 30 -proto etcd.proto -d");
        let target = [format!("{address}"), format!("etcdserverpb.{method}")];
        grpcurl.arg(data).args(target).current_dir(&directory);
        grpcurl
    };
    let refusal = |address| grpcurl(address, "KV/Put", "{}").output().map(|output| output.stderr);

    for entry in [0, 1].map(|member| group.at(member, GRPC)) {
        let mut watch = grpcurl(entry, "Watch/Watch", "@");
        let mut watch = Process::start(watch.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let requests = watch.0.stdin.as_mut().context("no input")?;
        writeln!(requests, r#"{{"create": {{"key": "k"}}}}"#)?;
        let mut replies = BufReader::new(watch.0.stdout.take().context("no output")?).lines();
        let mut sees = |text| replies.any(|line| line.is_ok_and(|line| line.contains(text)));
        assert!(sees("created"));
        output(&mut grpcurl(entry, "KV/Put", r#"{"key": "k", "value": "hello"}"#))?;
        assert!(sees("hello"));

        let direct = String::from_utf8(refusal(etcd)?)?;
        assert!(direct.contains("InvalidArgument"), "{direct}");
        assert_eq!(String::from_utf8(refusal(entry)?)?, direct);
    }
    Ok(())
}
