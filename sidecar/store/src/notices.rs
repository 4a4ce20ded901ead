use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{Event, SessionId, limits};

/// An event of one session's watches. Its first has the number 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub number: u64,
    pub event: Event,
}

/// The latest events of all sessions' watches. Every member has the same, so a client can pick up
/// through any of them where it left off.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Notices {
    /// For each session, how many events were dropped, and those that follow.
    backlogs: BTreeMap<SessionId, (u64, VecDeque<Event>)>,
    oldest_first: VecDeque<SessionId>,
}

impl Notices {
    pub(crate) fn push(&mut self, session: SessionId, event: Event) {
        if self.oldest_first.len() == limits::NOTICES
            && let Some(oldest) = self.oldest_first.pop_front()
            && let Some((dropped, events)) = self.backlogs.get_mut(&oldest)
        {
            events.pop_front();
            events.shrink_to(2 * events.len());
            *dropped += 1;
        }
        self.backlogs.entry(session).or_default().1.push_back(event);
        self.oldest_first.push_back(session);
    }

    pub(crate) fn forget(&mut self, session: SessionId) {
        self.backlogs.remove(&session);
    }

    /// How many events the session has had, and those after `seen` unless some are dropped.
    pub(crate) fn after(
        &self,
        session: SessionId,
        seen: u64,
    ) -> (u64, Option<impl Iterator<Item = Notice>>) {
        static NONE: (u64, VecDeque<Event>) = (0, VecDeque::new());
        let (dropped, events) = self.backlogs.get(&session).unwrap_or(&NONE);
        let total = dropped + events.len() as u64;
        let kept = (*dropped..=total).contains(&seen).then(|| {
            let unseen = events.range((seen - dropped) as usize..).cloned();
            (seen + 1..).zip(unseen).map(|(number, event)| Notice { number, event })
        });
        (total, kept)
    }
}
