//! The first half of publishing: gets each name's new file ready, changing nothing that is shown.
//!
//! A checkpoint then records the intent, so that [`publish`](super::publish) can finish after a
//! crash.

use understudy_sqlite::WAL;

use super::publish::{self, carry_out};
use super::stage::{open_base, rehash};
use crate::blocks::Layout;
use crate::change::{Kind, ObjectId};
use crate::error::Result;
use crate::index::{Index, Name, OUTDATED, Object, Stage};
use crate::path::{FilePath, companion};
use crate::store::{Store, kept_name};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// Whatever has waited out its delay.
    Due,
    /// Everything, since this member is about to lead. Large files are patched instead of copied.
    Promotion,
}

/// Returns whether a database was locked, and is still to be published.
pub(crate) fn publish(store: &mut Store, occasion: Occasion) -> Result<bool> {
    let (mut postponed, mut published) = (false, false);
    // Every path begins with a slash, so these sort after and before all of them.
    let (last, first) = (FilePath::from_parts(b"0", b""), FilePath::default());
    let removals = (Index::removals_before as fn(&Index, &FilePath) -> _, last);
    for (page, mut cursor) in [removals, (Index::pending_after, first)] {
        loop {
            let names = page(&store.index, &cursor)?;
            let Some(last) = names.last() else { break };
            cursor = last.path.clone();
            let (mut intended, mut parent) = (false, FilePath::default());
            for name in names.into_iter().filter(|it| it.settled || occasion == Occasion::Promotion)
            {
                if name.object.is_some() && name.path.split().0 != parent.as_bytes() {
                    parent = name.path.parent();
                    intend_directory(store, &parent, occasion)?;
                }
                intended |= intend(store, &name.path, occasion)?;
            }
            if intended {
                store.checkpoint()?;
                let outcome = carry_out(store)?;
                (postponed, published) =
                    (postponed | outcome.postponed, published | outcome.files_changed);
            }
        }
    }
    if published && store.tree.hot && occasion == Occasion::Due {
        store.shared.published.notify_one();
    }
    Ok(postponed)
}

/// A directory is shown as soon as anything in it is.
fn intend_directory(store: &mut Store, path: &FilePath, occasion: Occasion) -> Result {
    let name = store.index.name(path)?;
    if name.stage == Stage::Pending && name.object.is_some() && name.object != name.shown {
        intend_directory(store, &path.parent(), occasion)?;
        intend(store, path, occasion)?;
    }
    Ok(())
}

fn intend(store: &mut Store, path: &FilePath, occasion: Occasion) -> Result<bool> {
    let mut name = store.index.name(path)?;
    if name.stage != Stage::Pending {
        return Ok(false);
    }
    let mut object = store.index.object(name.object)?;
    if let Some(object) = object.as_mut().filter(|object| object.version.layout().is_some()) {
        let needs_copy = match object.staged {
            _ if object.base.is_none() || object.is_missing() => false,
            true => !is_patchable(store, &name, object, occasion)?,
            false => displaces_hot_database(store, &name, object)?,
        };
        if needs_copy {
            let base = open_base(store, object)?;
            rehash(store, object, base)?;
            name = store.index.name(path)?;
        }
        if object.is_missing() {
            return Ok(false);
        } else if !object.staged && name.shown != name.object {
            keep(store, object.id)?;
        }
    }
    if let Some(displaced) = name.shown.filter(|_| name.shown != name.object) {
        if store.index.showing(displaced)?.iter().all(|other| other.object != other.shown) {
            keep(store, displaced)?;
        }
        if object.is_none_or(|object| object.version.kind != Kind::Directory) {
            for below in store.index.below(path)? {
                intend(store, &below.path, occasion)?;
            }
        }
    }
    store.index.set_stage(path, Stage::Publishing)?;
    Ok(true)
}

/// Whether the staged blocks may be written into the file that is shown.
fn is_patchable(store: &Store, name: &Name, object: &Object, occasion: Occasion) -> Result<bool> {
    let is_database = object.version.layout().is_some_and(|layout| {
        layout.is_database()
            && object.version.size > 0
            && object.version.size.is_multiple_of(layout.block_size())
    });
    if name.shown != name.object || !(is_database || occasion == Occasion::Promotion) {
        return Ok(false);
    }
    let root = store.tree.root(object.version.root)?;
    let alone = store.index.names_of(object.id)?.len() == 1;
    Ok(alone
        && root.look(&name.path)?.is_some_and(|(_, it)| it.links == 1 && it.meta.mode & 0o200 != 0))
}

/// Whether a database is being renamed over another that a Hot app may have open. Its pages must
/// then be written into that file, from a copy.
fn displaces_hot_database(store: &Store, name: &Name, object: &Object) -> Result<bool> {
    let is_database = object.version.layout().is_some_and(Layout::is_database);
    let displaces = name.shown.is_some() && name.shown != name.object;
    Ok(store.tree.hot && is_database && displaces && store.index.names_of(object.id)?.len() == 1)
}

/// Links the object's base into the staging area, if it still has use for one.
fn keep(store: &mut Store, id: ObjectId) -> Result {
    let object = store.index.object(Some(id).filter(|id| *id != OUTDATED))?;
    let Some(object) = object.filter(|it| it.version.layout().is_some() && it.base.is_some())
    else {
        return Ok(());
    };
    let root = store.tree.root(object.version.root)?;
    for name in store.index.showing(id)? {
        if let Some((parent, _)) = root.look(&name.path)? {
            if parent.status(&companion(name.path.name(), WAL))?.is_some() {
                publish::checkpoint_database(&root, &name.path, &object);
            }
            parent.link(name.path.name(), &root.staged, &kept_name(id))?;
            store.wrote(&object);
            break;
        }
    }
    Ok(())
}
