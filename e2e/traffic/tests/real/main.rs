//! The proxy between real clients and real servers. Those that cut cables need root.

mod clients;
mod dead_peers;
mod memory;

use std::process::Command;

const PROGRAM: &str = env!("CARGO_BIN_EXE_understudy-traffic");

fn member(_: usize) -> Command {
    Command::new(PROGRAM)
}
