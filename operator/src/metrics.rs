use std::sync::{Arc, Mutex, PoisonError, Weak};

use kube::ResourceExt;
use kube::runtime::reflector::Store;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::group::GuardedGroup;

type Groups = Store<GuardedGroup>;

#[derive(Default)]
pub(crate) struct Metrics {
    pub(crate) leading: Gauge,
    pub(crate) reconciles: Counter,
    pub(crate) reconcile_errors: Counter,
    pub(crate) injected: Counter,
    pub(crate) refused: Counter,
    groups: Mutex<Vec<Weak<Groups>>>,
}

impl Metrics {
    /// Exports the conditions of these groups until the result is dropped.
    pub(crate) fn show_conditions(&self, groups: Groups) -> Arc<Groups> {
        let (groups, mut shown) =
            (Arc::new(groups), self.groups.lock().unwrap_or_else(PoisonError::into_inner));
        shown.retain(|groups| groups.strong_count() > 0);
        shown.push(Arc::downgrade(&groups));
        groups
    }

    fn conditions(&self) -> Family<[(&'static str, String); 4], Gauge> {
        let (family, shown) = (
            Family::<_, Gauge>::default(),
            self.groups.lock().unwrap_or_else(PoisonError::into_inner),
        );
        for group in shown.iter().filter_map(Weak::upgrade).flat_map(|groups| groups.state()) {
            let status = group.0.as_ref().ok().and_then(|group| group.status.as_ref());
            for condition in status.into_iter().flat_map(|status| &status.conditions) {
                let labels = [
                    ("namespace", group.namespace().unwrap_or_default()),
                    ("group", group.name_any()),
                    ("condition", condition.type_.clone()),
                    ("reason", condition.reason.clone()),
                ];
                family.get_or_create(&labels).set((condition.status == "True").into());
            }
        }
        family
    }

    pub(crate) fn text(&self) -> String {
        let mut all = Registry::with_prefix("understudy");
        all.register("group_condition", "Whether a group's condition is True", self.conditions());
        let registry = all.sub_registry_with_prefix("operator");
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
        _ = prometheus_client::encoding::text::encode(&mut text, &all);
        text
    }
}
