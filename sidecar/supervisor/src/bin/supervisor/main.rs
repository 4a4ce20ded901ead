//! `supervisor COMMAND...`: PID 1 of the app's container.

mod action;
mod fence;
mod health;
mod processes;
mod sidecar;
mod supervisor;

use anyhow::{Context, ensure};
use understudy_supervisor::{PLAN_VARIABLE, POD_IP_VARIABLE};

use crate::action::Actions;
use crate::fence::Fence;
use crate::processes::Processes;
use crate::supervisor::Supervisor;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().json().flatten_event(true).with_writer(std::io::stderr).init();
    // It signals every process that it can see, which is right only in a container of its own.
    ensure!(
        rustix::process::getpid().is_init(),
        "the supervisor must be PID 1 of its container; remove shareProcessNamespace and hostPID"
    );
    let command: Vec<_> = std::env::args_os().skip(1).collect();
    ensure!(!command.is_empty(), "usage: supervisor COMMAND...");
    let plan = std::env::var(PLAN_VARIABLE).context(PLAN_VARIABLE)?;
    let plan = serde_json::from_str(&plan).context(PLAN_VARIABLE)?;
    let pod_ip = std::env::var(POD_IP_VARIABLE).context(POD_IP_VARIABLE)?.parse()?;

    let fence = Fence::start()?;
    let actions = Actions { processes: Processes::start(fence.clone())?, pod_ip };
    Supervisor::new(command, plan, actions, fence).run().await
}
