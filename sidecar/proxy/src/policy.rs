//! How one port's traffic is routed, balanced and retried. Nothing here does IO.

mod retry;
mod route;

use std::time::Duration;

use http::HeaderName;
pub(crate) use retry::Budget;
pub use retry::{Cause, Retry};
pub use route::{Destination, Route};

/// The default sends everything to the primary.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// The first match wins. What matches nothing goes to the primary.
    pub routes: Vec<Route>,
    pub balancing: Balancing,
    /// What one member can work on at once, unless its app says.
    pub worker_threads: u32,
    pub affinity: Option<Affinity>,
    pub retry: Retry,
    pub timeouts: Timeouts,
    pub access_log: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balancing {
    RoundRobin,
    LoadFactor,
}

/// What keeps a client with one worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// The proxy sets this cookie, unless the app does.
    Cookie(String),
    Header(HeaderName),
    ClientIp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// How long a request waits for a serving primary.
    pub hold: Duration,
    /// The silence after which a client or a member counts as gone.
    pub dead_peer: Duration,
    /// From a request's arrival to the head of its reply, with holding and retries.
    pub request: Option<Duration>,
    /// The same for each attempt.
    pub attempt: Option<Duration>,
}

impl Policy {
    /// Whether anything may go to a worker.
    pub(crate) fn balances(&self) -> bool {
        self.routes.iter().any(|route| route.to != Destination::Primary)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            routes: Vec::new(),
            balancing: Balancing::RoundRobin,
            worker_threads: 1,
            affinity: None,
            retry: Retry::default(),
            timeouts: Timeouts::default(),
            access_log: false,
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        let (hold, dead_peer) = (Duration::from_secs(30), Duration::from_secs(15));
        Self { hold, dead_peer, request: None, attempt: None }
    }
}
