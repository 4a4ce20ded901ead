//! Sets file replication up from the group's spec and this pod's volumes.

use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::watch;
use tracing::warn;
use understudy_core::{Barrier, Commit, Problem, Term, View};
use understudy_crds::files::{Acknowledge, FilesPath, Mount};
use understudy_crds::{Roster, Standby};
use understudy_files::{Config, Delays, Files, Frozen, Replicated, Setup};
use understudy_log::Log;
use understudy_peer::Network;
use understudy_supervisor::Hook;

use crate::app::App;
use crate::kubernetes::Kubernetes;
use crate::pod::Pod;

/// `None` in a pod that was made while the group had no files.
pub(crate) async fn open(
    pod: &Pod,
    log: &Log,
    network: &Network,
    view: &watch::Receiver<View>,
    kubernetes: &Kubernetes,
    app: &App,
) -> anyhow::Result<Option<Files>> {
    let (mounts, hot) = (pod.settings.mounts.clone(), pod.settings.standby == Standby::Hot);
    if mounts.is_empty() {
        return Ok(None);
    }
    let config = kubernetes.derive(move |roster| {
        let paths = roster.spec.files.iter().filter_map(|files| resolve(files, &mounts));
        Config { paths: paths.collect(), hot }
    });
    let files = Files::open(Setup {
        config,
        directory: pod.settings.state_directory.join("files"),
        log: log.clone(),
        network: network.clone(),
        view: view.clone(),
        app: Arc::new(Neighbour { app: app.clone(), roster: kubernetes.roster.clone() }),
        boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
        max_watches: usize::MAX,
    });
    Ok(Some(files.await?))
}

/// A problem for each path that was added to the group after this pod was made, and is out of reach.
pub(crate) fn unreached(pod: &Pod, kubernetes: &Kubernetes) -> watch::Receiver<Vec<Problem>> {
    let mounts = pod.settings.mounts.clone();
    kubernetes.derive(move |roster| {
        let unreached = roster.spec.files.iter().filter(|files| resolve(files, &mounts).is_none());
        let problem = |FilesPath { path, .. }: &FilesPath| Problem {
            reason: "RestartNeeded".into(),
            message: format!("{path} is not replicated until this pod is made again"),
        };
        unreached.map(problem).collect()
    })
}

/// `None` if the path lies on a volume that this sidecar was not given.
fn resolve(files: &FilesPath, mounts: &[Mount]) -> Option<Replicated> {
    let path = Path::new(&files.path);
    let mount = &mounts[Mount::covering(mounts, path)?];
    // The sidecar sees only the empty place on which each of these is mounted.
    let hidden = mounts.iter().filter_map(|inner| inner.below(path)).map(literal_pattern);
    Some(Replicated {
        path: path.into(),
        volume: mount.volume.clone()?,
        inside: mount.sub_path.join(path.strip_prefix(&mount.path).ok()?),
        delays: Delays { retrieval: files.object_retrieval_delay.0, max: files.max_delay.0 },
        exclude: files.exclude.iter().cloned().chain(hidden).collect(),
    })
}

fn literal_pattern(relative: &Path) -> String {
    let escape = |it: char| r"\*?[]{} ".contains(it).then_some('\\').into_iter().chain([it]);
    format!("/{}", String::from_iter(relative.to_string_lossy().chars().flat_map(escape)))
}

/// Holds replies for as long as the group says `acknowledge: Replicated`.
pub(crate) fn barrier(files: &Files, kubernetes: &Kubernetes) -> Arc<dyn Barrier> {
    let acknowledge = kubernetes.derive(|roster| roster.spec.acknowledge);
    Arc::new(Optional { barrier: files.barrier(), acknowledge })
}

struct Optional {
    barrier: Arc<dyn Barrier>,
    acknowledge: watch::Receiver<Acknowledge>,
}

impl Optional {
    fn in_force(&self) -> Option<&dyn Barrier> {
        (*self.acknowledge.borrow() != Acknowledge::Local).then_some(&*self.barrier)
    }
}

impl Barrier for Optional {
    fn pending(&self, term: Term) -> Option<Commit> {
        self.in_force()?.pending(term)
    }

    fn pace(&self, term: Term, bytes: usize) -> Option<Commit> {
        self.in_force()?.pace(term, bytes)
    }
}

struct Neighbour {
    app: App,
    roster: watch::Receiver<Arc<Roster>>,
}

impl understudy_files::App for Neighbour {
    fn files_changed(&self) -> BoxFuture<'_, ()> {
        let hooks = self.roster.borrow().spec.hooks.clone();
        // An app that is not running yet will find the files when it starts.
        let running = self.app.reports.borrow().as_ref().is_some_and(|app| app.running);
        let (command, timeout) = (hooks.files_changed, hooks.timeout.0);
        Box::pin(async move {
            if running
                && !command.is_empty()
                && let Err(failure) =
                    self.app.run(Hook { name: "filesChanged".into(), command, timeout }).await
            {
                warn!("{failure}");
            }
        })
    }

    fn freeze(&self) -> BoxFuture<'_, Option<Frozen>> {
        Box::pin(async { Some(Box::new(self.app.freeze().await?) as Frozen) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_found_through_the_deepest_mount_and_mounts_inside_it_are_left_out() {
        let mount = |path: &str, sub_path: &str, volume: Option<&str>| Mount {
            path: path.into(),
            sub_path: sub_path.into(),
            volume: volume.map(Into::into),
        };
        let mounts = [
            mount("/var", "", Some("/volumes/other")),
            mount("/var/app", "home", Some("/volumes/data")),
            mount("/var/app/db/a*b", "", None),
        ];
        let at = |path| {
            resolve(&serde_json::from_value(serde_json::json!({"path": path})).unwrap(), &mounts)
        };
        let found = at("/var/app/db/").unwrap();
        assert_eq!((found.volume, found.inside), ("/volumes/data".into(), "home/db".into()));
        assert_eq!(found.exclude, [r"/a\*b"]);
        assert_eq!((at("/variable"), at("/var/app/db/a*b")), (None, None));
    }
}
