use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::watch;
use understudy_core::{Instant, View};
use understudy_crds::{Roster, Standby};
use understudy_supervisor::Report;

use crate::app::App;
use crate::elector::{ElectionHandle, Outlook};
use crate::kubernetes::Kubernetes;
use crate::pod::Pod;

/// Some decisions ripen with time alone.
const TICK: Duration = Duration::from_millis(500);

/// All that a member knows at one moment.
#[derive(Clone)]
pub(crate) struct Situation {
    pub(crate) now: Instant,
    /// As this pod was made, whatever the group says by now.
    pub(crate) standby: Standby,
    pub(crate) view: View,
    pub(crate) outlook: Outlook,
    pub(crate) app: Option<Report>,
    pub(crate) roster: Arc<Roster>,
    pub(crate) lease: Arc<Lease>,
}

/// Where each [`Situation`] comes from.
#[derive(Clone)]
pub(crate) struct Senses {
    standby: Standby,
    view: watch::Receiver<View>,
    outlook: watch::Receiver<Outlook>,
    app: watch::Receiver<Option<Report>>,
    roster: watch::Receiver<Arc<Roster>>,
    lease: watch::Receiver<Arc<Lease>>,
}

impl Senses {
    pub(crate) fn new(
        pod: &Pod,
        kubernetes: &Kubernetes,
        election: &ElectionHandle,
        app: &App,
    ) -> Self {
        Self {
            standby: pod.settings.standby,
            view: election.view.clone(),
            outlook: election.outlook.clone(),
            app: app.reports.clone(),
            roster: kubernetes.roster.clone(),
            lease: kubernetes.lease.clone(),
        }
    }

    pub(crate) fn now(&mut self) -> Situation {
        Situation {
            now: Instant::now(),
            standby: self.standby,
            view: self.view.borrow_and_update().clone(),
            outlook: self.outlook.borrow_and_update().clone(),
            app: self.app.borrow_and_update().clone(),
            roster: self.roster.borrow_and_update().clone(),
            lease: self.lease.borrow_and_update().clone(),
        }
    }

    pub(crate) async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.view.changed() => {}
            Ok(()) = self.outlook.changed() => {}
            Ok(()) = self.app.changed() => {}
            Ok(()) = self.roster.changed() => {}
            Ok(()) = self.lease.changed() => {}
            () = tokio::time::sleep(TICK) => {}
        }
    }

    /// Shows each new situation to `look`, until it finds what it is looking for.
    pub(crate) async fn until<T>(&self, mut look: impl FnMut(&Situation) -> Option<T>) -> T {
        let mut senses = self.clone();
        loop {
            if let Some(found) = look(&senses.now()) {
                return found;
            }
            senses.changed().await;
        }
    }
}
