//! The conversation over the pod's own socket. Both ends come from one image, so it has no version.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use understudy_core::{Instant, Member, Term};
use understudy_peer::{Framed, framed};

/// More than Kubernetes stores in one object, so any hook fits.
pub const MAX_MESSAGE: usize = 2 << 20;

pub type Link<In, Out> = Framed<UnixStream, In, Out>;

pub fn link<In, Out>(socket: UnixStream) -> Link<In, Out> {
    framed(socket, MAX_MESSAGE)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToSupervisor {
    Orders(Box<Orders>),
    /// The app may act as the primary of `term` until then, and is paused after.
    Mandate {
        term: Term,
        until: Instant,
    },
    /// Runs a command beside the app, whatever else is going on, and returns what it printed.
    Run {
        id: u64,
        hook: Hook,
    },
    /// Holds the app still until then, so that its files can be read. `Ran` says that it does.
    Freeze {
        id: u64,
        until: Instant,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToSidecar {
    Report(Report),
    Ran { id: u64, outcome: Result<String, String> },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    /// The app runs on replicas too.
    pub hot: bool,
    pub hooks: Hooks,
    pub duty: Duty,
    /// The app may be started again, as primary, after it has died in office.
    pub restart_in_office: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Duty {
    Follow {
        term: Term,
        primary: Option<Member>,
    },
    Lead {
        term: Term,
        me: Member,
    },
    /// Stop acting as primary in good order, and be done by then.
    Resign {
        term: Term,
        by: Instant,
    },
    /// Stop the app in good order by then, and end the container.
    Exit {
        by: Instant,
    },
}

impl Default for Duty {
    fn default() -> Self {
        Self::Follow { term: Term::default(), primary: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hooks {
    pub promote: Option<Hook>,
    pub follow: Option<Hook>,
    pub demote: Option<Hook>,
    pub position: Option<Hook>,
}

impl Hooks {
    /// Whether the app copies its own data between members, so that an empty one can do harm.
    pub fn replicate(&self) -> bool {
        self.follow.is_some() || self.position.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hook {
    pub name: String,
    pub command: Vec<String>,
    pub timeout: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The duty that has been carried out in full.
    pub settled: Option<Duty>,
    pub running: bool,
    /// The term whose mandate the running app is held to.
    pub leads: Option<Term>,
    /// The app has started and passes its readiness probe.
    pub ready: bool,
    /// The term in which the app died as primary, or refused to be promoted, while it stays down.
    pub fell_in: Option<Term>,
    /// How often the app or a hook has failed since the container started.
    pub failures: u32,
    /// The latest failure, until the app has run well for a while.
    pub failure: Option<String>,
    /// The kubelet has told the container to stop.
    pub terminating: bool,
}
