//! Watching objects as both programs need to.

use std::fmt::Debug;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use understudy_core::Backoff;

/// kube's own backoff reaches half a minute, which a group would spend blind after an outage.
const RETRIES: Backoff = Backoff::doubling(Duration::from_millis(100), Duration::from_secs(2));
/// A watch that has died silently is noticed after this long.
const RENEWAL_SECONDS: u32 = 30;
/// Bounds the memory that a list takes.
const PAGE_SIZE: u32 = 100;

/// A watch that outlasts every error.
pub fn persistently<K>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = Event<K>> + Send
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut failures = 0;
    watcher(api, config.timeout(RENEWAL_SECONDS).page_size(PAGE_SIZE)).filter_map(move |event| {
        let pause = RETRIES.delay(failures);
        match &event {
            // Every attempt begins with this, however it ends.
            Ok(Event::Init) => {}
            Ok(_) => failures = 0,
            Err(error) => {
                if failures == 0 {
                    tracing::warn!(%error, "a watch has failed, and is being retried");
                }
                failures = failures.saturating_add(1);
            }
        }
        async move {
            if event.is_err() {
                tokio::time::sleep(pause).await;
            }
            event.ok()
        }
    })
}
