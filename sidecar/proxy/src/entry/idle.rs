use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};
use hyper_util::rt::TokioTimer;

use super::socket::ClientSocket;

/// An HTTP/1 connection that waits this long for a request's head gives up its buffers.
pub(super) const IDLE_AFTER: Duration = Duration::from_millis(100);

/// Times hyper's wait for a head, but never runs out while the last reply is still being sent.
pub(super) struct IdleTimer(pub ClientSocket);

struct Idle {
    sleep: Pin<Box<dyn Sleep>>,
    socket: ClientSocket,
}

impl Timer for IdleTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        Box::pin(Idle { sleep: TokioTimer::new().sleep_until(deadline), socket: self.0.clone() })
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn Sleep>>, deadline: Instant) {
        if let Some(idle) = sleep.as_mut().downcast_mut_pin::<Idle>() {
            TokioTimer::new().reset(&mut idle.get_mut().sleep, deadline);
        }
    }
}

impl Future for Idle {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            ready!(self.sleep.as_mut().poll(cx));
            if !self.socket.is_backed_up() {
                return Poll::Ready(());
            }
            self.sleep = TokioTimer::new().sleep(10 * IDLE_AFTER);
        }
    }
}

impl Sleep for Idle {}
