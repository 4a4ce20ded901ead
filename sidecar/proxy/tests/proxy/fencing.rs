//! Nothing leaves the primary's app without the mandate and the barrier.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::{SinkExt, StreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use understudy_core::{Barrier, Commit, Instant, Term};
use understudy_proxy::Destination;

use crate::balancing::everything_to;
use crate::client::{app_of, pattern, post, read_head};
use crate::group::{Group, Options, soon, stays_pending, until};

#[derive(Clone, Copy, Default, PartialEq)]
enum Changes {
    #[default]
    Committed,
    Pending,
    Lost,
}

#[derive(Default)]
struct Log {
    changes: watch::Sender<Changes>,
    asked: AtomicUsize,
    paced_bytes: AtomicUsize,
}

impl Barrier for Log {
    fn pending(&self, _: Term) -> Option<Commit> {
        self.asked.fetch_add(1, Relaxed);
        let mut changes = self.changes.subscribe();
        (*self.changes.borrow() != Changes::Committed).then(|| -> Commit {
            Box::pin(async move {
                let outcome = *changes.wait_for(|changes| *changes != Changes::Pending).await?;
                if outcome == Changes::Lost { Err("lost".into()) } else { Ok(()) }
            })
        })
    }

    fn pace(&self, term: Term, bytes: usize) -> Option<Commit> {
        self.paced_bytes.fetch_add(bytes, Relaxed);
        self.pending(term)
    }
}

async fn group_with_log() -> (Group, Arc<Log>) {
    let log = Arc::new(Log::default());
    let options = Options { barrier: Some(log.clone()), ..Options::default() };
    (Group::start_with(2, options).await, log)
}

/// One of each way for the app's bytes to reach a client.
struct Exchanges {
    reply: JoinHandle<http::Response<bytes::Bytes>>,
    body: Incoming,
    websocket: WebSocketStream<TcpStream>,
    stream: TcpStream,
}

impl Exchanges {
    /// Opens them, calls `block`, makes the app answer on each, and sees that nothing gets out.
    async fn blocked(group: &Group, entry: usize, block: impl FnOnce()) -> Self {
        let (entry, app) = (&group[entry], &group[0].app);
        let mut all = Self {
            body: entry.watch("/pieces").await,
            websocket: entry.websocket().await,
            stream: entry.stream().await.0,
            reply: entry.send(post("/wait", "")),
        };
        until(|| app.seen().len() == 3).await;
        block();
        app.proceed(2);
        all.websocket.send(Message::text("x")).await.unwrap();
        all.stream.write_u8(7).await.unwrap();
        tokio::join!(
            stays_pending(&mut all.reply),
            stays_pending(all.body.frame()),
            stays_pending(all.websocket.next()),
            stays_pending(all.stream.read_u8()),
        );
        all
    }

    async fn succeed(mut self) {
        assert_eq!(app_of(&self.reply.await.unwrap()), 0);
        assert!(soon(self.body.frame()).await.unwrap().unwrap().is_data());
        assert_eq!(soon(self.websocket.next()).await.unwrap().unwrap(), Message::text("x"));
        assert_eq!(soon(self.stream.read_u8()).await.unwrap(), 7);
    }

