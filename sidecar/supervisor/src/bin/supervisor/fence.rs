//! Pauses the app when its mandate runs out, whatever the sidecar or the rest of us is doing.

use std::io;
use std::process::{Child, Command};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::Signal;
use tokio::sync::watch;
use understudy_core::{Instant, Term};

use crate::processes::signal_all;

/// A timed wait does not count suspend, so the clock is read at least this often.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Fence(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    paused: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    guards: Option<Term>,
    mandate: (Term, Instant),
    frozen_until: Instant,
    /// For either reason.
    stopped: bool,
    spawning: bool,
}

impl Fence {
    pub(crate) fn start() -> io::Result<Self> {
        let (state, changed) = Default::default();
        let fence = Self(Arc::new(Shared { state, changed, paused: watch::Sender::new(false) }));
        let watchman = fence.clone();
        std::thread::Builder::new().name("fence".into()).spawn(move || watchman.keep_watch())?;
        Ok(fence)
    }

    /// From now on the app runs only under a mandate for `term`, or freely if there is none.
    pub(crate) fn guard(&self, term: Option<Term>) {
        self.update(|state| state.guards = term);
    }

    pub(crate) fn grant(&self, term: Term, until: Instant) {
        self.update(|state| state.mandate = (term, until));
    }

    /// Unlike a pause, this says nothing of the mandate, and so interrupts no step.
    pub(crate) fn freeze(&self, until: Instant) {
        self.update(|state| state.frozen_until = until);
    }

    /// Starts a process, and pauses it if the others are paused.
    pub(crate) fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        self.lock().spawning = true;
        let child = command.spawn();
        let mut state = self.lock();
        state.spawning = false;
        if state.stopped {
            signal_all(Signal::STOP);
        }
        child
    }

    pub(crate) fn paused(&self) -> watch::Receiver<bool> {
        self.0.paused.subscribe()
    }

    pub(crate) async fn wait_until_paused_is(&self, wanted: bool) {
        _ = self.paused().wait_for(|&paused| paused == wanted).await;
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        self.enforce(&mut state);
        self.0.changed.notify_one();
    }

    fn keep_watch(&self) {
        let mut state = self.lock();
        loop {
            let wait = self.enforce(&mut state);
            state =
                self.0.changed.wait_timeout(state, wait).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Returns how long it may be before the next look. It does not log, which could block.
    fn enforce(&self, state: &mut State) -> Duration {
        let (term, until) = state.mandate;
        let left = until - Instant::now();
        let pause = state.guards.is_some_and(|guarded| guarded != term || left.is_zero());
        let thaw = Some(state.frozen_until - Instant::now()).filter(|left| !left.is_zero());
        let stop = pause || thaw.is_some();
        if stop != std::mem::replace(&mut state.stopped, stop) {
            // A child that is paused before its `exec` would block the thread that must resume it.
            let halt = if state.spawning { Signal::KILL } else { Signal::STOP };
            signal_all(if stop { halt } else { Signal::CONT });
        }
        self.0.paused.send_if_modified(|paused| std::mem::replace(paused, pause) != pause);
        let free = pause || state.guards.is_none();
        let wait = if free { Duration::MAX } else { left.min(LONGEST_WAIT) };
        thaw.map_or(wait, |thaw| thaw.min(wait))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
