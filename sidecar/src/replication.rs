//! The group's log, and the machines that live on it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use understudy_core::{Problem, Progress, Term};
use understudy_crds::status::{FILES_CURRENT, REDUNDANT};
use understudy_files::Files;
use understudy_log::{Lane, Log, Running, Settings};
use understudy_peer::Network;
use understudy_sessions::Sessions;

use crate::app::App;
use crate::elector::ElectionHandle;
use crate::kubernetes::Kubernetes;
use crate::pod::Pod;
use crate::reporter::Problems;
use crate::{files, sessions};

const DISK_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Replication {
    pub(crate) log: Log,
    pub(crate) sessions: Sessions,
    closed_ports: watch::Receiver<Vec<Problem>>,
    pub(crate) files: Option<Files>,
    unreached_files: watch::Receiver<Vec<Problem>>,
    _running: Arc<Running>,
}

impl Replication {
    pub(crate) async fn start(
        pod: &Pod,
        network: &Network,
        election: &ElectionHandle,
        kubernetes: &Kubernetes,
        app: &App,
    ) -> anyhow::Result<Self> {
        let (view, mandate) = (election.view.clone(), election.mandate.clone());
        let directory = pod.settings.state_directory.join("log");
        let settings = kubernetes.derive(|roster| Settings {
            min_in_sync: roster.spec.min_in_sync.0.into(),
            ..Settings::default()
        });
        let log = Log::open(directory, network.clone(), view, mandate, settings).await?;
        let sessions = sessions::new(pod, &log, kubernetes);
        let files = files::open(pod, &log, network, &election.view, kubernetes, app).await?;
        let mut machines = vec![(Lane::Sessions, sessions.machine())];
        machines.extend(files.as_ref().map(|files| (Lane::Files, files.machine())));
        let running = log.start(machines).await?;
        let closed_ports = sessions::start(&sessions, kubernetes);
        let unreached_files = files::unreached(pod, kubernetes);
        Ok(Self {
            log,
            sessions,
            closed_ports,
            files,
            unreached_files,
            _running: Arc::new(running),
        })
    }

    pub(crate) fn progress(&self) -> watch::Receiver<Progress> {
        self.log.progress()
    }

    pub(crate) fn problems(&self) -> Vec<Problems> {
        let mut all = vec![
            (REDUNDANT, self.log.problems()),
            (REDUNDANT, self.closed_ports.clone()),
            (FILES_CURRENT, self.unreached_files.clone()),
        ];
        all.extend(self.files.as_ref().map(|files| (FILES_CURRENT, files.problems())));
        all
    }

    /// Makes this member's data all that was committed. It also undoes `hand_over`.
    pub(crate) async fn take_office(&self, term: Term) -> anyhow::Result<()> {
        self.log.take_office(term).await?;
        if let Some(files) = &self.files {
            files.take_office(term).await?;
        }
        Ok(())
    }

    /// Commits all that is left, once the app has stopped.
    pub(crate) async fn hand_over(&self, term: Term) -> anyhow::Result<()> {
        let ship = async {
            if let Some(files) = &self.files {
                files.hand_over(term).await?;
            }
            Ok(self.log.hand_over(term).await?)
        };
        tokio::select! {
            biased;
            shipped = ship => shipped,
            () = self.stuck() => anyhow::bail!("the log cannot be written"),
        }
    }

    /// Resolves once it is no use waiting for a commit, because the log's disk keeps failing.
    pub(crate) async fn stuck(&self) {
        loop {
            self.log.jammed().await;
            tokio::time::sleep(DISK_PATIENCE).await;
            if self.log.is_jammed() {
                return;
            }
        }
    }
}
