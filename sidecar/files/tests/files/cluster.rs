use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{Request, Response};
use bytes::Bytes;
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use prometheus_client::registry::Registry;
use rand::{Rng, SeedableRng};
use tokio::sync::watch;
use tower::ServiceExt;
use understudy_core::Term;
use understudy_files::{App, Config, Delays, Files, Frozen, Replicated, Setup};
use understudy_log::Lane;
use understudy_log::testkit::Group;
pub(crate) use understudy_log::testkit::eventually;

/// So long that nothing is ever due during a test.
pub(crate) const NEVER: Duration = Duration::from_secs(3600);
pub(crate) const BRIEF: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct FakeApp {
    pub(crate) notices: AtomicU32,
    /// A writer that takes this for each write can be frozen.
    pub(crate) running: Arc<tokio::sync::Mutex<()>>,
}

impl App for FakeApp {
    fn files_changed(&self) -> BoxFuture<'_, ()> {
        self.notices.fetch_add(1, Ordering::Relaxed);
        Box::pin(async {})
    }

    fn freeze(&self) -> BoxFuture<'_, Option<Frozen>> {
        Box::pin(async { Some(Box::new(self.running.clone().lock_owned().await) as Frozen) })
    }
}

/// Every member replicates `/data`, which is the root of its volume.
pub(crate) struct Cluster {
    pub(crate) group: Group,
    pub(crate) app: Arc<FakeApp>,
    pub(crate) delays: Delays,
    pub(crate) exclude: Vec<String>,
    pub(crate) hot: bool,
    pub(crate) max_watches: usize,
    pub(crate) term: Term,
    /// How often the nodes have lost power.
    pub(crate) boots: u32,
    members: BTreeMap<usize, (Files, watch::Sender<Config>)>,
}

impl Cluster {
    pub(crate) fn new(size: usize, delay: Duration) -> Self {
        let _ = tracing_subscriber::fmt()
            .with_test_writer()
            .with_max_level(tracing::Level::DEBUG)
            .try_init();
        let cluster = Self {
            group: Group::new(size),
            app: Arc::default(),
            delays: Delays { retrieval: delay, max: NEVER },
            exclude: Vec::new(),
            hot: false,
            max_watches: usize::MAX,
            term: Term::default(),
            boots: 0,
            members: BTreeMap::new(),
        };
        (0..size).for_each(|member| fs::create_dir_all(cluster.path(member, "")).unwrap());
        cluster
    }

    /// Member 0 leads, and all are in sync.
    pub(crate) async fn running(size: usize, delay: Duration) -> Self {
        Self::new(size, delay).start(size).await
    }

    pub(crate) async fn start(mut self, count: usize) -> Self {
        for member in 0..count {
            self.boot(member).await;
        }
        self.elect(0).await;
        self.group.in_sync(count).await;
        self
    }

    pub(crate) fn path(&self, member: usize, name: impl AsRef<Path>) -> PathBuf {
        self.group.dir(member).join("volume").join(name)
    }

