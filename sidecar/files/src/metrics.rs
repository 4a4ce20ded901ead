use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

#[derive(Default)]
pub(crate) struct Metrics {
    pub(crate) unshipped: Gauge,
    pub(crate) lag: Gauge<f64, AtomicU64>,
    pub(crate) read_bytes: Counter,
    pub(crate) shipped_bytes: Counter,
    pub(crate) fetched_bytes: Counter,
    pub(crate) cuts: Counter,
    pub(crate) held_replies: Counter,
    pub(crate) freezes: Counter,
    pub(crate) published: Counter,
    pub(crate) set_aside: Counter,
}

impl Metrics {
    pub(crate) fn register(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_prefix("files");
        let unshipped = "Paths whose changes a failover would lose";
        registry.register("unshipped", unshipped, self.unshipped.clone());
        registry.register("lag_seconds", "Age of the oldest of those changes", self.lag.clone());
        for (name, help, counter) in [
            ("read_bytes", "Content read to find changes, for a cut", &self.read_bytes),
            ("shipped_bytes", "Changed content sent, counted once", &self.shipped_bytes),
            ("fetched_bytes", "Content fetched to fill this member", &self.fetched_bytes),
            ("cuts", "Sets of changes written to the log", &self.cuts),
            ("held_replies", "Replies that waited for a commit", &self.held_replies),
            ("freezes", "Times that the app was stopped to read a file", &self.freezes),
            ("published", "Paths published on this replica", &self.published),
            ("set_aside", "Paths set aside", &self.set_aside),
        ] {
            registry.register(name, help, counter.clone());
        }
    }
}
