use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::time::timeout;
use understudy_sessions::Config;
use understudy_sessions::testkit::Troupe;

pub(crate) const PORT: u16 = 2181;
const MEMBERS: usize = 3;

/// A group that serves ZooKeeper's protocol, and that a program under test can direct.
pub(crate) struct Stage(pub(crate) Troupe);

impl Stage {
    pub(crate) async fn new() -> Self {
        // The ZooKeeper that we are compared with sweeps no containers either.
        let config = Config { sweep: Duration::from_secs(3600), ..Config::default() };
        let mut stage = Self(Troupe::start(MEMBERS, config).await);
        for member in 0..MEMBERS {
            stage.serve(member).await;
        }
        stage
    }

    /// Runs `command` to its successful end in an empty directory, and returns its output.
    ///
    /// It finds the members in `SERVERS`, and at `DIRECTOR` a socket that takes [`Self::direct`]'s
    /// commands.
    pub(crate) async fn play(&mut self, command: &mut Command) -> String {
        let (director, dir) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), TempDir::new().unwrap());
        let servers = Vec::from_iter((0..MEMBERS).map(|it| self.0.address(it, PORT).to_string()));
        command
            .env("SERVERS", servers.join(","))
            .env("DIRECTOR", director.local_addr().unwrap().to_string());
        let directing = async {
            loop {
                let (mut socket, mut line) =
                    (BufReader::new(director.accept().await.unwrap().0), String::new());
                socket.read_line(&mut line).await.unwrap();
                let (verb, member) = line.trim().split_once(' ').unwrap();
                self.direct(verb, member.parse().unwrap()).await;
                socket.write_all(b".").await.unwrap();
            }
        };
        tokio::select! {
            output = run(command.current_dir(&dir)) => output,
            never = directing => never,
        }
    }

    pub(crate) async fn direct(&mut self, verb: &str, member: usize) {
        match verb {
            "isolate" => self.0.isolate(member),
            "heal" => self.0.heal(member),
            "stop" => {
                self.0.stop(member).await;
                if self.0.primary().is_none() {
                    self.0.promote((member + 1) % MEMBERS).await;
                }
            }
            "start" => {
                self.boot(member).await;
                self.0.in_sync(MEMBERS).await;
            }
            "down" => self.down().await,
            "up" => self.up(member).await,
            "wipe" => {
                self.down().await;
                (0..MEMBERS).for_each(|it| std::fs::remove_dir_all(self.0.dir(it)).unwrap());
                self.up(member).await;
            }
            _ => panic!("cannot {verb}"),
        }
    }

    async fn down(&mut self) {
        self.0.depose();
        for member in 0..MEMBERS {
            self.0.stop(member).await;
        }
    }

    async fn up(&mut self, primary: usize) {
        for member in 0..MEMBERS {
            self.boot(member).await;
        }
        self.0.promote(primary).await;
    }

    async fn boot(&mut self, member: usize) {
        self.0.boot(member).await;
        self.serve(member).await;
    }

    async fn serve(&mut self, member: usize) {
        let listener = TcpListener::bind(self.0.address(member, PORT)).await.unwrap();
        let served = understudy_zookeeper::serve(listener, self.0.sessions(member).clone());
        self.0.attach(member, served);
    }
}

/// Runs `command` to its successful end, and returns its output.
pub(crate) async fn run(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = timeout(Duration::from_secs(900), output).await.expect("the program to end");
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let lines = Vec::from_iter(text.lines());
    assert!(output.status.success(), "{}", lines[lines.len().saturating_sub(150)..].join("\n"));
    text
}
