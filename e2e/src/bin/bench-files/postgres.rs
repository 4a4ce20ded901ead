//! What synchronous replication costs PostgreSQL, on loopback.

use std::fs;
use std::path::Path;

use tokio::process::{Child, Command};
use understudy_e2e::cluster::run;
use understudy_e2e::until;

use crate::replies::{CLIENTS, SECONDS, Speed};
use crate::{median, output, spawn};

const PORT: u16 = 15440;

/// In a PID namespace of its own, so that all of a server's processes end with it.
fn command(directory: &Path, program: &str) -> Command {
    let version = fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap();
    let mut command = Command::new("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc", "runuser", "-u", "postgres", "--"]);
    command.arg(version.path().join("bin").join(program)).current_dir(directory);
    command.env("PGHOST", "127.0.0.1").env("PGPORT", PORT.to_string());
    command
}

fn start(directory: &Path, member: u16) -> Child {
    let (data, port) = (member.to_string(), (PORT + member).to_string());
    spawn(command(directory, "postgres").args(["-D", &data, "-p", &port, "-k", ""]))
}

async fn query(directory: &Path, sql: &str) -> Option<String> {
    run(command(directory, "psql").args(["-qAtc", sql]), "").await.ok()
}

async fn measure(directory: &Path) -> Speed {
    let pgbench = async |options: String| {
        let options = format!("-n -M prepared -f insert.sql -T {SECONDS} {options}");
        output(command(directory, "pgbench").args(options.split(' '))).await
    };
    pgbench("--log --log-prefix=latencies".into()).await;
    let mut names = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let log = names.find(|path| path.file_stem().is_some_and(|stem| stem == "latencies")).unwrap();
    let latency = |line: &str| line.split(' ').nth(2).unwrap().parse().unwrap();
    let micros = median(fs::read_to_string(&log).unwrap().lines().map(latency).collect());
    fs::remove_file(log).unwrap();
    let report = pgbench(format!("-c {CLIENTS}")).await;
    let rate = report.split("tps = ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
    Speed { micros, rate: rate.expect(&report) }
}

/// Alone, and with two synchronous standbys.
pub(crate) async fn speeds() -> [Speed; 2] {
    let temporary = tempfile::tempdir().unwrap();
    let directory = temporary.path();
    output(Command::new("chown").arg("postgres").arg(directory)).await;
    fs::write(directory.join("insert.sql"), "INSERT INTO entries VALUES (random()::text)").unwrap();
    output(command(directory, "initdb").args(["--auth=trust", "--no-sync", "0"])).await;
    let _primary = start(directory, 0);
    until("PostgreSQL", async || query(directory, "CREATE TABLE entries(id text UNIQUE)").await)
        .await;
    let alone = measure(directory).await;

    let mut standbys = Vec::new();
    for member in [1, 2] {
        let options = ["-R", "--checkpoint=fast", "-D", &member.to_string()];
        output(command(directory, "pg_basebackup").args(options)).await;
        standbys.push(start(directory, member));
    }
    query(directory, "ALTER SYSTEM SET synchronous_standby_names = '2 (*)'").await.unwrap();
    query(directory, "SELECT pg_reload_conf()").await.unwrap();
    until("two synchronous standbys", async || {
        let sql = "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'";
        query(directory, sql).await.filter(|count| count.trim() == "2")
    })
    .await;
    [alone, measure(directory).await]
}
