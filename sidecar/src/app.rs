//! The sidecar's handle on the app, by way of the supervisor in the app's container.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use axum::serve::Listener;
use futures::{SinkExt, StreamExt};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::info;
use understudy_core::{Instant, Term};
use understudy_supervisor::{
    Hook, Link, Orders, PROGRAM, Report, SOCKET, ToSidecar, ToSupervisor, link,
};

const SUPERVISOR_IN_IMAGE: &str = "/supervisor";
const MAX_WAITING_HOOKS: usize = 16;
/// A freeze ends by itself after this long, should this process hang or die.
const LONGEST_FREEZE: Duration = Duration::from_secs(5);

type Run = (Errand, oneshot::Sender<Result<String, String>>);

enum Errand {
    Hook(Hook),
    FreezeUntil(Instant),
}

/// Lets the app run again when it is dropped.
pub(crate) struct Frozen(mpsc::Sender<Run>);

impl Drop for Frozen {
    fn drop(&mut self) {
        _ = self.0.try_send((Errand::FreezeUntil(Instant::ZERO), oneshot::channel().0));
    }
}

#[derive(Clone)]
pub(crate) struct App {
    pub(crate) orders: watch::Sender<Orders>,
    /// `None` while the app's container is not running.
    pub(crate) reports: watch::Receiver<Option<Report>>,
    /// The term in which the app may act as primary, and until when.
    pub(crate) grants: watch::Sender<(Term, Instant)>,
    runs: mpsc::Sender<Run>,
}

struct Connection {
    orders: watch::Receiver<Orders>,
    reports: watch::Sender<Option<Report>>,
    grants: watch::Receiver<(Term, Instant)>,
    runs: mpsc::Receiver<Run>,
}

impl App {
    /// Puts the supervisor where the app's container expects it, and awaits its call.
    pub(crate) fn start() -> io::Result<Self> {
        if !fs::exists(PROGRAM)? {
            let partial = format!("{PROGRAM}.partial");
            fs::copy(SUPERVISOR_IN_IMAGE, &partial)?;
            fs::File::open(&partial)?.sync_all()?;
            fs::rename(partial, PROGRAM)?;
        }
        _ = fs::remove_file(SOCKET);
        let listener = UnixListener::bind(SOCKET)?;
        // The app's user is not always known, and only this pod can see the socket.
        fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;

        let (orders, grants) = (watch::Sender::default(), watch::Sender::default());
        let ((report, reports), (runs, waiting)) =
            (watch::channel(None), mpsc::channel(MAX_WAITING_HOOKS));
        let connection = Connection {
            orders: orders.subscribe(),
            reports: report,
            grants: grants.subscribe(),
            runs: waiting,
        };
        tokio::spawn(connection.serve(listener));
        Ok(Self { orders, reports, grants, runs })
    }

    /// Runs a command in the app's container, and returns what it printed.
    pub(crate) async fn run(&self, hook: Hook) -> Result<String, String> {
        self.send(Errand::Hook(hook)).await
    }

    pub(crate) async fn freeze(&self) -> Option<Frozen> {
        let frozen = Frozen(self.runs.clone());
        let freeze = self.send(Errand::FreezeUntil(Instant::now() + LONGEST_FREEZE));
        tokio::time::timeout(LONGEST_FREEZE, freeze).await.ok()?.ok().map(|_| frozen)
    }

    async fn send(&self, errand: Errand) -> Result<String, String> {
        let away = || "the app's container is not running".to_owned();
        self.reports.borrow().as_ref().ok_or_else(away)?;
        let (reply, outcome) = oneshot::channel();
        self.runs.send((errand, reply)).await.map_err(|_| away())?;
        outcome.await.map_err(|_| away())?
    }
}

impl Connection {
    async fn serve(mut self, mut listener: UnixListener) {
        // Until the conductor has spoken, a supervisor is better off with the orders that it has.
        _ = self.orders.changed().await;
        loop {
            let (socket, _) = Listener::accept(&mut listener).await;
            if let Err(error) = self.converse(link(socket)).await {
                info!(%error, "the app's container has ended");
            }
            self.reports.send_replace(None);
        }
    }

    async fn converse(&mut self, mut link: Link<ToSidecar, ToSupervisor>) -> io::Result<()> {
        self.orders.mark_changed();
        self.grants.mark_changed();
        let (mut running, mut next_id) = (HashMap::new(), 0);
        loop {
            let message = tokio::select! {
                biased;
                Ok(()) = self.grants.changed() => {
                    let (term, until) = *self.grants.borrow_and_update();
                    ToSupervisor::Mandate { term, until }
                }
                Ok(()) = self.orders.changed() => {
                    ToSupervisor::Orders(self.orders.borrow_and_update().clone().into())
                }
                Some((errand, reply)) = self.runs.recv() => {
                    next_id += 1;
                    running.insert(next_id, reply);
                    match errand {
                        Errand::Hook(hook) => ToSupervisor::Run { id: next_id, hook },
                        Errand::FreezeUntil(until) => ToSupervisor::Freeze { id: next_id, until },
                    }
                }
                message = link.next() => {
                    match message.ok_or(io::ErrorKind::UnexpectedEof)?? {
                        ToSidecar::Report(report) => _ = self.reports.send_replace(Some(report)),
                        ToSidecar::Ran { id, outcome } => _ = running.remove(&id).map(|it| it.send(outcome)),
                    }
                    continue;
                }
            };
            link.send(message).await?;
        }
    }
}
