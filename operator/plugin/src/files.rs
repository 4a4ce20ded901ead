//! `files`: what is waiting to be replicated, and what was set aside.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use http_body_util::BodyExt;
use hyper::Method;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use understudy_crds::status::MemberStatus;

use crate::cluster::Cluster;
use crate::terminal::{self, table};

/// A member on a dead node must not hold up the view of the others.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(5);
const ASIDE: &str = "/v1/files/aside";
const BAR_WIDTH: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    group: String,
    /// Save what this pod has set aside, as a tar archive
    #[arg(long, value_name = "POD", conflicts_with_all = ["clear", "output"])]
    fetch: Option<String>,
    /// The archive to write; by default, POD-aside.tar
    #[arg(long, value_name = "FILE", requires = "fetch")]
    archive: Option<PathBuf>,
    /// Delete what this pod has set aside
    #[arg(long, value_name = "POD", conflicts_with = "output")]
    clear: Option<String>,
    /// Do not ask before deleting
    #[arg(short, long, requires = "clear")]
    yes: bool,
    #[arg(short, long, value_parser = ["json"])]
    output: Option<String>,
}

/// Each member's report, or null if it could not be reached.
type Reports = BTreeMap<String, Value>;

pub(crate) async fn run(cluster: &Cluster, options: Options) -> anyhow::Result<()> {
    let (name, group) = (&options.group, cluster.group(&options.group).await?);
    ensure!(group.spec.has_files(), "{name} replicates no files: list some in its spec.files");
    let members = group.status.unwrap_or_default().members;
    if let Some(pod) = options.fetch.as_ref().or(options.clear.as_ref()) {
        ensure!(members.iter().any(|it| it.name == *pod), "{pod} is not a member of {name}");
    }
    if let Some(pod) = &options.fetch {
        let archive = options.archive.unwrap_or_else(|| format!("{pod}-aside.tar").into());
        return fetch(cluster, pod, archive).await;
    }
    if let Some(pod) = &options.clear {
        if !options.yes {
            terminal::confirm(&format!("Delete for good all that {pod} has set aside?"))?;
        }
        cluster.call(pod, Method::DELETE, ASIDE).await?;
        return terminal::print(&format!("{pod} has nothing set aside now.\n"));
    }
    let ask = async |member: &MemberStatus| {
        let answer = timeout(MEMBER_TIMEOUT, cluster.ask(&member.name, "/v1/files")).await;
        (member.name.clone(), answer.ok().and_then(Result::ok).unwrap_or(Value::Null))
    };
    let reports = Reports::from_iter(futures::future::join_all(members.iter().map(ask)).await);
    terminal::print(&match options.output {
        Some(_) => serde_json::to_string_pretty(&reports)? + "\n",
        None => describe(&reports),
    })
}

async fn fetch(cluster: &Cluster, pod: &str, path: PathBuf) -> anyhow::Result<()> {
    let mut body = cluster.call(pod, Method::GET, ASIDE).await?.into_body();
    let archive = tokio::fs::File::create_new(&path).await;
    let mut archive = archive.with_context(|| format!("cannot create {}", path.display()))?;
    let copied = async {
        while let Some(frame) = body.frame().await {
            archive.write_all(&frame?.into_data().unwrap_or_default()).await?;
        }
        anyhow::Ok(archive.sync_all().await?)
    };
    if let Err(error) = copied.await {
        // Half an archive could pass for a whole one, and the original then be cleared.
        tokio::fs::remove_file(&path).await?;
        return Err(error);
    }
    terminal::print(&format!("Wrote {}.\n", path.display()))
}

fn describe(reports: &Reports) -> String {
    let rows = reports.iter().map(|(pod, report)| {
        let (unshipped, lag) = match report["primary"] == true {
            true => (report["unshipped"].to_string(), seconds(&report["lag"])),
            false => ("-".into(), "-".into()),
        };
        vec![pod.clone(), state(report), unshipped, lag]
    });
    let mut text = table(&["MEMBER", "FILES", "UNSHIPPED", "LAG"], rows);

    let listed = |field: &'static str| {
        reports.iter().flat_map(move |(pod, report)| items(&report[field]).map(move |it| (pod, it)))
    };
    let waiting = listed("waiting").map(|(_, it)| {
        let why = match it["shipped"] == true {
            true => "changed lately; replicas hold it for a failover",
            false => "changed lately; only the primary has it",
        };
        vec![word(&it["path"]), seconds(&it["dueIn"]), why.into()]
    });
    section(&mut text, &["WAITING", "SHOWN-IN", "WHY"], waiting.collect());
    let aside = listed("setAside").map(|(pod, it)| {
        let paths = Vec::from_iter(items(&it["paths"]).take(3).map(word)).join(", ");
        let more = if it["files"].as_u64() > Some(3) { ", ..." } else { "" };
        vec![
            word(&it["name"]),
            pod.clone(),
            it["files"].to_string(),
            size(&it["bytes"]),
            paths + more,
        ]
    });
    section(&mut text, &["SET-ASIDE", "MEMBER", "FILES", "SIZE", "PATHS"], aside.collect());
    for (pod, problem) in listed("problems") {
        _ = write!(
            text,
            "\n{pod} ({}):\n  {}\n",
            word(&problem["reason"]),
            word(&problem["message"])
        );
    }
    text
}

fn state(report: &Value) -> String {
    let copy = &report["copy"];
    if let Some((done, total)) = copy["done"].as_u64().zip(copy["total"].as_u64()) {
        let share = (done as f64 / total.max(1) as f64).min(1.0);
        let bar = "#".repeat((share * BAR_WIDTH as f64) as usize);
        return format!("[{bar:.<BAR_WIDTH$}] {:.0}% of {}", share * 100.0, size(&copy["total"]));
    }
    match (report["primary"].as_bool(), report["complete"] == true) {
        (None, _) => "unreachable",
        (Some(true), _) => "source",
        (_, true) => "complete",
        (_, false) => "incomplete",
    }
    .into()
}

fn section(text: &mut String, header: &[&str], rows: Vec<Vec<String>>) {
    if !rows.is_empty() {
        _ = write!(text, "\n{}", table(header, rows));
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn word(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn seconds(value: &Value) -> String {
    format!("{:.1}s", value.as_f64().unwrap_or_default())
}

fn size(value: &Value) -> String {
    let bytes = value.as_u64().unwrap_or_default();
    match (bytes.max(1).ilog2() / 10).min(4) as usize {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB"][power - 1];
            format!("{:.1} {unit}", bytes as f64 / (1_u64 << (10 * power)) as f64)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_copy_under_way_has_a_bar() {
        let report = json!({"primary": false, "copy": {"done": 1 << 29, "total": 1_u64 << 31}});
        assert_eq!(super::state(&report), "[#####...............] 25% of 2.0 GiB");
    }
}
