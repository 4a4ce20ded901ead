//! The log's test group, with sessions and their HTTP API on each member.

mod client;
mod history;
mod workload;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Deref;

use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use understudy_log::Lane;
use understudy_log::testkit::Group;

pub use client::{Answer, Client, Events};
pub use history::{History, Step};
pub use workload::Workload;

use crate::{Config, Sessions, accept, http};

pub struct Troupe {
    pub config: watch::Sender<Config>,
    group: Group,
    members: BTreeMap<usize, (Sessions, JoinSet<std::convert::Infallible>)>,
}

impl Troupe {
    /// A group in sync under member 0.
    pub async fn start(size: usize, config: Config) -> Self {
        let (config, group) = (watch::Sender::new(config), Group::new(size));
        let mut troupe = Self { config, group, members: BTreeMap::new() };
        for number in 0..size {
            troupe.boot(number).await;
        }
        troupe.promote(0).await;
        troupe.in_sync(size).await;
        troupe
    }

    /// Starts a member, or starts it again.
    pub async fn boot(&mut self, number: usize) {
        self.stop(number).await;
        let mut made = None;
        let booted = self.group.boot(number, |seat| {
            let sessions = Sessions::new(seat.log, &*seat.me.name, self.config.subscribe());
            std::future::ready(vec![(Lane::Sessions, made.insert(sessions).machine())])
        });
        booted.await;
        let sessions = made.unwrap();
        self.members.insert(number, (sessions.clone(), JoinSet::new()));
        let service = TowerToHyperService::new(http::local(sessions.clone()));
        let listener = TcpListener::bind(self.address(number, 7300)).await.unwrap();
        self.attach(number, sessions.run());
        self.attach(
            number,
            accept(listener, move |stream, _| {
                let served =
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone());
                async { served.await.map_err(std::io::Error::other) }
            }),
        );
    }

    /// Runs `task` until the member stops.
    pub fn attach(
        &mut self,
        number: usize,
        task: impl Future<Output = std::convert::Infallible> + Send + 'static,
    ) {
        self.members.get_mut(&number).unwrap().1.spawn(task);
    }

    pub async fn stop(&mut self, number: usize) {
        if let Some((_, mut tasks)) = self.members.remove(&number) {
            tasks.shutdown().await;
        }
        self.group.stop(number).await;
    }

    pub async fn promote(&self, number: usize) {
        self.log(number).take_office(self.elect(number)).await.unwrap();
    }

    /// A planned move.
    pub async fn switch_to(&self, number: usize) {
        let seat = self.seat(self.primary().unwrap());
        let term = seat.view.borrow().term;
        seat.log.hand_over(term).await.unwrap();
        self.depose();
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        self.promote(number).await;
    }

    pub fn sessions(&self, number: usize) -> &Sessions {
        &self.members[&number].0
    }

    pub fn client(&self, number: usize) -> Client {
        Client::new(self.address(number, 7300))
    }

    pub fn address(&self, number: usize, port: u16) -> SocketAddr {
        SocketAddr::new(self.seat(number).me.ip, port)
    }
}

impl Deref for Troupe {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}
