//! The proxy between real sockets. The tests that cut cables need root.

mod dead_peers;
mod memory;

use std::process::Command;

const PROGRAM: &str = env!("CARGO_BIN_EXE_understudy-traffic");

fn member(_: usize) -> Command {
    Command::new(PROGRAM)
}
