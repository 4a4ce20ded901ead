//! The proxy's benchmarks. All their traffic stays on loopback.

mod balance;
mod cost;
mod load;

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use understudy_traffic::member;

#[derive(Parser)]
enum Task {
    /// CPU for each request and each GiB, beside HAProxy and nginx.
    Cost {
        /// Only the cases whose names contain this.
        #[arg(default_value = "")]
        only: String,
    },
    /// Requests served with one slow worker of three, beside HAProxy's leastconn.
    Balance,
    #[command(hide = true)]
    Member,
    #[command(hide = true)]
    Worker { address: SocketAddr, milliseconds: u64 },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Task::parse() {
        Task::Cost { only } => cost::run(&only),
        Task::Balance => balance::run(),
        Task::Member => member::run().await,
        Task::Worker { address, milliseconds } => {
            balance::work(address, Duration::from_millis(milliseconds)).await
        }
    }
}

fn this_program() -> Command {
    Command::new("/proc/self/exe")
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
