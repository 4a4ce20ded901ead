use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::balance::Balancer;
use crate::link::JobNames;
use crate::metrics::{Metrics, PortMetrics};
use crate::policy::Budget;
use crate::{Policy, Port, StartError, Timeouts};

/// A port, its current policy, and what the proxy has learned about it.
pub(crate) struct PortState {
    /// Its place in [`Config::ports`](crate::Config).
    pub index: usize,
    pub config: Port,
    pub policy: ArcSwap<Policy>,
    /// The policy's, for the connections that are open when it changes.
    pub dead_peer: watch::Sender<Duration>,
    pub budget: Mutex<Budget>,
    pub balancer: Mutex<Balancer>,
    pub jobs: JobNames,
    pub metrics: PortMetrics,
}

impl PortState {
    pub(crate) fn new(index: usize, config: Port, metrics: &Metrics) -> Result<Self, StartError> {
        Ok(Self {
            index,
            policy: ArcSwap::default(),
            dead_peer: watch::Sender::new(Timeouts::default().dead_peer),
            budget: Mutex::default(),
            balancer: Mutex::default(),
            jobs: JobNames::new(&config.name)?,
            metrics: metrics.port(&config.name),
            config,
        })
    }
}
