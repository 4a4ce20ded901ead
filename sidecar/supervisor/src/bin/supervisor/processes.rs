//! Starts, reaps and ends the container's processes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, wait};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use understudy_supervisor::PLAN_VARIABLE;

use crate::fence::Fence;

/// How much of a command's output is kept.
const MAX_OUTPUT: u64 = 4096;

pub(crate) type Environment = Vec<(&'static str, String)>;

/// Signals every process in the container but this one, daemons included.
pub(crate) fn signal_all(signal: Signal) {
    // "Group 1" is `kill(-1)`. It fails only when there is nobody to signal.
    _ = kill_process_group(Pid::INIT, signal);
}

#[derive(Clone)]
pub(crate) struct Processes {
    fence: Fence,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    awaited: HashMap<Pid, oneshot::Sender<ExitStatus>>,
    environment: Environment,
    app: Option<Pid>,
}

/// Ends a command that is given up, with all that it started.
struct GroupGuard(Option<Pid>);

impl Drop for GroupGuard {
    fn drop(&mut self) {
        self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

impl Processes {
    pub(crate) fn start(fence: Fence) -> io::Result<Self> {
        let processes = Self { fence, state: Arc::default() };
        let (reaper, mut exits) = (processes.clone(), signal(SignalKind::child())?);
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                reaper.reap();
            }
        });
        Ok(processes)
    }

    /// Sets what every later process is told about the group.
    pub(crate) fn set_environment(&self, environment: Environment) {
        self.lock().environment = environment;
    }

    pub(crate) fn start_app(
        &self,
        words: &[impl AsRef<OsStr>],
    ) -> Result<oneshot::Receiver<ExitStatus>, String> {
        let (pid, _, exit) = self.spawn(words, |command| command)?;
        self.lock().app = Some(pid);
        Ok(exit)
    }

    pub(crate) fn signal_app(&self, signal: Signal) {
        self.lock().app.map(|app| kill_process(app, signal));
    }

    /// Runs a command to its end. Its output goes to the log, or if `capture` is set is returned.
    pub(crate) async fn run(&self, words: &[String], capture: bool) -> Result<String, String> {
        let stdout = if capture { Stdio::piped() } else { Stdio::inherit() };
        let (pid, stdout, exit) = self
            .spawn(words, |command| command.process_group(0).stdin(Stdio::null()).stdout(stdout))?;
        let mut guard = GroupGuard(Some(pid));
        let mut output = Vec::new();
        let read = async {
            if let Some(stdout) = stdout {
                let mut pipe = pipe::Receiver::from_owned_fd(stdout)?;
                (&mut pipe).take(MAX_OUTPUT).read_to_end(&mut output).await?;
                tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
            }
            io::Result::Ok(())
        };
        read.await.map_err(|error| error.to_string())?;
        let status = exit.await.map_err(|error| error.to_string())?;
        guard.0 = None;
        if status.success() {
            Ok(String::from_utf8_lossy(&output).into_owned())
        } else {
            Err(format!("ended with {status}"))
        }
    }

    /// Returns once nothing that the app started is left.
    pub(crate) async fn kill_all(&self) {
        loop {
            signal_all(Signal::KILL);
            if !self.reap() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    fn spawn(
        &self,
        words: &[impl AsRef<OsStr>],
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<(Pid, Option<OwnedFd>, oneshot::Receiver<ExitStatus>), String> {
        let (program, arguments) = words.split_first().ok_or("has no command")?;
        let mut command = Command::new(program);
        command.args(arguments).envs(self.lock().environment.clone()).env_remove(PLAN_VARIABLE);
        let mut child = (self.fence.spawn(adjust(&mut command)))
            .map_err(|error| format!("could not start {:?}: {error}", program.as_ref()))?;
        let (pid, (sender, exit)) = (Pid::from_child(&child), oneshot::channel());
        self.lock().awaited.insert(pid, sender);
        Ok((pid, child.stdout.take().map(OwnedFd::from), exit))
    }

    /// Collects every child that has ended, orphans too, and says whether any are left.
    fn reap(&self) -> bool {
        loop {
            let (pid, status) = match wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                Ok(None) => return true,
                Err(_) => return false,
            };
            let mut state = self.lock();
            state.app.take_if(|app| *app == pid);
            if let Some(waiter) = state.awaited.remove(&pid) {
                _ = waiter.send(ExitStatus::from_raw(status.as_raw()));
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
