//! What the engine, the transfers and the handle have in common.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};

use arc_swap::ArcSwap;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot, watch};
use understudy_core::{Problem, View};
use understudy_log::{Lane, Log};
use understudy_peer::Network;

use crate::engine::Engine;
use crate::error::Result;
use crate::fitness::Fitness;
use crate::gate::Gate;
use crate::metrics::Metrics;
use crate::report::Report;
use crate::transfer::{Courier, Need};
use crate::tree::Tree;
use crate::{App, Error, Frozen};

pub(crate) type Job = Box<dyn FnOnce(&mut Engine) + Send>;

pub(crate) struct Shared {
    pub(crate) log: Log,
    pub(crate) network: Network,
    pub(crate) view: watch::Receiver<View>,
    pub(crate) app: Arc<dyn App>,
    pub(crate) boot: String,
    pub(crate) frozen: Mutex<Weak<Mutex<Frozen>>>,
    /// Holds the index and temporary files.
    pub(crate) directory: PathBuf,
    pub(crate) tree: ArcSwap<Tree>,
    /// That of the transfers' thread.
    pub(crate) runtime: Handle,
    pub(crate) jobs: mpsc::Sender<Job>,
    /// An eventfd, so that the engine can wait for jobs and for inotify at once.
    pub(crate) bell: OwnedFd,
    pub(crate) gate: Gate,
    pub(crate) courier: Courier,
    pub(crate) need: watch::Sender<Need>,
    /// Held to apply entries, and to keep them back while the primary's list of files travels.
    pub(crate) applying: tokio::sync::Mutex<()>,
    pub(crate) published: Notify,
    pub(crate) fitness: Mutex<Fitness>,
    pub(crate) report: Mutex<Report>,
    pub(crate) problems: watch::Sender<Vec<Problem>>,
    pub(crate) metrics: Metrics,
}

impl Shared {
    pub(crate) fn send(&self, job: impl FnOnce(&mut Engine) + Send + 'static) {
        if self.jobs.send(Box::new(job)).is_ok() {
            let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        }
    }

    /// Runs `job` on the engine's thread, even if the future is dropped. An error from the disk or
    /// the index also becomes the engine's fault.
    pub(crate) fn call<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    {
        let (reply, outcome) = oneshot::channel();
        self.send(|engine| {
            let outcome = job(engine);
            engine.heed(outcome.as_ref().err());
            let _ = reply.send(outcome);
        });
        async { outcome.await.unwrap_or_else(|_| Err(Error::closing())) }
    }

    pub(crate) fn update_fitness(&self, update: impl FnOnce(&mut Fitness)) {
        let mut fitness = lock(&self.fitness);
        let before = fitness.condition();
        update(&mut fitness);
        if fitness.condition() != before {
            self.log.report(Lane::Files, fitness.condition());
        }
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
