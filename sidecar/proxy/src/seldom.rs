use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::AcqRel, Ordering::Acquire, Ordering::Release};
use std::task::{Context, Poll, Wake, Waker};

/// Polls `future` only when it has asked to be, and not each time that its task wakes.
///
/// A connection's task wakes several times for each request, and the signals and timers that it
/// also waits for would take a lock every time.
pub(crate) fn seldom<F: Future>(future: F) -> impl Future<Output = F::Output> + Unpin {
    let mut future = Box::pin(future);
    let mut bell: Option<Arc<Bell>> = None;
    std::future::poll_fn(move |cx| {
        let bell = match &mut bell {
            Some(bell) if bell.task.will_wake(cx.waker()) => {
                if !(bell.rung.load(Acquire) && bell.rung.swap(false, AcqRel)) {
                    return Poll::Pending;
                }
                bell
            }
            stale => stale.insert(Arc::new(Bell { rung: false.into(), task: cx.waker().clone() })),
        };
        Pin::new(&mut future).poll(&mut Context::from_waker(&bell.clone().into()))
    })
}

struct Bell {
    rung: AtomicBool,
    task: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, Release);
        self.task.wake_by_ref();
    }
}
