//! The group's log, and the machines that live on it.

use std::sync::Arc;

use tokio::sync::watch;
use understudy_core::{Progress, Term};
use understudy_crds::status::REDUNDANT;
use understudy_log::{Log, Running, Settings};
use understudy_peer::Network;

use crate::elector::ElectionHandle;
use crate::kubernetes::Kubernetes;
use crate::pod::Pod;
use crate::reporter::Problems;

#[derive(Clone)]
pub(crate) struct Replication {
    pub(crate) log: Log,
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
        let settings = kubernetes.derive(|_| Settings::default());
        let log = Log::open(directory, network.clone(), view, mandate, settings).await?;
        let running = log.start(Vec::new()).await?;
        Ok(Self { log, _running: Arc::new(running) })
    }

    pub(crate) fn progress(&self) -> watch::Receiver<Progress> {
        self.log.progress()
    }

    pub(crate) fn problems(&self) -> Vec<Problems> {
        vec![(REDUNDANT, self.log.problems())]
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
