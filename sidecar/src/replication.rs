//! The group's log, and the machines that live on it.

use std::sync::Arc;

use tokio::sync::watch;
use understudy_core::{Problem, Progress, Term};
use understudy_crds::status::REDUNDANT;
use understudy_log::{Lane, Log, Running, Settings};
use understudy_peer::Network;
use understudy_sessions::Sessions;

use crate::elector::ElectionHandle;
use crate::kubernetes::Kubernetes;
use crate::pod::Pod;
use crate::reporter::Problems;
use crate::sessions;

#[derive(Clone)]
pub(crate) struct Replication {
    pub(crate) log: Log,
    pub(crate) sessions: Sessions,
    closed_ports: watch::Receiver<Vec<Problem>>,
    _running: Arc<Running>,
}

impl Replication {
    pub(crate) async fn start(
        pod: &Pod,
        network: &Network,
        election: &ElectionHandle,
        kubernetes: &Kubernetes,
    ) -> anyhow::Result<Self> {
        let (view, mandate) = (election.view.clone(), election.mandate.clone());
        let directory = pod.settings.state_directory.join("log");
        let settings = kubernetes.derive(|roster| Settings {
            min_in_sync: roster.spec.min_in_sync.0.into(),
            ..Settings::default()
        });
        let log = Log::open(directory, network.clone(), view, mandate, settings).await?;
        let sessions = sessions::new(pod, &log, kubernetes);
        let running = log.start(vec![(Lane::Sessions, sessions.machine())]).await?;
        let closed_ports = sessions::start(&sessions, kubernetes);
        Ok(Self { log, sessions, closed_ports, _running: Arc::new(running) })
    }

    pub(crate) fn progress(&self) -> watch::Receiver<Progress> {
        self.log.progress()
    }

    pub(crate) fn problems(&self) -> Vec<Problems> {
        vec![(REDUNDANT, self.log.problems()), (REDUNDANT, self.closed_ports.clone())]
    }

    /// Makes this member's data all that was committed. It also undoes `hand_over`.
    pub(crate) async fn take_office(&self, term: Term) -> anyhow::Result<()> {
        Ok(self.log.take_office(term).await?)
    }

    /// Commits all that is left, once the app has stopped.
    pub(crate) async fn hand_over(&self, term: Term) -> anyhow::Result<()> {
        Ok(self.log.hand_over(term).await?)
    }
}
