//! `sessions`: who is connected, for how long and holding what; and ending a session.

use std::time::Duration;

use anyhow::{Context, anyhow};
use hyper::Method;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;
use understudy_crds::status::Role;

use crate::cluster::Cluster;
use crate::terminal::{self, age, table};

const SESSIONS: &str = "/v1/admin/sessions";
/// After this, the next member is asked.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Options {
    group: String,
    /// End this session, which removes its keys and frees its locks
    #[arg(long, value_name = "SESSION", conflicts_with = "output")]
    end: Option<String>,
    /// Do not ask before ending it
    #[arg(short, long, requires = "end")]
    yes: bool,
    #[arg(short, long, value_parser = ["json"])]
    output: Option<String>,
}

#[derive(Deserialize)]
struct Listing {
    stale: bool,
    sessions: Vec<Session>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Session {
    number: String,
    client: String,
    member: String,
    timeout: String,
    age_seconds: u32,
    ephemeral_keys: usize,
    watches: usize,
    holds: Vec<String>,
    awaits: Vec<String>,
}

pub(crate) async fn run(cluster: &Cluster, options: Options) -> anyhow::Result<()> {
    let (pod, json) = fetch(cluster, &options.group).await?;
    if options.output.is_some() {
        return terminal::print(&format!("{json:#}\n"));
    }
    let Listing { stale, mut sessions } = serde_json::from_value(json)?;
    if let Some(number) = options.end {
        let session = sessions.iter().find(|it| it.number == number).with_context(|| {
            format!("there is no session {number:?}: take one from the SESSION column")
        })?;
        if !options.yes {
            let warning = "Its locks pass on at once, even if its client is still working. End it?";
            terminal::confirm(&format!("{}\n{warning}", describe([session])))?;
        }
        cluster.call(&pod, Method::DELETE, &format!("{SESSIONS}/{number}")).await?;
        return terminal::print(&format!("Ended session {number}.\n"));
    }
    if stale {
        eprintln!("{pod} reaches no primary, so this may be out of date.");
    }
    if sessions.is_empty() {
        eprintln!("No sessions.");
        return Ok(());
    }
    sessions.sort_by_key(|session| std::cmp::Reverse(session.age_seconds));
    terminal::print(&describe(&sessions))
}

/// The listing of the first member that answers, and its name. Every member has all sessions.
async fn fetch(cluster: &Cluster, group: &str) -> anyhow::Result<(String, Value)> {
    let mut members = cluster.group(group).await?.status.unwrap_or_default().members;
    members.sort_by_key(|member| (member.role != Role::Primary, !member.in_sync));
    let mut failure = anyhow!("{group} has no members");
    for member in members {
        let answer = timeout(MEMBER_TIMEOUT, cluster.ask(&member.name, SESSIONS)).await;
        match answer.unwrap_or_else(|_| Err(anyhow!("{} does not answer", member.name))) {
            Ok(listing) => return Ok((member.name, listing)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

fn describe<'a>(sessions: impl IntoIterator<Item = &'a Session>) -> String {
    let or_dash = |text: String| if text.is_empty() { "-".into() } else { text };
    let rows = sessions.into_iter().map(|session| {
        vec![
            session.number.clone(),
            or_dash(session.client.clone()),
            session.member.clone(),
            age(Timestamp::now() - Duration::from_secs(session.age_seconds.into())),
            session.timeout.clone(),
            session.ephemeral_keys.to_string(),
            session.watches.to_string(),
            or_dash(session.holds.join(",")),
            or_dash(session.awaits.join(",")),
        ]
    });
    let header =
        ["SESSION", "CLIENT", "MEMBER", "AGE", "TIMEOUT", "KEYS", "WATCHES", "HOLDS", "AWAITS"];
    table(&header, rows)
}
