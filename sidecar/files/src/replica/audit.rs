//! Finds what was changed on a replica by anyone but Understudy, sets it aside, and has the group's
//! version restored. To a deposed primary, its own unshipped changes are just that.

use rustix::fs::FileType;

use super::publish::finish_directory;
use super::stage::{open_base, rehash};
use crate::aside::{Manner, set_aside};
use crate::change::Kind;
use crate::directory::{Directory, Meta, Status};
use crate::error::Result;
use crate::index::{Name, OUTDATED, Object, Stage};
use crate::path::FilePath;
use crate::source::{self, is_companion, layout_of, open_regular};
use crate::store::Store;
use crate::survey::Hint;
use crate::tree::Root;

/// Looks into every hint that there is. Returns whether anything must be published again.
pub(super) fn finish(store: &mut Store) -> Result<bool> {
    store.survey.drain(&store.tree)?;
    let mut damaged = false;
    loop {
        store.survey.catch_up(&store.tree, &store.index)?;
        if store.survey.found.is_empty() && !store.survey.is_behind() {
            break;
        }
        for path in std::mem::take(&mut store.survey.found).into_keys() {
            damaged |= inspect(store, &path)?;
        }
    }
    if damaged {
        store.checkpoint()?;
    }
    Ok(damaged)
}

fn inspect(store: &mut Store, path: &FilePath) -> Result<bool> {
    let Some(root) = store.tree.owner(path) else { return Ok(false) };
    let name = store.index.name(path)?;
    let there = root.look(path)?;
    let is_directory = there.as_ref().is_some_and(|(_, status)| status.kind == FileType::Directory);
    if root.excludes(path, is_directory) {
        return Ok(false);
    }
    let intact = match (&there, name.shown) {
        (None, shown) => shown.is_none(),
        (Some((directory, _)), None) => is_companion(directory, path)? || holds_a_root(store, path),
        (Some((directory, status)), Some(_)) => is_intact(store, directory, &name, status)?,
    };
    if !intact {
        give_up(store, &root, name)?;
    }
    Ok(!intact)
}

fn holds_a_root(store: &Store, path: &FilePath) -> bool {
    store.tree.roots.iter().any(|root| root.path.within(path).is_some())
}

/// A change of mode or time alone is undone here.
fn is_intact(store: &Store, directory: &Directory, name: &Name, status: &Status) -> Result<bool> {
    let leaf = name.path.name();
    let fingerprint = |status: &Status| directory.fingerprint_with_wal(leaf, status);

    if status.fingerprint == name.fingerprint && !may_have_wal(directory, name)? {
        return Ok(true);
    }
    let Some(mut object) = store.index.object(name.shown)? else {
        return Ok(status.kind == FileType::Directory || fingerprint(status)? == name.fingerprint);
    };
    let layout = match &object.version.kind {
        Kind::Directory if status.kind == FileType::Directory => {
            return finish_directory(store, &name.path, false).map(|()| true);
        }
        Kind::Directory => return Ok(false),
        Kind::Symlink(target) => return Ok(directory.link_target(leaf)?.as_ref() == Some(target)),
        Kind::File(layout) => *layout,
    };
    let current = |status: &Status| {
        if layout.is_database() { fingerprint(status) } else { Ok(status.fingerprint) }
    };
    if current(status)? == name.fingerprint {
        return Ok(true);
    }
    if status.meta.mode & 0o400 == 0 {
        directory.set_meta(leaf, status, Meta { mode: object.version.meta.mode, ..status.meta })?;
    }
    let Some(mut source) = source::open(directory, leaf, layout)? else { return Ok(false) };
    store.shared.metrics.read_bytes.inc_by(source.size());
    let current_size = name.stage == Stage::Current && !object.is_missing();
    if (current_size && source.size() != object.version.size)
        || Some(source.digest(layout)?) != object.base
    {
        return Ok(false);
    }
    if name.stage == Stage::Current {
        directory.set_meta(leaf, status, object.version.meta)?;
    }
    let Some(status) = directory.status(leaf)? else { return Ok(false) };
    let fingerprint = current(&status)?;
    object.seen = Some((Object::identity(object.version.root, &status), fingerprint));
    store.index.put(&object)?;
    store.index.put_name(&Name { fingerprint, ..name.clone() })?;
    Ok(true)
}

fn may_have_wal(directory: &Directory, name: &Name) -> Result<bool> {
    Ok(directory.status(name.path.companion(understudy_sqlite::WAL).name())?.is_some())
}

/// Sets aside whatever is at the name's path. Its blocks are salvaged first, so that only those
/// which differ have to be fetched.
pub(super) fn give_up(store: &mut Store, root: &Root, mut name: Name) -> Result {
    let there = root.look(&name.path)?;
    if let Some(mut object) = store.index.object(name.shown)?.filter(|it| it.base.is_some()) {
        let elsewhere = store.index.showing(object.id)?.len() > 1;
        let overwritten = there.as_ref().zip(object.seen).is_some_and(|((_, status), seen)| {
            Object::identity(object.version.root, status) == seen.0
        });
        if overwritten || !elsewhere {
            let base = open_base(store, &object)?;
            rehash(store, &mut object, base)?;
        }
    }
    (name.shown, name.stage) = (None, Stage::Pending);
    if let Some((directory, status)) = &there {
        let file = open_regular(directory, name.path.name()).ok().flatten();
        let in_use = store.tree.hot
            && file.map_or(Ok(false), |(file, _)| layout_of(&file).map(|it| it.is_database()))?;
        set_aside(root, directory, &name.path, if in_use { Manner::Copy } else { Manner::Move })?;
        store.shared.metrics.set_aside.inc();
        if in_use {
            // The group's version will be written into it, under the app's open connections.
            name.fingerprint = directory.fingerprint_with_wal(name.path.name(), status)?;
            (name.shown, name.settled) = (Some(OUTDATED), name.settled && name.object.is_some());
        }
    }
    store.index.put_name(&name)?;
    for child in store.index.children(&name.path)? {
        store.survey.note(child.path, Hint::default());
    }
    store.survey.note(name.path.parent(), Hint::default());
    Ok(())
}
