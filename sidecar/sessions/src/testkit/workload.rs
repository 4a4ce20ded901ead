use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Answer, Client, History, Step};

const KEYS: u64 = 4;
const PATIENCE: Duration = Duration::from_millis(1500);
const PAUSE: Duration = Duration::from_millis(5);

/// Clients that write, swap, read and lock through every member, whatever befalls the group.
pub struct Workload {
    shared: Arc<Shared>,
    clients: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    members: Mutex<Vec<Client>>,
    history: History,
    values: AtomicU64,
    stopping: AtomicBool,
}

impl Workload {
    pub async fn start(members: Vec<Client>) -> Self {
        let shared = Arc::new(Shared { members: members.clone().into(), ..Shared::default() });
        let mut clients = JoinSet::new();
        for member in members {
            let session = member.open("60s").await;
            clients.spawn(shared.clone().use_keys());
            clients.spawn(shared.clone().use_lock(session));
        }
        Self { shared, clients }
    }

    /// For members that have moved to other addresses.
    pub fn redirect(&self, members: Vec<Client>) {
        *self.shared.members.lock() = members;
    }

    /// Waits until more writes and more locks have been confirmed.
    pub async fn advances(&self) {
        let history = &self.shared.history;
        let counts = || {
            let puts = history.confirmed(|step| matches!(step, Step::Put(_)));
            (puts, history.confirmed(|step| matches!(step, Step::Acquire { .. })))
        };
        let before = counts();
        let advanced = || counts().0 > before.0 + 5 && counts().1 > before.1 + 2;
        understudy_log::testkit::eventually("the workload advances", advanced).await;
    }

    /// Reads every key once more, checks the history and returns how many steps were confirmed.
    pub async fn finish(self) -> usize {
        self.shared.stopping.store(true, SeqCst);
        self.clients.join_all().await;
        for key in 0..KEYS {
            while self.shared.read(&format!("/v1/keys/load/{key}")).await.is_none() {}
        }
        if let Some(violation) = self.shared.history.violation() {
            panic!("{violation}");
        }
        self.shared.history.confirmed(|_| true)
    }
}

impl Shared {
    async fn use_keys(self: Arc<Self>) {
        while !self.stopping.load(SeqCst) {
            let key = format!("/v1/keys/load/{}", rand::random_range(0..KEYS));
            let Some((from, tag)) = self.read(&key).await else { continue };
            let condition = match (rand::random(), tag) {
                (true, _) => None,
                (false, Some(tag)) => Some(("if-match", tag)),
                (false, None) => Some(("if-none-match", "*".into())),
            };
            let (to, began) = (self.values.fetch_add(1, SeqCst), self.history.now());
            let answer = self.call(&format!("PUT {key}"), &to.to_string(), condition.clone()).await;
            let swapped = match answer {
                Some(answer) if answer.json()["error"] == "Unavailable" => continue,
                Some(answer) if answer.status == 412 => Some(false),
                Some(answer) if answer.status < 300 => Some(true),
                Some(answer) => Some(answer.is(503)).and(None),
                None => None,
            };
            let step = condition.map_or(Step::Put(to), |_| Step::Swap { from, to, swapped });
            self.history.record(&key, began, step, swapped.is_some());
        }
    }

    /// The value and its ETag, unless the answer may be stale.
    async fn read(&self, key: &str) -> Option<(Option<u64>, Option<String>)> {
        let began = self.history.now();
        let answer = self.call(&format!("GET {key}"), "", None).await;
        let answer = answer.filter(|answer| answer.header("understudy-stale").is_none())?;
        let tag = answer.header("etag").map(String::from);
        let value = (answer.status != 404).then(|| answer.is(200).text.parse().unwrap());
        self.history.record(key, began, Step::Read(value), true);
        Some((value, tag))
    }

    async fn use_lock(self: Arc<Self>, session: String) {
        let lock = format!("/v1/locks/load?session={session}");
        let mut began = self.history.now();
        while !self.stopping.load(SeqCst) {
            self.call(&format!("PUT /v1/sessions/{session}"), "", None).await;
            let answer = self.call(&format!("POST {lock}&wait=200ms"), "", None).await;
            assert!(answer.iter().all(|it| it.status != 410), "a live session has expired");
            let Some(token) = answer.and_then(|answer| answer.json()["token"].as_u64()) else {
                continue;
            };
            self.history.record("lock", began, Step::Acquire { token }, true);

            let (release, releasing) = (format!("DELETE {lock}&token={token}"), self.history.now());
            while self.call(&release, "", None).await.is_none_or(|answer| answer.status == 503) {}
            self.history.record("lock", releasing, Step::Release { token }, true);
            began = self.history.now();
        }
    }

    async fn call(
        &self,
        line: &str,
        body: &str,
        header: Option<(&'static str, String)>,
    ) -> Option<Answer> {
        sleep(PAUSE).await;
        let member = {
            let members = self.members.lock();
            members[rand::random_range(0..members.len())].clone()
        };
        let member = header.map_or(member.clone(), |(name, value)| member.with(name, value));
        timeout(PATIENCE, member.try_call(line, body)).await.ok()?.ok()
    }
}
