use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};

const PATIENCE: Duration = Duration::from_secs(30);

/// A program that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().with_context(|| missing(command))?))
    }

    /// Starts a server, and waits until it listens on `address`.
    pub fn serve(command: &mut Command, address: SocketAddr) -> Result<Self> {
        let process = Self::start(command.stdout(Stdio::null()))?;
        wait_for(&format!("{command:?} to listen"), || TcpStream::connect(address).is_ok())?;
        Ok(process)
    }

    /// Keeps the main thread, which does all the work in the programs measured here, on one core.
    pub fn pinned(self, core: usize) -> Result<Self> {
        pin(Some(Pid::from_child(&self.0)), core)?;
        Ok(self)
    }

    /// User and system time so far, over all threads.
    pub fn cpu(&self) -> Result<Duration> {
        let mut nanoseconds = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.0.id()))? {
            nanoseconds +=
                number_after(&fs::read_to_string(thread?.path().join("schedstat"))?, "")?;
        }
        Ok(Duration::from_nanos(nanoseconds))
    }

    /// The most that it has had resident, in MiB.
    pub fn peak_memory(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        Ok(number_after(&status, "VmHWM:")? as f64 / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// Keeps a thread, or this one and all that it starts, on one core.
pub fn pin(thread: Option<Pid>, core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(thread, &cores).context("the benchmarks need two cores")
}

/// Runs a program to its end, and returns what it printed if it succeeded.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| missing(command))?;
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {printed}{errors}");
    Ok(printed)
}

/// A command from words that have no spaces in them, which also finds what `make tools` installs.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    let variable = |name| std::env::var(name).unwrap_or_default();
    let tools = std::env::var("TOOLS").unwrap_or(variable("HOME") + "/.cache/understudy");
    command.args(words).env("PATH", format!("{}:{tools}/bin:/usr/sbin", variable("PATH")));
    command
}

pub fn wait_for(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !condition() {
        ensure!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(Duration::from_millis(20));
    }
    Ok(())
}

pub fn number_after(text: &str, label: &str) -> Result<u64> {
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(word.with_context(|| format!("no {label:?} in {text}"))?.parse()?)
}

fn missing(command: &Command) -> String {
    format!("cannot run {:?}; `make tools` installs it", command.get_program())
}
