//! The specimen as an app with files: it keeps what it is told under `/data`.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Load, Member, Outcome, Specimen, http, until};

/// The ways in which it stores a write.
pub const KINDS: [&str; 5] = ["wal", "rollback", "reopened", "append", "rename"];

impl Specimen {
    /// Replicates `/data`, which is a claim of each pod's own.
    pub async fn with_files(self) -> Self {
        let mounts = "[{name: shared, mountPath: /shared}, {name: state, mountPath: /data}]";
        let specimen = self.with_state_volume().await;
        specimen
            .group("{stateVolume: null, files: [{path: /data}]}")
            .container(&format!("volumeMounts: {mounts}"))
    }
}

impl Member {
    /// Where this machine finds a path of the specimen's `/data`.
    pub fn data(&self, path: &str) -> PathBuf {
        let process = self.supervisor().or_else(|| self.process("/specimen"));
        format!("/proc/{}/root/data/{path}", process.expect("the app's container runs").0).into()
    }

    /// Writes such a file as the app's user.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.data(path), content).unwrap();
        std::os::unix::fs::chown(self.data(path), Some(1000), None).unwrap();
    }

    pub fn read(&self, path: &str) -> Option<String> {
        std::fs::read_to_string(self.data(path)).ok()
    }
}

/// Two clients for each kind.
pub fn load(service: SocketAddr, timeout: Duration) -> Load {
    let paths = KINDS.map(|kind| format!("/ledger/{kind}"));
    Load::start(service, &Vec::from_iter(paths.iter().chain(&paths).map(String::as_str)), timeout)
}

/// The ids that a [`load`] had confirmed, by kind.
#[derive(Default)]
pub struct Confirmed(HashMap<&'static str, Vec<String>>);

impl Confirmed {
    pub fn add(&mut self, outcome: &Outcome) {
        let broken = outcome.failures.iter().find(|(_, failure)| failure.starts_with("500"));
        assert_eq!(broken, None, "the app itself failed to write");
        for (_, id, _) in &outcome.confirmed {
            let client: usize = id.split('-').nth(1).and_then(|it| it.parse().ok()).expect(id);
            self.0.entry(KINDS[client % KINDS.len()]).or_default().push(id.clone());
        }
    }

    pub fn count(&self, kind: &str) -> usize {
        self.0.get(kind).map_or(0, Vec::len)
    }

    /// How many of them the app no longer has. It panics if the app finds its data damaged.
    pub async fn missing(&self, service: SocketAddr, kind: &str) -> usize {
        let stored = until("the app to list what it has", async || {
            let client = http::Client::new(crate::secs(10));
            let listed = client.send("GET", service, &format!("/ledger/{kind}"), "").await;
            listed
                .inspect_err(|error| assert!(!error.to_string().starts_with("500"), "{error}"))
                .ok()
        });
        let stored = stored.await;
        let stored: HashSet<_> = stored.lines().collect();
        self.0.get(kind).into_iter().flatten().filter(|id| !stored.contains(id.as_str())).count()
    }
}
