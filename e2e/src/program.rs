//! This machine's own programs. These block, so that they can run on a pod's network.

use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::Process;

const PATIENCE: Duration = Duration::from_secs(30);

/// A program that is killed when this is dropped.
pub struct Program(pub Child);

impl Program {
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().with_context(|| missing(command))?))
    }

    /// Starts a server, and waits until it listens on `address`.
    pub fn serve(command: &mut Command, address: SocketAddr) -> Result<Self> {
        let program = Self::start(command.stdout(Stdio::null()))?;
        wait_for(&format!("{command:?} to listen"), || TcpStream::connect(address).is_ok())?;
        Ok(program)
    }

    pub fn process(&self) -> Process {
        Process(self.0.id() as i32)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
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

fn missing(command: &Command) -> String {
    format!("cannot run {:?}; `make tools` installs it", command.get_program())
}
