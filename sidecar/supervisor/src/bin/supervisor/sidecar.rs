//! The connection to the sidecar, which may restart at any time.

use std::io;
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::JoinSet;
use understudy_core::Instant;
use understudy_supervisor::{Duty, Link, Orders, Report, SOCKET, ToSidecar, ToSupervisor, link};

use crate::action::Actions;
use crate::fence::Fence;

const RECONNECT: Duration = Duration::from_millis(50);

pub(crate) struct Sidecar {
    pub(crate) fence: Fence,
    pub(crate) actions: Actions,
    pub(crate) orders: watch::Sender<Orders>,
    pub(crate) reports: watch::Receiver<Report>,
}

impl Sidecar {
    pub(crate) async fn stay_connected(mut self) {
        loop {
            if let Ok(socket) = UnixStream::connect(SOCKET).await {
                let error = self.converse(link(socket)).await.unwrap_err();
                tracing::warn!(%error, "lost the sidecar");
            } else if self.reports.borrow().terminating {
                // Nobody is left to hand over, and the kubelet keeps the grace period.
                self.orders.send_modify(|orders| orders.duty = Duty::Exit { by: Instant::NEVER });
            }
            tokio::time::sleep(RECONNECT).await;
        }
    }

    async fn converse(&mut self, mut link: Link<ToSupervisor, ToSidecar>) -> io::Result<()> {
        let mut runs = JoinSet::new();
        self.reports.mark_changed();
        loop {
            tokio::select! {
                message = link.next() => match message.ok_or(io::ErrorKind::UnexpectedEof)?? {
                    ToSupervisor::Orders(orders) => drop(self.orders.send_replace(*orders)),
                    ToSupervisor::Mandate { term, until } => self.fence.grant(term, until),
                    ToSupervisor::Freeze { id, until } => {
                        self.fence.freeze(until);
                        link.send(ToSidecar::Ran { id, outcome: Ok(String::new()) }).await?;
                    }
                    ToSupervisor::Run { id, hook } => {
                        let actions = self.actions.clone();
                        runs.spawn(async move {
                            ToSidecar::Ran { id, outcome: actions.hook(&hook, true).await }
                        });
                    }
                },
                Ok(()) = self.reports.changed() => {
                    let report = self.reports.borrow_and_update().clone();
                    link.send(ToSidecar::Report(report)).await?;
                }
                Some(Ok(ran)) = runs.join_next() => link.send(ran).await?,
            }
        }
    }
}
