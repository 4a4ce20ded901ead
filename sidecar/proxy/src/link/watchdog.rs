use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::Timeouts;
use crate::transport::Reads;

/// Each end of a quiet link pings this often, which is well within the shortest `deadPeer`.
pub(super) const PING_AFTER: Duration = Duration::from_millis(750);
/// Longer than any `deadPeer`, since hyper's own limit could not follow the policy.
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// Silence is counted in steps, so that a pause of our own is not taken for it.
const STEP: Duration = Duration::from_millis(500);

/// Finds the members that have fallen silent. Clones share their limit.
///
/// Unlike the kernel's keepalive, it also finds a frozen process.
#[derive(Clone)]
pub(crate) struct Watchdog(Arc<Mutex<Duration>>);

impl Default for Watchdog {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Timeouts::default().dead_peer)))
    }
}

impl Watchdog {
    pub(crate) fn set_limit(&self, limit: Duration) {
        *self.0.lock() = limit;
    }

    /// Resolves once a connection has read nothing for as long as the limit.
    pub(super) async fn silence(self, reads: Reads) {
        let (mut heard, mut silence) = (reads.get(), Duration::ZERO);
        while silence < *self.0.lock() {
            sleep(STEP).await;
            let before = std::mem::replace(&mut heard, reads.get());
            silence = if heard == before { silence + STEP } else { Duration::ZERO };
        }
    }
}