    pub(crate) fn write(&self, member: usize, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path(member, name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub(crate) fn read(&self, member: usize, name: &str) -> Option<String> {
        fs::read_to_string(self.path(member, name)).ok()
    }

    pub(crate) async fn boot(&mut self, member: usize) {
        self.crash(member).await;
        let data = Replicated {
            path: "/data".into(),
            volume: self.path(member, ""),
            inside: PathBuf::new(),
            delays: self.delays,
            exclude: self.exclude.clone(),
        };
        let config = watch::Sender::new(Config { paths: vec![data], hot: self.hot });
        let (app, max_watches, opened) = (self.app.clone(), self.max_watches, Mutex::new(None));
        let boot = self.boots.to_string();
        let build = async |seat: understudy_log::testkit::Seat| {
            let (directory, config) = (seat.dir.join("files"), config.subscribe());
            let (log, network, view) = (seat.log, seat.network, seat.view);
            let files = Files::open(Setup {
                config,
                directory,
                log,
                network,
                view,
                app,
                boot,
                max_watches,
            });
            let files = files.await.unwrap();
            vec![(Lane::Files, opened.lock().unwrap().insert(files).machine())]
        };
        self.group.boot(member, build).await;
        self.members.insert(member, (opened.into_inner().unwrap().unwrap(), config));
    }

    pub(crate) async fn crash(&mut self, member: usize) {
        self.group.stop(member).await;
        if let Some((files, _)) = self.members.remove(&member) {
            files.stop().await;
        }
    }

    pub(crate) async fn try_elect(&mut self, member: usize) -> Result<(), understudy_files::Error> {
        self.term = self.group.elect(member);
        self.group.log(member).take_office(self.term).await.unwrap();
        self.files(member).take_office(self.term).await
    }

    pub(crate) async fn elect(&mut self, member: usize) {
        self.try_elect(member).await.unwrap();
    }

    pub(crate) fn files(&self, member: usize) -> &Files {
        &self.members[&member].0
    }

    pub(crate) fn reconfigure(&self, change: impl Fn(&mut Config)) {
        self.members.values().for_each(|(_, config)| config.send_modify(&change));
    }

    /// Does what the proxy does before it passes on a reply.
    pub(crate) async fn reply(&self) {
        let barrier = self.files(self.group.primary().unwrap()).barrier();
        if let Some(commit) = barrier.pending(self.term) {
            commit.await.unwrap();
        }
    }

    pub(crate) async fn converge(&self, replica: usize) {
        let (primary, started) = (self.group.primary().unwrap(), Instant::now());
        while tree(&self.path(primary, "")) != tree(&self.path(replica, "")) {
            if started.elapsed() > Duration::from_secs(20) {
                let (ours, theirs) = (tree(&self.path(primary, "")), tree(&self.path(replica, "")));
                let differing =
                    ours.keys().chain(theirs.keys()).filter(|it| ours.get(*it) != theirs.get(*it));
                let differences: Vec<_> =
                    differing.map(|it| (it, ours.get(it), theirs.get(it))).take(5).collect();
                panic!("member {replica} differs from its primary: {differences:#?}");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub(crate) fn metric(&self, member: usize, name: &str) -> u64 {
        let (mut registry, mut text) = (Registry::default(), String::new());
        self.files(member).register_metrics(&mut registry);
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        let value =
            text.lines().find_map(|line| line.strip_prefix(&format!("files_{name}_total ")));
        value.unwrap().parse().unwrap()
    }

    /// Waits for a problem, and returns its message.
    pub(crate) async fn problem(&self, member: usize, reason: &str) -> String {
        let problems = self.files(member).problems();
        let find =
            || problems.borrow().iter().find(|it| it.reason == reason).map(|it| it.message.clone());
        eventually(reason, || find().is_some()).await;
        find().unwrap()
    }

    /// The contents of what a member has set aside, by path within `/data`.
    pub(crate) fn set_aside(&self, member: usize) -> Vec<(String, String)> {
        let batches = fs::read_dir(self.path(member, ".understudy/aside")).into_iter().flatten();
        let mut files = Vec::new();
        for top in batches.map(|batch| batch.unwrap().path().join("data")) {
            for path in tree(&top).into_keys().filter(|path| top.join(path).is_file()) {
                let content = String::from_utf8_lossy(&fs::read(top.join(&path)).unwrap()).into();
                files.push((path.display().to_string(), content));
            }
        }
        files.sort();
        files
    }

    pub(crate) async fn call(
        &self,
        member: usize,
        request: axum::http::request::Builder,
    ) -> Response<Bytes> {
        let response = self.files(member).api().oneshot(request.body(Body::empty()).unwrap());
        let (head, body) = response.await.unwrap().into_parts();
        Response::from_parts(head, body.collect().await.unwrap().to_bytes())
    }

    pub(crate) async fn get(&self, member: usize, uri: &str) -> Response<Bytes> {
        self.call(member, Request::get(uri)).await
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // The request is sent at once; only waiting for it is left out.
        for (files, _) in self.members.values() {
            futures::FutureExt::now_or_never(files.stop());
        }
    }
}

/// Everything that is replicated of each path. Files that change meanwhile are left out.
pub(crate) fn tree(top: &Path) -> BTreeMap<PathBuf, String> {
    let (mut tree, mut directories) = (BTreeMap::new(), vec![top.to_owned()]);
    while let Some(directory) = directories.pop() {
        for path in fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path()) {
            let Ok(meta) = fs::symlink_metadata(&path) else { continue };
            let content = if path.ends_with(".understudy") {
                continue;
            } else if meta.is_dir() {
                directories.push(path.clone());
                String::new()
            } else if meta.is_symlink() {
                format!("{:?}", fs::read_link(&path).ok())
            } else {
                let hash = twox_hash::XxHash3_128::oneshot(&fs::read(&path).unwrap_or_default());
                format!("{} bytes, {} links, {hash:x}", meta.len(), meta.nlink())
            };
            let (owner, time) = ((meta.uid(), meta.gid()), (meta.mtime(), meta.mtime_nsec()));
            let description = format!("{:o} {owner:?} {time:?} {content}", meta.mode());
            tree.insert(path.strip_prefix(top).unwrap().to_owned(), description);
        }
    }
    tree
}

pub(crate) fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut block = vec![0; length.min(65_521)];
    rand::rngs::SmallRng::seed_from_u64(seed).fill_bytes(&mut block);
    let mut noise = block.repeat(length / block.len().max(1) + 1);
    noise.truncate(length);
    noise
}

pub(crate) fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> [(String, String); N] {
    pairs.map(|(path, content)| (path.into(), content.into()))
}
