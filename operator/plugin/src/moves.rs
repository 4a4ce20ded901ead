//! Asks the members for a change of primary. The request goes in the Lease, so it needs no
//! operator, and a GitOps tool has no edit of the spec to undo.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::{self, Event};
use serde_json::{Value, json};
use tokio::time::timeout;
use understudy_crds::lease::{Command, LeaseRecord, Report, Request};
use understudy_crds::names::object_name;
use understudy_crds::watching::persistently;

use crate::cluster::Cluster;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct Switchover {
    group: String,
    /// The pod to move to; by default, the best one
    #[arg(long, value_name = "POD")]
    to: Option<String>,
    /// How long to wait for the move
    #[arg(long, default_value = "90s")]
    timeout: kube::core::Duration,
}

#[derive(clap::Args)]
pub(crate) struct Promote {
    group: String,
    pod: String,
    /// Give your word that the old primary is stopped and will not return with its data
    #[arg(long, required = true)]
    force: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// How long to wait for the promotion
    #[arg(long, default_value = "90s")]
    timeout: kube::core::Duration,
}

pub(crate) async fn switchover(cluster: &Cluster, options: Switchover) -> anyhow::Result<()> {
    let Switchover { group, to, timeout } = options;
    let record = record(cluster, &group).await?;
    let holder = record.holder.as_ref().with_context(|| format!("{group} has no primary yet"))?;
    if to.as_ref() == Some(&holder.pod) {
        return terminal::print(&format!("{} is already the primary\n", holder.pod));
    }
    request(cluster, &group, record.term, Command::Switchover { to }, timeout.into()).await
}

pub(crate) async fn promote(cluster: &Cluster, options: Promote) -> anyhow::Result<()> {
    let Promote { group, pod, yes, timeout: limit, .. } = options;
    let members = cluster.group(&group).await?.status.unwrap_or_default().members;
    ensure!(members.iter().any(|it| it.name == pod), "{pod} is not a member of {group}");
    let record = record(cluster, &group).await?;
    if let Ok(Ok(status)) =
        timeout(Duration::from_secs(3), cluster.ask::<Value>(&pod, "/v1/status")).await
        && let Some(primary) = status["primary"].as_str()
    {
        bail!(
            "{primary} is the primary and is alive: use `kubectl understudy switchover {group} --to {pod}`"
        );
    }

    let in_sync: Vec<_> = record.in_sync.iter().map(|seat| seat.pod.as_str()).collect();
    let loss = if in_sync.contains(&pod.as_str()) {
        format!("{pod} is in sync, so nothing that was acknowledged will be lost.")
    } else if in_sync.is_empty() {
        format!(
            "The data of {pod} will become the group's, and the other members' will be set aside."
        )
    } else {
        format!(
            "{pod} is NOT in sync. What only {} acknowledged will be lost to the group.",
            in_sync.join(", ")
        )
    };
    eprintln!("{}", terminal::plain(&loss));
    if let Some(holder) = record.holder.as_ref().filter(|holder| holder.pod != pod) {
        eprintln!(
            "If {} is in fact still running, two copies of the app will run.",
            terminal::plain(&holder.pod)
        );
    }
    if !yes {
        terminal::confirm(&format!("Promote {pod}?"))?;
    }
    request(cluster, &group, record.term, Command::Promote { pod }, limit.into()).await
}

async fn record(cluster: &Cluster, group: &str) -> anyhow::Result<LeaseRecord> {
    cluster.group(group).await?;
    Ok(LeaseRecord::read(&cluster.api::<Lease>().get(&object_name(group)).await?)?)
}

async fn request(
    cluster: &Cluster,
    group: &str,
    term: u64,
    command: Command,
    limit: Duration,
) -> anyhow::Result<()> {
    let (leases, name) = (cluster.api::<Lease>(), object_name(group));
    let annotate = async |text: Option<String>| {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {Request::ANNOTATION: text}}}));
        leases.patch(&name, &PatchParams::default(), &patch).await
    };
    let request = Request { id: format!("{:08x}", rand::random::<u32>()), term, command };
    annotate(Some(json!(request).to_string())).await?;

    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let mut outcomes =
        std::pin::pin!(persistently(leases.clone(), config).filter_map(async |event| {
            let (Event::Apply(lease) | Event::InitApply(lease)) = event else { return None };
            outcome(&request, &lease)
        }));
    let outcome = tokio::select! {
        Some(outcome) = outcomes.next() => outcome,
        () = tokio::time::sleep(limit) => Err(format!("no change within {limit:?}: see `kubectl understudy status {group}`")),
        _ = tokio::signal::ctrl_c() => Err("interrupted; a move that has begun goes on".into()),
    };
    // A request that was given up must not take effect at some later, surprising moment.
    if let (Err(error), Err(_)) = (annotate(None).await, &outcome) {
        return Err(error.into());
    }
    terminal::print(&outcome.map_err(anyhow::Error::msg)?)
}

fn outcome(request: &Request, lease: &Lease) -> Option<Result<String, String>> {
    let record = LeaseRecord::read(lease).ok()?;
    if let Some(holder) = record.holder.filter(|_| record.term > request.term) {
        let wanted = match &request.command {
            Command::Switchover { to } => to.as_ref(),
            Command::Promote { pod } => Some(pod),
        };
        let news = format!("{} is the primary of term {}", holder.pod, record.term);
        return Some(match wanted.filter(|&wanted| *wanted != holder.pod) {
            None => Ok(news + "\n"),
            Some(wanted) => Err(format!("{wanted} did not take over: {news}")),
        });
    }
    let mut refusals = Report::read_all(lease).into_values().filter_map(|report| report.refused);
    refusals
        .find(|(id, _)| *id == request.id)
        .map(|(_, why)| Err(format!("the primary stays: {why}")))
}
