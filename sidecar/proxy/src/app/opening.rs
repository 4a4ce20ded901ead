use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use understudy_core::{Barrier, Commit, Mandate, Term};

use super::pool::Pool;
use crate::Port;
use crate::balance::Share;
use crate::sockets::Sockets;
use crate::transport::Scope;

/// How long a drain waits for streams to end in good order. A client that does not read its stream
/// must not hold up everyone else's requests.
const STREAM_GRACE: Duration = Duration::from_millis(50);

/// What makes an opening the primary's.
#[derive(Clone)]
pub(super) struct Office {
    pub term: Term,
    pub mandate: Mandate,
    pub barrier: Option<Arc<dyn Barrier>>,
}

/// One unbroken spell in which the app takes traffic, as primary or as worker.
pub(super) struct Opening {
    office: OnceLock<Office>,
    /// One for each port.
    pub pools: Vec<Pool>,
    /// Asks streams to end.
    pub retiring: CancellationToken,
    /// Owns every connection to the app.
    pub scope: Scope,
    /// Whether `scope` is cancelled, without its lock.
    closed: AtomicBool,
    requests: TaskTracker,
    streams: TaskTracker,
}

/// Counts one exchange as in flight, until the app's last byte has been passed on.
pub(super) struct Ticket {
    tracked: TaskTrackerToken,
    _work: (Share, Option<Share>),
}

impl Opening {
    pub(super) fn new(
        office: Option<Office>,
        ports: &[Port],
        pod_ip: IpAddr,
        sockets: &Arc<Sockets>,
    ) -> Self {
        let scope = Scope::default();
        Self {
            office: office.map(OnceLock::from).unwrap_or_default(),
            pools: ports
                .iter()
                .map(|port| Pool::new(port, pod_ip, scope.clone(), sockets.clone()))
                .collect(),
            retiring: CancellationToken::new(),
            scope,
            closed: AtomicBool::new(false),
            requests: TaskTracker::new(),
            streams: TaskTracker::new(),
        }
    }

    /// Puts what is left of a worker's exchanges under the rules of the primary that it has become.
    pub(super) fn promote(&self, office: &Office) {
        self.office.get_or_init(|| office.clone());
    }

    pub(super) fn term(&self) -> Option<Term> {
        self.office.get().map(|office| office.term)
    }

    /// A worker always may; a primary only while it holds its mandate.
    pub(super) fn may_act(&self) -> bool {
        self.office.get().is_none_or(|office| office.mandate.holds(office.term))
    }

    pub(super) fn pending_commit(&self) -> Option<Commit> {
        let office = self.office.get()?;
        office.barrier.as_ref()?.pending(office.term)
    }

    pub(super) fn pace(&self, bytes: usize) -> Option<Commit> {
        let office = self.office.get()?;
        office.barrier.as_ref()?.pace(office.term, bytes)
    }

    pub(super) fn ticket(&self, work: Share, origins_work: Option<Share>) -> Ticket {
        Ticket { tracked: self.requests.token(), _work: (work, origins_work) }
    }

    pub(super) fn count_as_stream(&self, ticket: &mut Ticket) {
        ticket.tracked = self.streams.token();
    }

    pub(super) fn retire(&self) {
        self.retiring.cancel();
        self.requests.close();
        self.streams.close();
    }

    /// Closes a retired opening, and returns whether its requests had all finished within `limit`.
    pub(super) async fn drain(&self, limit: Duration) -> bool {
        let requests = self.scope.0.run_until_cancelled(timeout(limit, self.requests.wait()));
        let finished = matches!(requests.await, Some(Ok(()))) || self.requests.is_empty();
        let _ = timeout(STREAM_GRACE, self.streams.wait()).await;
        self.close();
        finished
    }

    pub(super) fn close(&self) {
        self.closed.store(true, Release);
        self.pools.iter().for_each(Pool::close_idle);
        self.scope.0.cancel();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    /// Returns whether it is closed now.
    pub(super) fn close_if_idle(&self) -> bool {
        if self.requests.is_empty() && self.streams.is_empty() {
            self.close();
        }
        self.is_closed()
    }
}
