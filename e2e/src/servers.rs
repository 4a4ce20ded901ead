//! nginx and HAProxy, each with one thread and no access log.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;

use crate::hosted::{APP, APP_HTTP2, APP_TCP, local};
use crate::program::{Program, command};

pub const LARGE_BYTES: usize = 4 << 20;

/// nginx as the app of a hosted group, with the files `/small` and `/large`.
pub fn file_server(directory: &Path) -> Result<Program> {
    fs::write(directory.join("large"), vec![b'x'; LARGE_BYTES])?;
    let [http1, http2, tcp] = [APP, APP_HTTP2, APP_TCP].map(local);
    let server = format!(
        "sendfile on;
        server {{
            listen {http1} backlog=4096;
            listen {http2} http2;
            listen {tcp};
            root {};
            location = /small {{ return 200 'small'; }}
        }}",
        directory.display()
    );
    nginx(directory, http1, &server)
}

pub fn nginx_proxy(directory: &Path, listen: SocketAddr, app: SocketAddr) -> Result<Program> {
    let server = format!(
        "upstream app {{ server {app}; keepalive 128; keepalive_requests 100000000; }}
        server {{
            listen {listen} backlog=4096;
            location / {{
                proxy_pass http://app;
                proxy_http_version 1.1;
                proxy_set_header Connection '';
                proxy_max_temp_file_size 0;
            }}
        }}"
    );
    nginx(directory, listen, &server)
}

fn nginx(directory: &Path, address: SocketAddr, server: &str) -> Result<Program> {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {};", directory.display()));
    let config = format!(
        "daemon off; master_process off; pid {}; error_log stderr crit;
        worker_rlimit_nofile 8192;
        events {{ worker_connections 4096; }}
        http {{ access_log off; keepalive_requests 100000000; {} {server} }}",
        directory.join(format!("nginx-{address}.pid")).display(),
        temporary.concat()
    );
    let path = directory.join(format!("nginx-{address}.conf"));
    fs::write(&path, config)?;
    Program::serve(command("nginx -e stderr -c").arg(path), address)
}

#[derive(Clone, Copy)]
pub enum Mode {
    Http,
    Http2,
    Tcp,
}

/// With several apps, it chooses by `leastconn`.
pub fn haproxy(
    directory: &Path,
    mode: Mode,
    listen: SocketAddr,
    apps: &[SocketAddr],
) -> Result<Program> {
    let (settings, protocol) = match mode {
        Mode::Http => ("mode http\nhttp-reuse always", ""),
        Mode::Http2 => ("mode http\nhttp-reuse always", "proto h2"),
        Mode::Tcp => ("mode tcp", ""),
    };
    let balance = if apps.len() > 1 { "balance leastconn" } else { "" };
    let servers = apps.iter().enumerate().map(|(n, app)| format!("server {n} {app} {protocol}\n"));
    let config = format!(
        "global\nnbthread 1\nmaxconn 4096\n\
        listen bench\n{settings}\n{balance}\nbind {listen} {protocol}\n\
        timeout connect 5s\ntimeout client 30s\ntimeout server 30s\n{}",
        String::from_iter(servers)
    );
    let path = directory.join(format!("haproxy-{listen}.cfg"));
    fs::write(&path, config)?;
    Program::serve(command("haproxy -db -f").arg(path), listen)
}