    async fn fail(mut self) {
        assert_eq!(self.reply.await.unwrap().status(), 502);
        soon(self.body.frame()).await.unwrap().unwrap_err();
        soon(self.websocket.next()).await.unwrap().unwrap_err();
        soon(self.stream.read(&mut [0])).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_lapsed_mandate_stops_everything_until_the_same_term_is_confirmed() {
    for entry in [0, 1] {
        let group = Group::start(2).await;
        let lapse = || group[0].mandate.set(group.term, Instant::now());
        let exchanges = Exchanges::blocked(&group, entry, lapse).await;
        let new = group[entry].send(post("/", "x"));
        group[entry].holds(1).await;
        assert_eq!(group.deliveries(), [3, 0]);

        group[0].mandate.set(group.term, Instant::NEVER);
        exchanges.succeed().await;
        assert_eq!(app_of(&new.await.unwrap()), 0);
    }
}

#[tokio::test]
async fn a_deposed_primary_acknowledges_nothing_even_if_it_leads_again() {
    for (entry, successor) in [(0, 1), (1, 1), (1, 0)] {
        let mut group = Group::start(2).await;
        let lapse = || group[0].mandate.set(group.term, Instant::now());
        let exchanges = Exchanges::blocked(&group, entry, lapse).await;
        group.elect(successor);
        exchanges.fail().await;
        until(|| group[0].app.connections() == 0).await;
    }
}

#[tokio::test]
async fn replies_wait_for_the_commit_and_become_errors_if_it_fails() {
    for (entry, outcome) in [0, 1].into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let (group, log) = group_with_log().await;
        let change = || _ = log.changes.send_replace(Changes::Pending);
        let exchanges = Exchanges::blocked(&group, entry, change).await;
        log.changes.send_replace(if outcome { Changes::Committed } else { Changes::Lost });
        if outcome { exchanges.succeed().await } else { exchanges.fail().await }
    }
}

#[tokio::test]
async fn the_mandate_is_checked_after_the_commit() {
    let (group, log) = group_with_log().await;
    let change = || _ = log.changes.send_replace(Changes::Pending);
    let mut exchanges = Exchanges::blocked(&group, 0, change).await;
    group[0].mandate.set(group.term, Instant::now());
    log.changes.send_replace(Changes::Committed);
    stays_pending(&mut exchanges.reply).await;
    group[0].proxy.close();
    exchanges.fail().await;
}

#[tokio::test]
async fn a_reply_that_comes_in_one_piece_waits_for_one_commit() {
    let (group, log) = group_with_log().await;
    assert_eq!(group[0].call(post("/", "small")).await.body(), "small");
    assert_eq!(log.asked.load(Relaxed), 1);
}

#[tokio::test]
async fn a_promoted_worker_ends_its_streams_and_holds_its_replies_like_any_primary() {
    let (mut group, log) = group_with_log().await;
    group[1].proxy.set_worker_ready(true);
    group.set_policy(&everything_to(Destination::Workers));
    let (mut stream, app) = group[1].stream().await;
    let mut reply = group[1].send(post("/wait", "x"));
    until(|| app == 1 && group.deliveries() == [0, 1]).await;

    group.elect(1);
    soon(stream.read_u8()).await.unwrap_err();
    group.open(1);
    log.changes.send_replace(Changes::Pending);
    group[1].app.proceed(1);
    stays_pending(&mut reply).await;
    log.changes.send_replace(Changes::Committed);
    assert_eq!(app_of(&reply.await.unwrap()), 1);
}

#[tokio::test]
async fn an_upload_goes_at_the_barriers_pace_and_small_bodies_and_conversations_do_not() {
    const LARGE: usize = 3 << 20;
    for entry in [0, 1] {
        let (group, log) = group_with_log().await;
        group[entry].call(post("/", pattern(1 << 20))).await;
        let head = format!(
            "POST /echo HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {LARGE}\r\n\r\n"
        );
        let mut answered = group[entry].say(&head).await;
        read_head(&mut answered).await;
        let ((mut from, mut to), body, mut echo) = (answered.split(), pattern(LARGE), Vec::new());
        tokio::try_join!(to.write_all(&body), from.read_to_end(&mut echo)).unwrap();
        assert!(echo.len() >= LARGE);
        let (mut stream, _) = group[entry].stream().await;
        for _ in 0..LARGE / 4096 {
            stream.write_all(&[0; 4096]).await.unwrap();
            stream.read_exact(&mut [0; 4096]).await.unwrap();
        }
        assert_eq!(log.paced_bytes.load(Relaxed), 0);

        log.changes.send_replace(Changes::Pending);
        let mut upload = group[entry].send(post("/", pattern(LARGE)));
        until(|| log.paced_bytes.load(Relaxed) > 0).await;
        stays_pending(&mut upload).await;
        assert!(log.paced_bytes.load(Relaxed) < 1 << 20);
        log.changes.send_replace(Changes::Committed);
        assert_eq!(upload.await.unwrap().body(), &pattern(LARGE));
    }
}
