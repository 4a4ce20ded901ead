use std::sync::Arc;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio_util::task::AbortOnDropHandle;

/// Wakes every task that waits for a change, by way of one task on their own thread.
///
/// So a burst of changes wakes each of them once, and a change from another thread interrupts
/// theirs once instead of once for each task.
pub(crate) struct Bell {
    rope: Arc<Notify>,
    sound: Arc<Notify>,
    _ringer: AbortOnDropHandle<()>,
}

impl Bell {
    pub(crate) fn new() -> Self {
        let (rope, sound) = (Arc::<Notify>::default(), Arc::<Notify>::default());
        let (pulled, sounds) = (rope.clone(), sound.clone());
        let ringer = tokio::spawn(async move {
            loop {
                pulled.notified().await;
                sounds.notify_waiters();
            }
        });
        Self { rope, sound, _ringer: AbortOnDropHandle::new(ringer) }
    }

    pub(crate) fn ring(&self) {
        self.rope.notify_one();
    }

    /// Resolves after any ring that follows this call, even one before it is first polled.
    pub(crate) fn rung(&self) -> Notified<'_> {
        self.sound.notified()
    }
}
