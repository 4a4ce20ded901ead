//! The store as the log sees it.

use std::io::{self, Read, Write};
use std::time::SystemTime;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tracing::error;
use understudy_log::{Condition, Entry, Index, Lane, Machine, Role, Source};
use understudy_store::{Proposal, SessionId, Stamp, Store};

use crate::Trouble;
use crate::sessions::Inner;

/// From a follower to the primary.
#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Propose(Bytes),
    Ping(Vec<SessionId>),
}

impl Question {
    pub(crate) fn encode(&self) -> Bytes {
        postcard::to_stdvec(self).expect("a question can always be encoded").into()
    }
}

pub(crate) fn wall_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl Inner {
    /// As primary, appends an encoded proposal after the time. If the log takes no writes just now,
    /// every sender sees its role change and sends again.
    pub(crate) fn propose(&self, proposal: &[u8]) {
        let role = *self.log.role().borrow();
        if let Role::Primary { term, open: true, .. } = role {
            let entry = [&wall_clock().to_le_bytes(), proposal].concat();
            let _ = self.log.append_now(term, Lane::Sessions, entry.into());
        }
    }

    /// `None` if the entry cannot be read.
    fn apply_entry(&self, entry: &Entry, confirmable: bool) -> Option<()> {
        let (time, proposal) = entry.data.split_first_chunk()?;
        let stamp = Stamp { term: entry.epoch.term, time: u64::from_le_bytes(*time) };
        let proposal: Proposal = postcard::from_bytes(proposal).ok()?;

        let (mut store, mut effects) = (self.store.write(), Vec::new());
        let mut outbox = self.courier.outbox.lock();
        let is_ours = proposal.origin == Some(outbox.origin());
        store.apply(stamp, proposal, &mut effects, |serial, outcome| {
            if let Some(replier) = is_ours.then(|| outbox.settle(serial)).flatten() {
                let _ = replier.send(if confirmable { Ok(outcome) } else { Err(Trouble::InDoubt) });
            }
        });
        drop(outbox);
        self.timekeeper.observe(&store, &effects);
        self.listeners.lock().deliver(effects);
        Some(())
    }
}

impl Machine for Inner {
    fn apply(&self, entries: Vec<Entry>) -> BoxFuture<'_, ()> {
        let confirmable = !self.log.is_short();
        async move {
            for entry in entries {
                if self.apply_entry(&entry, confirmable).is_none() {
                    error!(entry.index, "an entry is from a newer version; upgrade this member");
                    self.log
                        .report(Lane::Sessions, Condition { impaired: true, ..Default::default() });
                    // Skipping it would leave this member with other keys than the rest.
                    return std::future::pending().await;
                }
            }
        }
        .boxed()
    }

    fn save(&self, out: &mut dyn Write) -> io::Result<()> {
        self.store.read().save(out)
    }

    fn restore(&self, state: Option<&mut dyn Read>, _: Index, _: Source) -> io::Result<()> {
        let mut loaded = state.map(Store::load).transpose()?.unwrap_or_default();
        let origin = self.courier.outbox.lock().origin();
        self.courier.abandon(loaded.next_serial(origin));
        let mut store = self.store.write();
        std::mem::swap(&mut *store, &mut loaded);
        self.listeners.lock().cut_off_all();
        // The old store is freed only after this, since that takes a while.
        drop(store);
        Ok(())
    }

    fn answer(&self, question: Bytes) -> Option<Bytes> {
        match postcard::from_bytes(&question).ok()? {
            Question::Propose(proposal) => {
                self.propose(&proposal);
                None
            }
            Question::Ping(sessions) => {
                postcard::to_stdvec(&self.hear(&sessions)).ok().map(Into::into)
            }
        }
    }

    fn answered(&self, answer: Bytes) {
        self.pulse.answered(postcard::from_bytes(&answer).unwrap_or(None));
    }
}
