use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use understudy_core::{Backoff, View};

use super::rejection::Rejection;
use crate::balance::Share;
use crate::proxy::Shared;

const POLL: Backoff = Backoff::doubling(Duration::from_millis(1), Duration::from_millis(8));
/// Added to the pause for each held request, which keeps all of them to 2,000 polls a second.
const POLL_PER_HELD: Duration = Duration::from_micros(500);

/// One request's wait for a serving primary.
pub(super) struct Hold {
    deadline: Instant,
    polls: u32,
    _counted: Share,
}

impl Hold {
    pub(super) fn begin(shared: &Shared, limit: Duration) -> Result<Self, Rejection> {
        let counted = shared.held.admit(shared.limits.held).ok_or(Rejection::TooManyHeld)?;
        Ok(Self { deadline: Instant::now() + limit, polls: 0, _counted: counted })
    }

    /// Waits until it is worth looking again: for a new view, or for the primary to have opened.
    pub(super) async fn pause(
        &mut self,
        shared: &Shared,
        views: &mut watch::Receiver<View>,
    ) -> Result<(), Rejection> {
        let crowd = POLL_PER_HELD.mul_f64(shared.held.get() as f64 * 2.0 * rand::random::<f64>());
        let pause = sleep(POLL.delay(self.polls) + crowd);
        self.polls += 1;
        if Instant::now() >= self.deadline {
            return Err(Rejection::NoPrimary);
        }
        if self.wait(views, pause).await?.is_none() {
            self.polls = 0;
        }
        Ok(())
    }

    /// The outcome of `future`, or `None` if the view changes first.
    pub(super) async fn wait<T>(
        &self,
        views: &mut watch::Receiver<View>,
        future: impl Future<Output = T>,
    ) -> Result<Option<T>, Rejection> {
        let either = async {
            tokio::select! {
                outcome = future => Some(outcome),
                Ok(()) = views.changed() => None,
            }
        };
        timeout_at(self.deadline, either).await.map_err(|_| Rejection::NoPrimary)
    }
}
