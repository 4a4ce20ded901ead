//! Answers kubectl's requests for completion.

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches};
use kube::ResourceExt;
use understudy_crds::ReplicationGroup;

use crate::Arguments;
use crate::cluster::{Cluster, Connection};

pub(crate) const SCRIPT: &str = "#!/bin/sh\nexec kubectl-understudy __complete -- \"$@\"\n";
/// Tells the shell not to offer file names.
const NO_FILES: &str = ":4\n";

/// `words` end with the one that is being typed.
pub(crate) async fn suggest(words: Vec<String>) -> String {
    let typed = words.last().cloned().unwrap_or_default();
    let line: Vec<OsString> =
        ["understudy".into()].into_iter().chain(words).map(Into::into).collect();
    let known = clap_complete::engine::complete(
        &mut Arguments::command(),
        line.clone(),
        line.len() - 1,
        None,
    );
    let known = known.into_iter().flatten().filter(|it| !it.is_hide_set());
    let mut all: Vec<_> = known.map(|it| it.get_value().to_string_lossy().into_owned()).collect();
    all.retain(|word| word.starts_with('-') == typed.starts_with('-'));
    if all.is_empty() {
        all = names(&line[..line.len() - 1]).await.unwrap_or_default();
    }
    all.iter().filter(|it| it.starts_with(&typed)).fold(String::new(), |text, it| text + it + "\n")
        + NO_FILES
}

/// The namespace's groups or, once the line names one, that group's pods.
async fn names(line: &[OsString]) -> Option<Vec<String>> {
    let matches = Arguments::command().ignore_errors(true).try_get_matches_from(line).ok()?;
    let cluster = Cluster::connect(&Connection::from_arg_matches(&matches).ok()?).await.ok()?;
    if let Ok(Some(group)) = matches.subcommand()?.1.try_get_one::<String>("group") {
        let members = cluster.group(group).await.ok()?.status?.members;
        return Some(members.into_iter().map(|member| member.name).collect());
    }
    let groups = cluster.api::<ReplicationGroup>().list(&Default::default()).await.ok()?;
    Some(groups.iter().map(ResourceExt::name_any).collect())
}
