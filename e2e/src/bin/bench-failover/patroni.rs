//! Two members of Patroni, with PostgreSQL and one etcd, on loopback.

use std::process::Stdio;

use futures::FutureExt;
use serde_json::json;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::sleep;
use understudy_core::Instant;
use understudy_e2e::cluster::run;
use understudy_e2e::{millis, secs, until};

use crate::Times;

const ETCD: &str = "127.0.0.1:12379";
const PORTS: [u16; 2] = [15432, 15433];

pub(crate) struct Patroni {
    members: [Child; 2],
    _etcd: Child,
    directory: TempDir,
}

fn spawn(command: &mut Command) -> Child {
    command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}

/// With an empty database, in a PID namespace of its own so that PostgreSQL dies with it.
fn start_member(directory: &TempDir, member: usize) -> Child {
    let (data, port) = (directory.path().join(format!("m{member}")), PORTS[member]);
    _ = std::fs::remove_dir_all(&data);
    let version = std::fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap();
    let (api, postgres) = (format!("127.0.0.1:{}", port + 100), format!("127.0.0.1:{port}"));
    let user = json!({"username": "postgres"});
    let config = json!({
        "scope": "bench", "name": format!("m{member}"), "etcd3": {"host": ETCD},
        "restapi": {"listen": api, "connect_address": api}, "watchdog": {"mode": "off"},
        "log": {"dir": directory.path()},
        "bootstrap": {"dcs": {}, "initdb": [{"auth": "trust"}]},
        "postgresql": {
            "listen": postgres, "connect_address": postgres, "data_dir": data,
            "bin_dir": version.path().join("bin"), "pgpass": data.with_extension("pgpass"),
            "basebackup": {"checkpoint": "fast"},
            "authentication": {"superuser": user, "replication": user},
            "parameters": {"unix_socket_directories": directory.path()},
        },
    });
    std::fs::write(data.with_extension("yaml"), config.to_string()).unwrap();
    let mut patroni = Command::new("unshare");
    // The shell stays as PID 1, to reap the postmaster that Patroni orphans and then waits for.
    let script = "runuser -u postgres patroni $0; exit";
    patroni.args(["--pid", "--kill-child", "--mount-proc", "bash", "-c", script]);
    spawn(patroni.arg(data.with_extension("yaml")).current_dir(directory))
}

async fn query(hosts: &str, sql: &str) -> Option<String> {
    let mut psql = Command::new("psql");
    Some(run(psql.args([hosts, "-Upostgres", "-qAtc", sql]), "").await.ok()?.trim().into())
}

/// Runs `sql` on whichever member takes writes.
async fn write(sql: &str) -> Option<String> {
    let [one, other] = PORTS;
    let hosts = "host=127.0.0.1,127.0.0.1 target_session_attrs=read-write";
    query(&format!("{hosts} port={one},{other}"), sql).await
}

async fn insert() -> Option<String> {
    write("INSERT INTO writes DEFAULT VALUES").await
}

impl Patroni {
    pub(crate) async fn start() -> Self {
        let directory = TempDir::new().unwrap();
        run(Command::new("chown").arg("postgres").arg(directory.path()), "").await.unwrap();
        let mut etcd = Command::new("etcd");
        etcd.arg("--listen-peer-urls=http://127.0.0.1:12380").current_dir(&directory);
        etcd.args(["listen", "advertise"].map(|it| format!("--{it}-client-urls=http://{ETCD}")));
        let _etcd = spawn(&mut etcd);
        let members = [0, 1].map(|member| start_member(&directory, member));
        until("PostgreSQL", async || write("CREATE TABLE writes ()").await).await;
        Self { members, _etcd, directory }
    }

    /// Waits until both members are up, and then for a random part of Patroni's ten-second loop.
    async fn primary(&self) -> usize {
        let streaming =
            "SELECT inet_server_port() FROM pg_stat_replication WHERE state = 'streaming'";
        let port: u16 =
            until("a streaming replica", async || write(streaming).await?.parse().ok()).await;
        sleep(secs(11) + millis(rand::random_range(0..10_000))).await;
        PORTS.iter().position(|&own| own == port).unwrap()
    }

    pub(crate) async fn fail_over(&mut self, rounds: usize) -> Times {
        let mut times = Times::default();
        for _ in 0..rounds {
            let (old, killed) = (self.primary().await, Instant::now());
            self.members[old].kill().await.unwrap();
            sleep(secs(1)).await;
            until("Patroni to fail over", insert).await;
            times.0.push(Instant::now() - killed);
            self.members[old] = start_member(&self.directory, old);
        }
        times
    }

    /// The pauses, and how many writes failed.
    pub(crate) async fn switch_over(&self, rounds: usize) -> (Times, usize) {
        let (mut pauses, mut failed) = (Times::default(), 0);
        for _ in 0..rounds {
            let old = self.primary().await;
            let mut ctl = Command::new("patronictl");
            ctl.arg("-c").arg(self.directory.path().join("m0.yaml"));
            ctl.args(["switchover", "--force", "--candidate", &format!("m{}", 1 - old)]);
            let mut switched = tokio::spawn(async move { run(&mut ctl, "").await.unwrap() }).fuse();
            let (mut last, mut pause, mut done) = (Instant::now(), secs(0), false);
            loop {
                done |= (&mut switched).now_or_never().map(Result::unwrap).is_some();
                if insert().await.is_some() {
                    pause = pause.max(Instant::now() - last);
                    last = Instant::now();
                    if done {
                        break;
                    }
                } else {
                    failed += 1;
                    assert!(Instant::now() < last + secs(60), "Patroni has no primary");
                }
                sleep(millis(10)).await;
            }
            pauses.0.push(pause);
        }
        (pauses, failed)
    }
}
