use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

#[derive(Default)]
pub(crate) struct Metrics {
    pub(crate) leading: Gauge,
    pub(crate) reconciles: Counter,
    pub(crate) reconcile_errors: Counter,
    pub(crate) injected: Counter,
    pub(crate) refused: Counter,
}

impl Metrics {
    pub(crate) fn text(&self) -> String {
        let mut registry = Registry::with_prefix("understudy_operator");
        registry.register("leading", "Whether this replica reconciles", self.leading.clone());
        for (name, help, counter) in [
            ("reconciles", "Reconciliations of a group", &self.reconciles),
            ("reconcile_errors", "Reconciliations that failed", &self.reconcile_errors),
            ("pods_injected", "Pods admitted with a sidecar", &self.injected),
            ("pods_refused", "Pods that could not be made safe", &self.refused),
        ] {
            registry.register(name, help, counter.clone());
        }
        let mut text = String::new();
        _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}
