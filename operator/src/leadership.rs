//! Chooses which replica of the operator reconciles, by a Lease of the ordinary kind.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};
use understudy_core::Instant;

use crate::{Operator, readiness};

/// Short, because a dead member stays in its Services until an operator is there to take it out.
const DURATION: Duration = Duration::from_secs(5);
const ACTS_FOR: Duration = Duration::from_secs(4);
const INTERVAL: Duration = Duration::from_secs(1);

/// Judges the holder by this replica's own clock, since no two nodes need agree on the time.
#[derive(Default)]
struct Sighting {
    version: Option<String>,
    since: Instant,
}

impl Sighting {
    fn may_claim(&mut self, now: Instant, me: &str, lease: &Lease) -> bool {
        if self.version != lease.resource_version() {
            *self = Self { version: lease.resource_version(), since: now };
        }
        holder(lease).is_none_or(|holder| holder == me) || now >= self.since + DURATION
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref()
}

pub(crate) struct Leadership {
    operator: Arc<Operator>,
    leases: Api<Lease>,
    sighting: Sighting,
}

impl Leadership {
    pub(crate) fn new(operator: Arc<Operator>) -> Self {
        let leases = Api::default_namespaced(operator.client.clone());
        Self { operator, leases, sighting: Sighting::default() }
    }

    /// Runs `work` each time this replica comes to lead, and drops it each time it ceases to.
    pub(crate) async fn whenever_leading<Work: Future>(&mut self, work: impl Fn() -> Work) {
        let (deadline, mut deadlines) = watch::channel(Instant::ZERO);
        let leading = self.operator.metrics.leading.clone();
        let campaign = async {
            loop {
                let sent = Instant::now();
                match timeout(ACTS_FOR, self.renew()).await {
                    Ok(Ok(true)) => _ = deadline.send_replace(sent + ACTS_FOR),
                    Ok(Ok(false)) => {}
                    Ok(Err(error)) => warn!(%error, "cannot renew the operator's Lease"),
                    Err(_) => warn!("the API server is too slow to renew the operator's Lease"),
                }
                sleep(INTERVAL).await;
            }
        };
        let lead = async {
            while deadlines.wait_for(|&until| Instant::now() < until).await.is_ok() {
                info!("leading");
                leading.set(1);
                let left = || *deadline.borrow() - Instant::now();
                let expiry = async {
                    while !left().is_zero() {
                        sleep(left()).await;
                    }
                };
                tokio::select! {
                    _ = work() => {}
                    () = expiry => {}
                }
                info!("standing by");
                leading.set(0);
            }
        };
        tokio::join!(campaign, lead);
    }

    /// Lets the other replica take over at once.
    pub(crate) async fn release(&self) {
        let release = async {
            let mut lease = self.leases.get(&self.operator.config.name).await?;
            if holder(&lease) == Some(&self.operator.config.pod) {
                lease.spec = None;
                self.leases.replace(&lease.name_any(), &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        _ = timeout(INTERVAL, release).await;
    }

    async fn renew(&mut self) -> kube::Result<bool> {
        let (name, me) = (&self.operator.config.name, &self.operator.config.pod);
        let mut lease = self.leases.get_opt(name).await?.unwrap_or_default();
        if !self.sighting.may_claim(Instant::now(), me, &lease) {
            return Ok(false);
        }
        let lapsed = holder(&lease).filter(|holder| holder != me).map(str::to_owned);
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(me.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(jiff::Timestamp::now())),
            ..LeaseSpec::default()
        });
        if lease.metadata.name.replace(name.clone()).is_some() {
            self.leases.replace(name, &PostParams::default(), &lease).await?;
        } else {
            self.leases.create(&PostParams::default(), &lease).await?;
        }
        // Otherwise half of all admissions would go to a dead node for the next minute.
        if let Some(lapsed) = lapsed {
            let pods = Api::<Pod>::default_namespaced(self.operator.client.clone());
            if let Ok(pod) = pods.get(&lapsed).await {
                _ = readiness::mark_unready(&pods, &pod).await;
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(version: &str, holder: Option<&str>) -> Lease {
        let spec = LeaseSpec { holder_identity: holder.map(Into::into), ..LeaseSpec::default() };
        let mut lease = Lease { spec: Some(spec), ..Lease::default() };
        lease.metadata.resource_version = Some(version.into());
        lease
    }

    #[test]
    fn a_lease_is_free_once_released_or_seen_unchanged_for_its_duration() {
        let mut sighting = Sighting::default();
        let mut may_claim = |second, version, holder| {
            let now = Instant::ZERO + Duration::from_secs(second);
            sighting.may_claim(now, "me", &lease(version, holder))
        };
        assert!(!may_claim(100, "1", Some("other")));
        assert!(!may_claim(104, "2", Some("other")));
        assert!(!may_claim(108, "2", Some("other")));
        assert!(may_claim(109, "2", Some("other")));
        assert!(may_claim(109, "3", Some("me")));
        assert!(may_claim(109, "4", None));
    }
}
