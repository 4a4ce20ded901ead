use std::convert::Infallible;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use understudy_log::{Log, Machine};
use understudy_store::{Command, Error, Failure, Reply, Revision, Secret, SessionId, Store};

use crate::courier::Courier;
use crate::listener::Listeners;
use crate::pulse::Pulse;
use crate::timekeeper::Timekeeper;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub min_timeout: Duration,
    pub max_timeout: Duration,
    /// Requests wait for a new primary until there has been none for this long.
    pub hold: Duration,
    /// How often empty containers and keys past their TTL are removed.
    pub sweep: Duration,
    /// After the whole group was down, how long its clients may need before they can reach it.
    pub warm_up: Duration,
}

impl Default for Config {
    fn default() -> Self {
        let [min_timeout, max_timeout, hold, sweep] = [1, 60, 3, 10].map(Duration::from_secs);
        Self { min_timeout, max_timeout, hold, sweep, warm_up: Duration::ZERO }
    }
}

/// Why a request did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trouble {
    #[error(transparent)]
    Refused(#[from] Failure),
    #[error(
        "there is no primary, too few members are in sync, or this member's disk is failing; \
         nothing was changed"
    )]
    Unavailable,
    #[error("the group did not confirm the change in time; it may or may not take effect")]
    InDoubt,
    #[error("too many writes are waiting on this member; nothing was changed")]
    Busy,
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Refused(error.into())
    }
}

/// What a client needs in order to act for a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub session: SessionId,
    pub secret: Secret,
}

impl Ticket {
    pub fn random() -> Self {
        // ZooKeeper's clients take the id as signed, and zero as no session.
        let session = SessionId(rand::random_range(1..=i64::MAX as u64));
        Self { session, secret: Secret(rand::random()) }
    }
}

/// One member's access to the group's sessions and keys. Clones share it.
#[derive(Clone)]
pub struct Sessions(pub(crate) Arc<Inner>);

/// The store is locked before anything else, never after.
pub(crate) struct Inner {
    pub(crate) log: Log,
    pub(crate) member: String,
    pub(crate) config: watch::Receiver<Config>,
    pub(crate) store: RwLock<Store>,
    pub(crate) listeners: Mutex<Listeners>,
    pub(crate) courier: Courier,
    pub(crate) pulse: Pulse,
    pub(crate) timekeeper: Timekeeper,
}

impl Sessions {
    pub fn new(log: Log, member: impl Into<String>, config: watch::Receiver<Config>) -> Self {
        Self(Arc::new(Inner {
            log,
            member: member.into(),
            config,
            store: RwLock::default(),
            listeners: Mutex::default(),
            courier: Courier::new(),
            pulse: Pulse::default(),
            timekeeper: Timekeeper::default(),
        }))
    }

    /// For [`Lane::Sessions`](understudy_log::Lane::Sessions).
    pub fn machine(&self) -> Arc<dyn Machine> {
        self.0.clone()
    }

    /// Does the background work, for as long as it is polled.
    pub async fn run(self) -> Infallible {
        let inner = &self.0;
        tokio::select! {
            never = inner.carry_writes() => never,
            never = inner.carry_pings() => never,
            never = inner.probe() => never,
            never = inner.keep_time() => never,
        }
    }

    /// This member's copy, which may be stale. No entry is applied while it is held.
    pub fn store(&self) -> impl Deref<Target = Store> + use<'_> {
        self.0.store.read()
    }

    pub fn log(&self) -> &Log {
        &self.0.log
    }

    /// The timeout that a client gets which asks for `wanted`.
    pub fn negotiate(&self, wanted: Duration) -> Duration {
        let config = self.0.config.borrow();
        wanted.min(config.max_timeout).max(config.min_timeout)
    }

    pub async fn execute(&self, command: Command) -> Result<Reply, Trouble> {
        Ok(self.submit(&command).await?.result?)
    }

    /// Returns the revision at which the session began.
    pub async fn open(
        &self,
        ticket: Ticket,
        timeout: Duration,
        client: String,
    ) -> Result<Revision, Trouble> {
        let (Ticket { session, secret }, member) = (ticket, self.0.member.clone());
        self.attach(Command::Open { session, secret, timeout, client, member }).await
    }

    /// Moves the session to a new connection. This member is then as current as any before it.
    pub async fn resume(&self, ticket: Ticket, timeout: Duration) -> Result<Revision, Trouble> {
        let (Ticket { session, secret }, member) = (ticket, self.0.member.clone());
        self.attach(Command::Resume { session, secret, timeout, member }).await
    }

    /// Checks a ticket, which this member may be too far behind to know.
    pub async fn authenticate(&self, ticket: Ticket) -> Result<SessionId, Trouble> {
        let check =
            || self.store().authenticate(ticket.session, ticket.secret).map(|_| ticket.session);
        if let Ok(session) = check() {
            return Ok(session);
        }
        self.sync().await?;
        Ok(check()?)
    }

    async fn attach(&self, command: Command) -> Result<Revision, Trouble> {
        let outcome = self.submit(&command).await?;
        Ok(outcome.result.map(|_| outcome.revision)?)
    }
}
