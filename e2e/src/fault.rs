//! Faults that come and go, for tests that pick them at random.

use std::time::Duration;

use tokio::time::sleep;

use crate::cluster::{self, OPERATOR_NAMESPACE};
use crate::{Member, Process, Site};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Cut off from the other members.
    Partition,
    /// Heard by the other members, but hears nothing.
    Deafness,
    /// Cut off from the API server.
    NoApi,
    /// Cut off from both, while its clients still reach it.
    Isolation,
    FrozenSidecar,
    KilledSidecar,
    KilledApp,
    DeletedPod,
    DeletedLease,
    Switchover,
    PowerCut,
    CableCut,
    ApiRestart,
    DeletedOperators,
}

impl Fault {
    /// These disturb nothing outside the test's own namespace.
    pub const LOCAL: &[Self] = Self::ALL.split_at(10).0;
    pub const ALL: &[Self] = &[
        Self::Partition,
        Self::Deafness,
        Self::NoApi,
        Self::Isolation,
        Self::FrozenSidecar,
        Self::KilledSidecar,
        Self::KilledApp,
        Self::DeletedPod,
        Self::DeletedLease,
        Self::Switchover,
        Self::PowerCut,
        Self::CableCut,
        Self::ApiRestart,
        Self::DeletedOperators,
    ];

    /// Returns once the fault is over, which may be before the group has recovered.
    pub async fn strike(self, site: &Site, group: &str, victim: &Member, lasting: Duration) {
        self.during(site, group, victim, sleep(lasting)).await;
    }

    /// Keeps the fault up for as long as `meanwhile` takes.
    pub async fn during<T>(
        self,
        site: &Site,
        group: &str,
        victim: &Member,
        meanwhile: impl Future<Output = T>,
    ) -> T {
        self.begin(site, group, victim).await;
        let outcome = meanwhile.await;
        self.end(victim).await;
        outcome
    }

    async fn begin(self, site: &Site, group: &str, victim: &Member) {
        match self {
            Self::Partition => victim.cut_from_peers().await,
            Self::Deafness => victim.cut_from_peers_in("input").await,
            Self::NoApi => victim.cut_from_api_server().await,
            Self::Isolation => {
                victim.cut_from_api_server().await;
                victim.cut_from_peers().await;
            }
            Self::FrozenSidecar => victim.sidecar().freeze(),
            Self::KilledSidecar => victim.sidecar().kill(),
            Self::KilledApp => _ = victim.app().map(Process::kill),
            Self::DeletedPod => {
                site.kubectl(&format!("delete pod {} --wait=false", victim.name)).await;
            }
            Self::DeletedLease => {
                let lease = understudy_crds::names::object_name(group);
                site.kubectl(&format!("delete lease {lease} --wait=false")).await;
            }
            Self::Switchover => _ = site.plugin(&format!("switchover {group}"), "").await,
            Self::PowerCut => cluster::control(&["crash", &victim.node]).await,
            Self::CableCut => cluster::control(&["cut", &victim.node]).await,
            Self::ApiRestart => cluster::control(&["api", "stop"]).await,
            Self::DeletedOperators => {
                site.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete pods --all --wait=false"))
                    .await;
            }
        }
    }

    async fn end(self, victim: &Member) {
        match self {
            Self::Partition | Self::Deafness | Self::NoApi | Self::Isolation => victim.heal().await,
            // Its liveness probe may have ended it meanwhile.
            Self::FrozenSidecar => _ = victim.process(Member::SIDECAR).map(Process::thaw),
            Self::PowerCut => cluster::control(&["boot", &victim.node]).await,
            Self::CableCut => cluster::control(&["heal", &victim.node]).await,
            Self::ApiRestart => cluster::control(&["api", "start"]).await,
            _ => {}
        }
    }
}
