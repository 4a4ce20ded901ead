use std::time::Duration;

use tokio::net::TcpListener;
use tokio::process::Command;
use understudy_e2e::clients;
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

    pub(crate) async fn play(&mut self, command: &mut Command) -> String {
        let servers = Vec::from_iter((0..MEMBERS).map(|it| self.0.address(it, PORT)));
        clients::play(command, &servers, async |verb, member| self.direct(verb, member).await).await
    }

    async fn direct(&mut self, verb: &str, member: usize) {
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
