//! `status`: gathers each group's state, then words it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::IsTerminal;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use understudy_crds::ReplicationGroup;
use understudy_crds::status::{GroupStatus, MemberStatus, Role};

use crate::cluster::Cluster;
use crate::terminal::{self, age, table};

/// A member on a dead node must not hold up the view of the others.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(2);
const GROUPS_AT_ONCE: usize = 8;
const CHANGES_SHOWN: usize = 5;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// By default, every group in the namespace
    group: Option<String>,
    /// Show the groups of all namespaces
    #[arg(short = 'A', long, conflicts_with = "group")]
    all_namespaces: bool,
    /// Keep showing changes
    #[arg(short, long)]
    watch: bool,
    #[arg(short, long, value_parser = ["json"])]
    output: Option<String>,
}

#[derive(Serialize)]
struct Group {
    namespace: String,
    name: String,
    #[serde(flatten)]
    status: GroupStatus,
    /// What each member that could be reached says of itself.
    live: BTreeMap<String, Value>,
}

pub(crate) async fn run(cluster: &Cluster, options: Options) -> anyhow::Result<()> {
    let mut shown = None;
    loop {
        let groups = gather(cluster, &options).await?;
        let text = match options.output {
            Some(_) => serde_json::to_string_pretty(&serde_json::json!({"items": groups}))? + "\n",
            None => groups.iter().map(describe).collect::<Vec<_>>().join("\n"),
        };
        if shown.as_ref() != Some(&text) {
            if text.is_empty() {
                eprintln!("No groups found.");
            } else if options.watch && options.output.is_none() {
                println!("{}", if std::io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" });
            }
            terminal::print(&text)?;
        }
        if !options.watch {
            return Ok(());
        }
        shown = Some(text);
        sleep(Duration::from_secs(1)).await;
    }
}

async fn gather(cluster: &Cluster, options: &Options) -> anyhow::Result<Vec<Group>> {
    let api = if options.all_namespaces { Api::all(cluster.client.clone()) } else { cluster.api() };
    let groups: Vec<ReplicationGroup> = match &options.group {
        Some(name) => vec![cluster.group(name).await?],
        None => api.list(&Default::default()).await?.items,
    };
    let look = async |group: ReplicationGroup| {
        let cluster =
            Cluster { namespace: group.namespace().unwrap_or_default(), ..cluster.clone() };
        let (name, status) = (group.name_any(), group.status.unwrap_or_default());
        let ask = async |member: &MemberStatus| {
            let answer = timeout(MEMBER_TIMEOUT, cluster.ask(&member.name, "/v1/member")).await;
            Some((member.name.clone(), answer.ok()?.ok()?))
        };
        let live = futures::future::join_all(status.members.iter().map(ask)).await;
        Group {
            namespace: cluster.namespace,
            name,
            status,
            live: live.into_iter().flatten().collect(),
        }
    };
    Ok(stream::iter(groups).map(look).buffered(GROUPS_AT_ONCE).collect().await)
}

fn describe(Group { namespace, name, status, live }: &Group) -> String {
    let mut text = match (&status.primary, status.term) {
        (Some(primary), Some(term)) => format!("{namespace}/{name}: {primary} leads term {term}\n"),
        _ => format!("{namespace}/{name}: no primary\n"),
    };
    let live = |pod: &str, field: &str| live.get(pod).map_or(&Value::Null, |it| &it[field]);
    let head = status.primary.as_ref().and_then(|primary| live(primary, "logIndex").as_u64());
    let rows = status.members.iter().map(|member| {
        let lag = head.zip(live(&member.name, "logIndex").as_u64());
        vec![
            member.name.clone(),
            format!("{:?}", member.role),
            if member.in_sync { "yes" } else { "no" }.into(),
            lag.map_or("?".into(), |(head, own)| head.saturating_sub(own).to_string()),
            live(&member.name, "app").as_str().unwrap_or("?").into(),
            load(member, live(&member.name, "load")),
            member.node.clone().unwrap_or_default(),
        ]
    });
    if !status.members.is_empty() {
        text += &table(&["MEMBER", "ROLE", "IN-SYNC", "LAG", "APP", "LOAD", "NODE"], rows);
    }
    if !status.history.is_empty() {
        let rows = status.history.iter().rev().take(CHANGES_SHOWN).map(|change| {
            let gap = change.gap_milliseconds.map_or("-".into(), |gap| format!("{gap}ms"));
            vec![
                change.term.to_string(),
                change.primary.clone(),
                change.cause.clone(),
                gap,
                age(change.time.0),
            ]
        });
        text = text + "\n" + &table(&["TERM", "PRIMARY", "CAUSE", "GAP", "AGE"], rows);
    }
    for condition in status.conditions.iter().filter(|condition| condition.status != "True") {
        let message = condition.message.replace('\n', "\n  ");
        _ = write!(text, "\nNot {} ({}):\n  {message}\n", condition.type_, condition.reason);
    }
    text
}

/// The member's load factor, and its performance factor unless that is 1.
fn load(member: &MemberStatus, load: &Value) -> String {
    match (load["loadFactor"].as_f64(), load["performanceFactor"].as_f64()) {
        (Some(_), _) if member.role != Role::Primary && load["worker"] != true => "-".into(),
        (Some(load), Some(1.0)) => format!("{load:.2}"),
        (Some(load), Some(factor)) => format!("{load:.2} (x{factor})"),
        _ => "?".into(),
    }
}
