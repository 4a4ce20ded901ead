//! Performance factors, which annotations on pods and nodes set.

use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::core::{ObjectMeta, PartialObjectMeta};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use understudy_crds::names::PERFORMANCE_FACTOR_ANNOTATION as ANNOTATION;
use understudy_crds::watching::persistently;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{ANNOTATION} on {owner} is {text:?}, and is ignored; use a number from 0.01 to 100")]
pub(crate) struct BadFactor {
    owner: String,
    text: String,
}

pub(crate) struct Factors(Store<PartialObjectMeta<Node>>);

impl Factors {
    /// The stream keeps the nodes' factors current, and yields whenever one may have changed.
    ///
    /// Nothing waits for it, so that an operator which may not read nodes works without them.
    pub(crate) fn watch(client: &Client) -> (Self, impl Stream<Item = ()> + Send + use<>) {
        let (store, mut writer) = reflector::store();
        let cached = store.clone();
        let nodes = Api::<PartialObjectMeta<Node>>::all(client.clone());
        let events = persistently(nodes, watcher::Config::default()).map(Ok).modify(|node| {
            let ObjectMeta { name, mut annotations, .. } = std::mem::take(&mut node.metadata);
            annotations.iter_mut().for_each(|all| all.retain(|key, _| key == ANNOTATION));
            node.metadata = ObjectMeta { name, annotations, ..ObjectMeta::default() };
        });
        let changes = events.filter_map(move |event| {
            let changed = event.is_ok_and(|event| {
                let changed = match &event {
                    watcher::Event::Apply(node) => {
                        let known = cached.get(&ObjectRef::from_obj(node));
                        known.as_ref().and_then(|it| text(&it.metadata)) != text(&node.metadata)
                    }
                    other => matches!(other, watcher::Event::InitDone),
                };
                writer.apply_watcher_event(&event);
                changed
            });
            std::future::ready(changed.then_some(()))
        });
        (Self(store), changes)
    }

    /// The pod's own factor, or else its node's.
    pub(crate) fn of(&self, pod: &Pod) -> Option<Result<f64, BadFactor>> {
        parse("pod", &pod.metadata).or_else(|| {
            let node = pod.spec.as_ref()?.node_name.as_ref()?;
            parse("node", &self.0.get(&ObjectRef::new(node))?.metadata)
        })
    }
}

fn text(object: &ObjectMeta) -> Option<&String> {
    object.annotations.as_ref()?.get(ANNOTATION)
}

fn parse(kind: &str, object: &ObjectMeta) -> Option<Result<f64, BadFactor>> {
    let text = text(object)?;
    let factor = text.parse().ok().filter(|factor| (0.01..=100.0).contains(factor));
    Some(factor.ok_or_else(|| BadFactor {
        owner: format!("{kind} {}", object.name.as_deref().unwrap_or_default()),
        text: text.chars().take(32).collect(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sensible_number_is_a_factor() {
        let factor = |text: &str| {
            let annotations = Some([(ANNOTATION.into(), text.into())].into());
            parse("pod", &ObjectMeta { annotations, ..ObjectMeta::default() }).unwrap().ok()
        };
        assert_eq!(factor("1.3"), Some(1.3));
        assert_eq!(["0", "-1", "NaN", "inf", "1,3", ""].map(factor), [None; 6]);
    }
}
