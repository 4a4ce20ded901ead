use std::time::Duration;

use tokio::time::timeout;
use understudy_store::{Command, Error, Path, Place, Reply, Revision, SessionId, WatchKind};

use crate::{Sessions, Trouble};

impl Sessions {
    /// Waits for a lock and returns its fencing token, or leaves the queue after `wait`.
    ///
    /// If this is dropped or fails, the session keeps its place, and a later call takes it up.
    pub async fn lock(
        &self,
        session: SessionId,
        lock: Path,
        wait: Duration,
    ) -> Result<Option<Revision>, Trouble> {
        let token = |reply| match reply {
            Reply::Queued(Place { token, behind: None, .. }) => Some(token),
            _ => None,
        };
        if let Some(token) = token(self.execute(Command::Lock(session, lock.clone())).await?) {
            return Ok(Some(token));
        }
        timeout(wait, self.reach_front(session, &lock)).await.unwrap_or(Ok(()))?;
        // This member's copy may be stale, so the log has the last word either way.
        self.execute(Command::StopWaiting(session, lock)).await.map(token)
    }

    async fn reach_front(&self, session: SessionId, lock: &Path) -> Result<(), Error> {
        loop {
            let listener = self.listen(Some(session));
            {
                let store = self.store();
                let Place { key, behind: Some(behind), .. } = store.place(session, lock)? else {
                    return Ok(());
                };
                listener.watch(&store, behind, WatchKind::Value)?;
                listener.watch(&store, key, WatchKind::Value)?;
            }
            listener.rung().await;
        }
    }
}
