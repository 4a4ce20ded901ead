//! `kubectl understudy`. It needs nothing but the user's own rights in Kubernetes.

mod cluster;
mod completion;
mod files;
mod moves;
mod sessions;
mod status;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::cluster::{Cluster, Connection};

/// Shows and steers Understudy's replication groups.
#[derive(Parser)]
#[command(version, bin_name = "kubectl understudy")]
struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show members, roles and lag, and why anything is wrong
    Status(status::Options),
    /// Move the primary to another member, without failing a request
    Switchover(moves::Switchover),
    /// Make a member primary when those with the data are gone for good
    Promote(moves::Promote),
    /// Show who has a session and what each holds, or end one
    Sessions(sessions::Options),
    /// Show what waits to be replicated, and fetch or clear what was set aside
    Files(files::Options),
    /// Print the script that kubectl runs for completion; save it on PATH as
    /// kubectl_complete-understudy
    Completion,
    #[command(name = "__complete", hide = true)]
    Complete {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        words: Vec<String>,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", terminal::plain(&cluster::explain(&error)));
            ExitCode::FAILURE
        }
    }
}

async fn run(Arguments { connection, command }: Arguments) -> anyhow::Result<()> {
    let cluster = || Cluster::connect(&connection);
    match command {
        Command::Status(options) => status::run(&cluster().await?, options).await,
        Command::Switchover(options) => moves::switchover(&cluster().await?, options).await,
        Command::Promote(options) => moves::promote(&cluster().await?, options).await,
        Command::Sessions(options) => sessions::run(&cluster().await?, options).await,
        Command::Files(options) => files::run(&cluster().await?, options).await,
        Command::Completion => terminal::print(completion::SCRIPT),
        Command::Complete { words } => terminal::print(&completion::suggest(words).await),
    }
}
