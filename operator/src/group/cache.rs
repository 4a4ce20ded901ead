//! A cache that keeps only the essence of each object, and tells only of changes to that.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use futures::{Stream, StreamExt, stream};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use understudy_crds::watching::persistently;

/// By namespace and name.
type Objects<T> = BTreeMap<(String, String), Arc<T>>;

/// It holds `None` until the first list is complete.
pub(super) struct Cache<T>(watch::Receiver<Option<Objects<T>>>);

/// An essence that has come or gone, and its namespace. An edit is one of each.
pub(super) type Change<T> = (String, Arc<T>);

impl<T: PartialEq + Send + Sync + 'static> Cache<T> {
    /// The cache is filled only while the stream is polled.
    pub(super) fn watch<K>(
        api: Api<K>,
        labels: &str,
        essence: fn(K) -> T,
    ) -> (Self, impl Stream<Item = Change<T>> + Send + use<K, T>)
    where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let (sender, receiver) = watch::channel(None);
        let mut listing = Objects::new();
        let events = persistently(api, watcher::Config::default().labels(labels));
        let changes = events.flat_map(move |event| {
            let mut changes = Vec::new();
            sender.send_modify(|objects| changes = update(objects, &mut listing, event, essence));
            stream::iter(changes)
        });
        (Self(receiver), changes)
    }

    pub(super) async fn filled(&self) {
        _ = self.0.clone().wait_for(Option::is_some).await;
    }

    pub(super) fn get(&self, namespace: &str, name: &str) -> Option<Arc<T>> {
        self.0.borrow().as_ref()?.get(&(namespace.into(), name.into())).cloned()
    }

    pub(super) fn within(&self, namespace: &str) -> Vec<Arc<T>> {
        let (objects, first) = (self.0.borrow(), (namespace.to_owned(), String::new()));
        let onwards = objects.iter().flat_map(|objects| objects.range(&first..));
        onwards.take_while(|(key, _)| key.0 == namespace).map(|(_, it)| it.clone()).collect()
    }
}

fn update<K: Resource, T: PartialEq>(
    objects: &mut Option<Objects<T>>,
    listing: &mut Objects<T>,
    event: Event<K>,
    essence: fn(K) -> T,
) -> Vec<Change<T>> {
    let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
    let entry = |object| (key(&object), Arc::new(essence(object)));
    let (old, new) = match event {
        Event::Init => {
            listing.clear();
            return Vec::new();
        }
        Event::InitApply(object) => {
            listing.extend([entry(object)]);
            return Vec::new();
        }
        Event::InitDone => {
            let new = std::mem::take(listing);
            (objects.replace(new.clone()).unwrap_or_default(), new)
        }
        Event::Apply(object) => {
            let (key, new) = entry(object);
            let old = objects.get_or_insert_default().insert(key.clone(), new.clone());
            (old.map(|old| (key.clone(), old)).into_iter().collect(), [(key, new)].into())
        }
        Event::Delete(object) => {
            let old = objects.get_or_insert_default().remove_entry(&key(&object));
            (old.into_iter().collect(), Objects::new())
        }
    };
    missing_from(&new, &old).chain(missing_from(&old, &new)).collect()
}

fn missing_from<T: PartialEq>(
    these: &Objects<T>,
    those: &Objects<T>,
) -> impl Iterator<Item = Change<T>> {
    let missing = those.iter().filter(|(key, essence)| these.get(*key) != Some(*essence));
    missing.map(|((namespace, _), essence)| (namespace.clone(), essence.clone()))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    fn pod(name: &str, generation: i64) -> Pod {
        let mut pod = Pod::default();
        (pod.metadata.name, pod.metadata.generation) = (Some(name.into()), Some(generation));
        pod
    }

    #[test]
    fn only_real_changes_are_told_even_those_that_a_broken_watch_missed() {
        let (mut objects, mut listing) = (None, Objects::new());
        let mut told = |events: Vec<Event<Pod>>| -> Vec<i64> {
            let essence = |pod: Pod| pod.metadata.generation.unwrap();
            let each = events.into_iter().map(|it| update(&mut objects, &mut listing, it, essence));
            each.flatten().map(|(_, essence)| *essence).collect()
        };
        let list = |pods: [Pod; 2]| {
            [&[Event::Init][..], &pods.map(Event::InitApply), &[Event::InitDone]].concat()
        };
        assert_eq!(told(list([pod("a", 1), pod("b", 2)])), [1, 2]);
        assert_eq!(told(vec![Event::Apply(pod("a", 1))]), [0; 0]);
        assert_eq!(told(vec![Event::Apply(pod("a", 3))]), [1, 3]);
        assert_eq!(told(list([pod("a", 3), pod("c", 4)])), [2, 4]);
        assert_eq!(told(vec![Event::Delete(pod("c", 5))]), [4]);
    }
}
