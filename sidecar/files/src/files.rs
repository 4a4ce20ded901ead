use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;

use prometheus_client::registry::Registry;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::{oneshot, watch};
use tracing::warn;
use understudy_core::{Barrier, Problem, Term, View};
use understudy_log::{Log, Machine};
use understudy_peer::{Listener, Network, Service};

use crate::engine::Engine;
use crate::error::Result;
use crate::gate::{Gate, Replies};
use crate::machine::FilesMachine;
use crate::path::FilePath;
use crate::shared::Shared;
use crate::store::Store;
use crate::tree::Tree;
use crate::watcher::Watcher;
use crate::{App, Config, Error, api, transfer};

/// What a member's file replication is made from.
pub struct Setup {
    pub config: watch::Receiver<Config>,
    /// For the index. It must last as long as the member's log does.
    pub directory: PathBuf,
    pub log: Log,
    pub network: Network,
    pub view: watch::Receiver<View>,
    pub app: Arc<dyn App>,
    /// Differs after each boot of the node, which may have lost what was not synced.
    pub boot: String,
    /// Directories past this many are scanned instead of watched, as are those past the node's limit.
    pub max_watches: usize,
}

/// One member's file replication. Clones share it.
#[derive(Clone)]
pub struct Files {
    shared: Arc<Shared>,
    /// Closes when both threads have ended.
    ended: watch::Receiver<()>,
}

impl Files {
    /// Recovers from any crash. A member with no history also hashes the files that it has.
    pub async fn open(setup: Setup) -> Result<Self> {
        let (opened, outcome) = oneshot::channel();
        let (alive, ended) = watch::channel(());
        thread::Builder::new().name("files".into()).spawn(move || {
            let _alive = alive;
            match start(setup) {
                Ok((engine, run)) => {
                    if opened.send(Ok(engine.store.shared.clone())).is_ok() {
                        run(engine);
                    }
                }
                Err(error) => drop(opened.send(Err(error))),
            }
        })?;
        Ok(Self { shared: outcome.await.map_err(|_| Error::closing())??, ended })
    }

    /// For the log's lane of files.
    pub fn machine(&self) -> Arc<dyn Machine> {
        Arc::new(FilesMachine(self.shared.clone()))
    }

    /// Holds replies, for `acknowledge: Replicated`.
    pub fn barrier(&self) -> Arc<dyn Barrier> {
        Arc::new(Replies(self.shared.clone()))
    }

    /// `/v1/objects`, `/v1/flush` and `/v1/files`.
    pub fn api(&self) -> axum::Router {
        api::router(self.shared.clone())
    }

    pub fn problems(&self) -> watch::Receiver<Vec<Problem>> {
        self.shared.problems.subscribe()
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        self.shared.metrics.register(registry);
    }

    /// Publishes every staged file, and starts to replicate. Call it after the log has taken office
    /// and before the app does. After an error this member must give up the role.
    pub async fn take_office(&self, term: Term) -> Result {
        self.shared.call(move |engine| engine.take_office(term)).await
    }

    /// Puts every change into the log. Call it after the app has stopped, and before the log hands over.
    pub async fn hand_over(&self, term: Term) -> Result {
        let flushed = self.shared.call(move |engine| {
            let (primary, store) = engine.as_primary()?;
            if primary.term() == term {
                primary.flush(store, &FilePath::default())
            } else {
                Err(Error::Deposed)
            }
        });
        flushed.await.map(drop)
    }

    /// Makes the index durable, which saves the next start some work.
    pub async fn checkpoint(&self) -> Result {
        self.shared.call(Engine::checkpoint).await
    }

    /// Stops as a crash would, and returns once nothing more is written. Stop the log first.
    pub async fn stop(&self) {
        self.shared.send(|engine| engine.stopping = true);
        let _ = self.ended.clone().changed().await;
    }
}

/// Returns the engine, and what runs it.
fn start(setup: Setup) -> Result<(Engine, impl FnOnce(Engine))> {
    let Setup { mut config, directory, log, network, view, app, boot, max_watches } = setup;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { network.listen(Service::FILES) })?;
    let tree = Arc::new(Tree::open(&config.borrow_and_update())?);
    let watcher = Watcher::new(max_watches);
    let (jobs, inbox) = mpsc::channel();
    let shared = Arc::new(Shared {
        log,
        network,
        view,
        app,
        boot,
        frozen: Default::default(),
        directory,
        tree: tree.into(),
        runtime: runtime.handle().clone(),
        jobs,
        bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        gate: Gate::new(watcher.queue.clone()),
        courier: Default::default(),
        need: Default::default(),
        applying: Default::default(),
        published: Default::default(),
        fitness: Default::default(),
        report: Default::default(),
        problems: Default::default(),
        metrics: Default::default(),
    });
    let mut engine = Engine::new(Store::open(shared.clone(), watcher)?);

    let (stop, stopped) = oneshot::channel::<()>();
    let transfers = thread::Builder::new().name("transfers".into()).spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                _ = stopped => {}
                () = serve(shared, listener, config) => {}
            }
        });
    })?;
    engine.start()?;
    let run = move |engine: Engine| {
        engine.run(inbox);
        drop(stop);
        let _ = transfers.join();
    };
    Ok((engine, run))
}

async fn serve(shared: Arc<Shared>, listener: Listener, mut config: watch::Receiver<Config>) {
    let announce = async {
        loop {
            shared.published.notified().await;
            shared.app.files_changed().await;
        }
    };
    let observe = async {
        let (mut role, mut view) = (shared.log.role(), shared.view.clone());
        loop {
            tokio::select! {
                Ok(()) = role.changed() => shared.send(|_| ()),
                Ok(()) = view.changed() => shared.send(|_| ()),
                Ok(()) = config.changed() => reconfigure(&shared, &config.borrow_and_update()),
                else => return,
            }
        }
    };
    tokio::join!(transfer::run(shared.clone(), listener), announce, observe);
}

fn reconfigure(shared: &Shared, config: &Config) {
    match Tree::open(config) {
        Ok(tree) => {
            shared.tree.store(Arc::new(tree));
            drop(
                shared
                    .call(|engine| engine.check_health().and_then(|()| engine.store.adopt_tree())),
            );
        }
        Err(error) => warn!(%error, "keeping the previous settings for files"),
    }
}
