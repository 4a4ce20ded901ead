//! Watches that belong to one connection to this member, and end with it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tokio::sync::Notify;
use understudy_store::{
    Effect, Error, Event, Identity, Path, Permission, SessionId, Store, WatchKind, Watches,
};

use crate::Sessions;

/// A listener with this many events untaken is cut off, so that it holds up nobody.
const MAX_QUEUED: usize = 16_384;

/// The listener has missed events: it was too slow, or this member skipped ahead to a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the watcher fell too far behind")]
pub struct CutOff;

struct Slot {
    bell: Arc<Notify>,
    events: Result<Vec<Event>, CutOff>,
    identities: Vec<Identity>,
}

#[derive(Default)]
pub(crate) struct Listeners {
    slots: HashMap<u64, Slot>,
    pub(crate) watches: Watches<u64>,
    by_session: BTreeSet<(SessionId, u64)>,
    issued: u64,
}

impl Listeners {
    pub(crate) fn deliver(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Key(change) => {
                    for id in self.watches.fire(&change.event) {
                        let Some(slot) = self.slots.get_mut(&id) else { continue };
                        match &mut slot.events {
                            _ if !change.acl.permits(Permission::Read, &slot.identities) => {
                                continue;
                            }
                            Ok(events) if events.len() < MAX_QUEUED => {
                                events.push(change.event.clone())
                            }
                            events => *events = Err(CutOff),
                        }
                        slot.bell.notify_one();
                    }
                }
                Effect::Attached(session) | Effect::Noticed(session) | Effect::Ended(session) => {
                    let bound = self.by_session.range((session, 0)..=(session, u64::MAX));
                    bound
                        .filter_map(|(_, id)| self.slots.get(id))
                        .for_each(|it| it.bell.notify_one());
                }
            }
        }
    }

    pub(crate) fn cut_off_all(&mut self) {
        for slot in self.slots.values_mut() {
            slot.events = Err(CutOff);
            slot.bell.notify_one();
        }
    }
}

/// Hears of changes to the keys that it watches, and to one session.
pub struct Listener {
    sessions: Sessions,
    id: u64,
    session: Option<SessionId>,
    bell: Arc<Notify>,
}

impl Sessions {
    pub fn listen(&self, session: Option<SessionId>) -> Listener {
        let mut listeners = self.0.listeners.lock();
        listeners.issued += 1;
        let (id, bell) = (listeners.issued, Arc::new(Notify::new()));
        let slot = Slot { bell: bell.clone(), events: Ok(Vec::new()), identities: Vec::new() };
        listeners.slots.insert(id, slot);
        listeners.by_session.extend(session.map(|session| (session, id)));
        Listener { sessions: self.clone(), id, session, bell }
    }
}

impl Listener {
    /// Resolves when there may be news. Safe to cancel.
    pub async fn rung(&self) {
        self.bell.notified().await;
    }

    pub fn take(&self) -> Result<Vec<Event>, CutOff> {
        let mut listeners = self.sessions.0.listeners.lock();
        let events = &mut listeners.slots.get_mut(&self.id).ok_or(CutOff)?.events;
        events.as_mut().map(std::mem::take).map_err(|cut| *cut)
    }

    /// Hears of every change after the state that `_seen` shows, which the caller holds still.
    pub fn watch(&self, _seen: &Store, path: Path, kind: WatchKind) -> Result<(), Error> {
        self.sessions.0.listeners.lock().watches.add(self.id, path, kind)
    }

    pub fn is_watching(&self, path: &str, kind: WatchKind) -> bool {
        self.sessions.0.listeners.lock().watches.has(self.id, path, kind)
    }

    /// Whether there was such a watch.
    pub fn unwatch(&self, path: &Path, kind: WatchKind) -> bool {
        self.sessions.0.listeners.lock().watches.remove(self.id, path, kind)
    }

    /// It hears only of keys that these identities may read.
    pub fn identify(&self, identities: &[Identity]) {
        if let Some(slot) = self.sessions.0.listeners.lock().slots.get_mut(&self.id) {
            slot.identities = identities.into();
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut listeners = self.sessions.0.listeners.lock();
        listeners.slots.remove(&self.id);
        listeners.watches.forget(self.id);
        self.session.map(|session| listeners.by_session.remove(&(session, self.id)));
    }
}
