use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::Sessions;

impl Sessions {
    pub fn register_metrics(&self, registry: &mut Registry) {
        let expired = self.0.timekeeper.expired.clone();
        registry.register("sessions_expired", "Sessions that this member expired", expired);
        registry.register_collector(Box::new(self.clone()));
    }
}

impl fmt::Debug for Sessions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sessions").field(&self.0.member).finish()
    }
}

impl Collector for Sessions {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (store, log) = (self.store(), self.log());
        let watches = store.watches().count() + self.0.listeners.lock().watches.count();
        for (name, help, value) in [
            ("sessions", "Open sessions", store.sessions().len() as u64),
            ("keys", "Keys in the tree", store.key_count() as u64),
            ("keys_bytes", "Size of all paths, values and ACLs", store.key_bytes() as u64),
            ("watches", "Watches of sessions and of this member's connections", watches as u64),
            ("log_commit_index", "Entries that this member knows to be committed", log.commit()),
            ("log_disk_bytes", "Size of the log and its snapshot", log.disk_bytes()),
        ] {
            let gauge = ConstGauge::new(value as i64);
            gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)?;
        }
        Ok(())
    }
}
