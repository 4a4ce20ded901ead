//! Server-sent events.

use std::convert::Infallible;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures::{Stream, StreamExt, stream};
use serde_json::json;
use tokio::sync::watch;
use understudy_store::{Event, Path, SessionId, WatchKind};

use super::Rejection;
use super::input::Owner;
use crate::{Listener, Sessions};

/// Events are taken from the store this many at a time, as the client reads them.
const BATCH: usize = 256;

fn respond(batches: impl Stream<Item = Vec<sse::Event>> + Send + 'static) -> impl IntoResponse {
    Sse::new(batches.flat_map(stream::iter).map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new())
}

fn state(name: &str) -> sse::Event {
    sse::Event::default().event(name).data(json!({"event": name}).to_string())
}

fn change(id: u64, Event { kind, path, revision }: &Event) -> sse::Event {
    let name = format!("{kind:?}");
    let data = json!({"event": name, "path": &**path, "revision": revision});
    sse::Event::default().event(name).id(id.to_string()).data(data.to_string())
}

fn last_event_id(headers: &HeaderMap) -> Result<Option<u64>, Rejection> {
    let id = headers.get("last-event-id").map(|id| id.to_str().ok().and_then(|id| id.parse().ok()));
    id.map(|id| id.ok_or_else(|| Rejection::malformed("Last-Event-ID is an event's id")))
        .transpose()
}

/// Tells of each change in whether this member reaches a primary.
struct Contact {
    current: watch::Receiver<Option<bool>>,
    told: Option<bool>,
}

impl Contact {
    fn new(sessions: &Sessions) -> Self {
        Self { current: sessions.contact(), told: None }
    }

    fn news(&mut self) -> Option<sse::Event> {
        let connected = self.current.borrow_and_update().filter(|now| self.told != Some(*now))?;
        self.told = Some(connected);
        Some(state(if connected { "Connected" } else { "Disconnected" }))
    }

    async fn wait(&mut self, listener: &Listener) {
        tokio::select! {
            _ = self.current.changed() => {}
            () = listener.rung(), if self.told.is_some() => {}
        }
    }
}

struct SessionFeed {
    sessions: Sessions,
    session: SessionId,
    listener: Listener,
    contact: Contact,
    seen: u64,
}

impl SessionFeed {
    async fn next(mut self) -> (Vec<sse::Event>, Option<Self>) {
        loop {
            match self.poll() {
                None => return (vec![state("Expired")], None),
                Some(events) if events.is_empty() => self.contact.wait(&self.listener).await,
                Some(events) => return (events, Some(self)),
            }
        }
    }

    /// `None` once the session has ended.
    fn poll(&mut self) -> Option<Vec<sse::Event>> {
        let store = self.sessions.store();
        store.session(self.session).ok()?;
        let mut events = Vec::from_iter(self.contact.news());
        match store.notices(self.session, self.seen) {
            _ if self.contact.told.is_none() => {}
            (_, Some(notices)) => {
                for notice in notices.take(BATCH) {
                    events.push(change(notice.number, &notice.event));
                    self.seen = notice.number;
                }
            }
            // The client has been further than this member, which cannot catch up just now.
            (total, None) if total < self.seen && self.contact.told == Some(false) => {}
            (total, None) => {
                events.push(state("Missed").id(total.to_string()));
                self.seen = total;
            }
        }
        Some(events)
    }
}

pub(super) async fn of_session(
    State(sessions): State<Sessions>,
    Owner(session): Owner,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Rejection> {
    let seen = last_event_id(&headers)?.unwrap_or(0);
    if sessions.try_sync().await {
        sessions.store().session(session)?;
    }
    let (listener, contact) = (sessions.listen(Some(session)), Contact::new(&sessions));
    let feed = SessionFeed { sessions, session, listener, contact, seen };
    Ok(respond(stream::unfold(Some(feed), async |feed| Some(feed?.next().await))))
}

struct KeyFeed {
    listener: Listener,
    contact: Contact,
    once: bool,
}

impl KeyFeed {
    async fn next(mut self) -> (Vec<sse::Event>, Option<Self>) {
        loop {
            let mut events = Vec::from_iter(self.contact.news());
            if self.contact.told.is_some() {
                let Ok(changes) = self.listener.take() else {
                    return (vec![state("Missed")], None);
                };
                events.extend(changes.iter().map(|event| change(event.revision, event)));
                if self.once && !changes.is_empty() {
                    return (events, None);
                }
            }
            if !events.is_empty() {
                return (events, Some(self));
            }
            self.contact.wait(&self.listener).await;
        }
    }
}

/// A watch with no session, which lasts as long as the response and so cannot be resumed.
pub(super) fn of_key(
    sessions: &Sessions,
    path: Path,
    kind: WatchKind,
    headers: &HeaderMap,
) -> Result<impl IntoResponse + use<>, Rejection> {
    let missed = Vec::from_iter(last_event_id(headers)?.map(|_| state("Missed")));
    let listener = sessions.listen(None);
    listener.watch(&sessions.store(), path, kind)?;
    let once = matches!(kind, WatchKind::Value | WatchKind::Children);
    let feed = KeyFeed { listener, contact: Contact::new(sessions), once };
    let live = stream::unfold(Some(feed), async |feed| Some(feed?.next().await));
    Ok(respond(stream::iter([missed]).chain(live)))
}
