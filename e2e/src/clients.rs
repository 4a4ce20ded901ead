//! Runs other people's ZooKeeper clients, with our programs for them in `e2e/clients`.

use std::env::var;
use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::cluster::{self, path};
use crate::secs;

/// How many of kazoo's tests use a server and only what is served, under its default event loop.
pub const KAZOO_TESTS: usize = 230;
pub const KAZOO_DEFAULT_LOOP: &str = "not gevent and not eventlet";

/// A program of the Python environment that `e2e/install-tools` makes.
pub fn python(program: &str) -> Command {
    let tools = var("TOOLS").unwrap_or_else(|_| var("HOME").unwrap() + "/.cache/understudy");
    let mut command = Command::new(format!("{tools}/python/bin/{program}"));
    command.env("PYTHONPATH", path("e2e/clients/python"));
    command.env("PYTHONPYCACHEPREFIX", path("target/python"));
    command
}

/// One of `shares` parts of the tests in kazoo's own suite that `filter` selects.
pub fn kazoo_suite(filter: &str, share: usize, shares: usize) -> Command {
    let mut pytest = python("pytest");
    pytest.args(["-q", "-rsf", "--disable-warnings", "--pyargs", "kazoo.tests", "-k", filter]);
    pytest.args(["-p", "group_plugin", "-p", "no:cacheprovider", "-p", "no:schemathesis"]);
    pytest.env("SHARE", format!("{share}/{shares}"));
    pytest.env("CI", "1").env("ZOOKEEPER_VERSION", "3.8.0");
    pytest
}

/// How many tests passed, by pytest's summary.
pub fn passed(output: &str) -> usize {
    let (before, _) = output.rsplit_once(" passed").expect("a summary");
    before.rsplit([' ', '\n']).next().unwrap().parse().unwrap()
}

/// Java, with ZooKeeper, Curator and our classes on its path.
pub async fn java(arguments: &[&str]) -> Command {
    static COMPILED: OnceCell<String> = OnceCell::const_new();
    let classes = path("target/java").display().to_string();
    let jars = ["zookeeper", "curator-client", "curator-framework", "curator-recipes"];
    let class_path = jars.map(|jar| format!("/usr/share/java/{jar}.jar:")).concat() + &classes;
    let sources = std::fs::read_dir(path("e2e/clients/java")).unwrap();
    let mut javac = Command::new("javac");
    // Debian's jars name optional ones that are absent, and lack the classes of their annotations.
    javac.args(["-Xlint:all,-path,-classfile", "-Werror", "-encoding", "UTF-8", "-proc:none"]);
    javac.args(["-cp", &class_path, "-d", &classes]).args(sources.map(|it| it.unwrap().path()));
    COMPILED.get_or_init(|| run(&mut javac)).await;
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", &class_path]).args(arguments);
    java
}

/// Runs `command` to its successful end, and returns its output.
pub async fn run(command: &mut Command) -> String {
    let ended = timeout(secs(900), cluster::run(command, "")).await.expect("the program to end");
    ended.unwrap_or_else(|output| {
        let lines = Vec::from_iter(output.lines());
        panic!("{}", lines[lines.len().saturating_sub(150)..].join("\n"))
    })
}

/// Like [`run`], in an empty directory and against a group.
///
/// The program finds the members in `SERVERS`, and at `DIRECTOR` a socket that takes lines such as
/// `stop 1`. Each is answered once `direct` has carried it out.
pub async fn play(
    command: &mut Command,
    servers: &[SocketAddr],
    mut direct: impl AsyncFnMut(&str, usize),
) -> String {
    let director = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let directory = tempfile::tempdir().unwrap();
    command.env("SERVERS", Vec::from_iter(servers.iter().map(ToString::to_string)).join(","));
    command.env("DIRECTOR", director.local_addr().unwrap().to_string());
    let directing = async {
        loop {
            let mut socket = BufReader::new(director.accept().await.unwrap().0);
            let mut line = String::new();
            socket.read_line(&mut line).await.unwrap();
            let (verb, member) = line.trim().split_once(' ').unwrap();
            direct(verb, member.parse().unwrap()).await;
            socket.write_all(b".").await.unwrap();
        }
    };
    tokio::select! {
        output = run(command.current_dir(&directory)) => output,
        never = directing => never,
    }
}
