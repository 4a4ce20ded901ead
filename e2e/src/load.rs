//! Steady writes to the specimen, as its clients see them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::task::JoinSet;
use understudy_core::Instant;

use crate::http::Client;
use crate::millis;

/// However long a test takes, no client sends more.
const MAX_REQUESTS: u32 = 500_000;
const PAUSE: Duration = millis(10);

pub struct Load {
    stop: Arc<AtomicBool>,
    clients: JoinSet<Outcome>,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// When each confirmed write came back, its id, and the pod that took it.
    pub confirmed: Vec<(Instant, String, String)>,
    pub failures: Vec<(Instant, String)>,
    pub slowest: Duration,
}

impl Load {
    /// One client for each path. Every other one keeps its connection alive.
    pub fn start(to: SocketAddr, paths: &[&str], timeout: Duration) -> Self {
        let (stop, run) = (Arc::new(AtomicBool::new(false)), rand::random::<u32>());
        let clients = paths.iter().enumerate().map(|(number, path)| {
            let (stop, path, kept) = (stop.clone(), path.to_string(), Client::new(timeout));
            async move {
                let mut outcome = Outcome::default();
                for count in (0..MAX_REQUESTS).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    let client = if number % 2 == 0 { kept.clone() } else { Client::new(timeout) };
                    let (id, sent) = (format!("{run:x}-{number}-{count}"), Instant::now());
                    match client.send("POST", to, &path, &id).await {
                        Ok(pod) => outcome.confirmed.push((Instant::now(), id, pod)),
                        Err(error) => outcome.failures.push((Instant::now(), format!("{error:#}"))),
                    }
                    outcome.slowest = outcome.slowest.max(Instant::now() - sent);
                    tokio::time::sleep(PAUSE).await;
                }
                outcome
            }
        });
        Self { clients: clients.collect(), stop }
    }

    pub async fn stop(self) -> Outcome {
        self.stop.store(true, Ordering::Relaxed);
        let mut all = Outcome::default();
        for outcome in self.clients.join_all().await {
            all.confirmed.extend(outcome.confirmed);
            all.failures.extend(outcome.failures);
            all.slowest = all.slowest.max(outcome.slowest);
        }
        all.confirmed.sort();
        all.failures.sort();
        all
    }
}
