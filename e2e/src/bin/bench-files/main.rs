//! The benchmarks of files, on the cluster. The argument is `transfer`, `scale`, `replies` or
//! `neighbours`.

mod neighbours;
mod peers;
mod postgres;
mod replies;
mod scale;
mod transfer;
mod tree;
mod wrk;

use std::process::Stdio;

use tokio::process::{Child, Command};
use understudy_e2e::median;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("transfer") => transfer::run().await,
        Some("scale") => scale::run().await,
        Some("replies") => replies::run().await,
        Some("neighbours") => neighbours::run().await,
        _ => panic!("choose transfer, scale, replies or neighbours"),
    }
}

async fn output(command: &mut Command) -> String {
    understudy_e2e::cluster::run(command, "")
        .await
        .unwrap_or_else(|why| panic!("{command:?}: {why}"))
}

fn spawn(command: &mut Command) -> Child {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.kill_on_drop(true).spawn().unwrap()
}
