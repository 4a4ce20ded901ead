//! The user's own Services and disruption budgets, as far as they concern a group.

use k8s_openapi::api::core::v1::{Pod, Service, ServicePort};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Neighbour {
    pub(super) name: String,
    selector: Option<Selector>,
    /// The TCP ports that a Service targets by number.
    pub(super) numbered_ports: Vec<i32>,
    pub(super) headless: bool,
}

impl Neighbour {
    pub(super) fn service(service: Service) -> Self {
        let (name, spec) = (service.name_any(), service.spec.unwrap_or_default());
        let number = |port: ServicePort| match port.target_port {
            _ if port.protocol.is_some_and(|protocol| protocol != "TCP") => None,
            Some(IntOrString::String(_)) => None,
            Some(IntOrString::Int(number)) => Some(number),
            None => Some(port.port),
        };
        Self {
            name,
            selector: spec.selector.filter(|labels| !labels.is_empty()).map(Selector::from_iter),
            numbered_ports: spec.ports.into_iter().flatten().filter_map(number).collect(),
            headless: spec.cluster_ip.is_some_and(|address| address == "None"),
        }
    }

    pub(super) fn budget(budget: PodDisruptionBudget) -> Self {
        let name = budget.name_any();
        let selector = budget.spec.and_then(|spec| spec.selector?.try_into().ok());
        Self { name, selector, ..Self::default() }
    }

    pub(super) fn selects(&self, pod: &Pod) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(pod.labels()))
    }
}
