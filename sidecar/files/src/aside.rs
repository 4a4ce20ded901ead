//! Data that a member has to give up. It is moved to `.understudy/aside/<time>/<its path>`, and
//! stays there until a person clears it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, iter};

use jiff::Timestamp;
use tracing::warn;
use understudy_sqlite::COMPANIONS;

use crate::directory::Directory;
use crate::error::if_present;
use crate::path::{FilePath, companion, components};
use crate::report::{MAX_LISTED, SetAside};
use crate::source::is_companion;
use crate::tree::{HOME, Root, Tree};

const ASIDE: &str = "aside";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    Move,
    /// For a database that the app may have open.
    Copy,
}

/// Sets `path` aside, with its journal if it is a database. `parent` holds it.
pub(crate) fn set_aside(
    root: &Root,
    parent: &Directory,
    path: &FilePath,
    manner: Manner,
) -> io::Result<()> {
    let mut names = vec![path.name().to_vec()];
    for suffix in COMPANIONS {
        let name = companion(path.name(), suffix);
        if parent.status(&name)?.is_some() && is_companion(parent, &path.companion(suffix))? {
            names.push(name);
        }
    }
    let now = Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
    for batch in iter::once(now.clone()).chain((2..).map(|number| format!("{now}-{number}"))) {
        let steps = [HOME, ASIDE, &batch].map(str::as_bytes);
        let target = match root.volume.make(steps.into_iter().chain(components(path.split().0))) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => continue,
            other => other?,
        };
        if target.status(path.name())?.is_some() {
            continue;
        }
        parent.unlock()?;
        target.unlock()?;
        for name in &names {
            match manner {
                Manner::Move => parent.rename(name, &target, name)?,
                Manner::Copy => parent.copy(name, &target, name)?,
            }
        }
        warn!(%path, batch, "set aside");
        break;
    }
    Ok(())
}

/// The batches on every volume.
fn batches(tree: &Tree) -> io::Result<Vec<fs::DirEntry>> {
    let homes: BTreeSet<PathBuf> =
        tree.roots.iter().map(|root| root.volume_path.join(HOME)).collect();
    let mut batches = Vec::new();
    for home in homes {
        for batch in if_present(fs::read_dir(home.join(ASIDE)))?.into_iter().flatten() {
            batches.push(batch?);
        }
    }
    Ok(batches)
}

pub(crate) fn exists(tree: &Tree) -> bool {
    batches(tree).is_ok_and(|batches| !batches.is_empty())
}

pub(crate) fn list(tree: &Tree) -> io::Result<Vec<SetAside>> {
    let mut listed = BTreeMap::<String, SetAside>::new();
    for batch in batches(tree)? {
        let name = batch.file_name().to_string_lossy().into_owned();
        let summary =
            listed.entry(name.clone()).or_insert(SetAside { name, ..SetAside::default() });
        walk(&batch.path(), &mut |path, metadata| {
            if !metadata.is_dir() {
                (summary.files, summary.bytes) =
                    (summary.files + 1, summary.bytes + metadata.len());
                let original = path.strip_prefix(batch.path()).unwrap_or(path);
                summary.paths.push(FilePath::from(original).to_string());
                summary.paths.truncate(MAX_LISTED);
            }
            Ok(())
        })?;
    }
    Ok(listed.into_values().rev().take(MAX_LISTED).collect())
}

/// Writes everything as one tar archive.
pub(crate) fn archive(tree: &Tree, out: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    archive.follow_symlinks(false);
    for batch in batches(tree)? {
        let parent = batch.path().with_file_name("");
        walk(&batch.path(), &mut |path, metadata| {
            if metadata.is_dir() || metadata.is_file() || metadata.is_symlink() {
                archive.append_path_with_name(path, path.strip_prefix(&parent).unwrap_or(path))?;
            }
            Ok(())
        })?;
    }
    archive.into_inner()?.flush()
}

pub(crate) fn clear(tree: &Tree) -> io::Result<()> {
    for batch in batches(tree)? {
        walk(&batch.path(), &mut |path, metadata| match metadata.is_dir() {
            true => fs::set_permissions(path, fs::Permissions::from_mode(0o700)),
            false => Ok(()),
        })?;
        fs::remove_dir_all(batch.path())?;
    }
    Ok(())
}

fn walk(
    top: &Path,
    visit: &mut dyn FnMut(&Path, &fs::Metadata) -> io::Result<()>,
) -> io::Result<()> {
    for entry in fs::read_dir(top)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        visit(&entry.path(), &metadata)?;
        if metadata.is_dir() {
            walk(&entry.path(), visit)?;
        }
    }
    Ok(())
}
