//! Hands out a file once its delay has passed, for `GET /v1/objects`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use understudy_core::Instant;
use understudy_sqlite::{Continuity, Snapshot, WAL};

use crate::blocks::{Hash, Layout, mix};
use crate::directory::{Directory, Status};
use crate::engine::Engine;
use crate::error::Result;
use crate::index::Stage;
use crate::path::FilePath;
use crate::source::{Source, open_regular, snapshot};
use crate::survey::Hint;

/// How soon to ask again when there is no timer to go by.
const SOON: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Availability {
    Absent,
    /// Ask again after this long.
    Waiting(Duration),
    /// With a tag for the content, which is the same on every member. A database has none, since
    /// any of its commits will do.
    Ready(Option<u64>),
}

pub(crate) struct Opened {
    pub(crate) file: File,
    pub(crate) status: Status,
    pub(crate) tag: u64,
}

fn tag(digest: Hash, size: u64) -> u64 {
    mix(&[digest as u64, (digest >> 64) as u64, size])
}

impl Engine {
    pub(crate) fn availability(&mut self, path: &FilePath) -> Result<Availability> {
        self.check_health()?;
        let store = &mut self.store;
        let Some(root) = store.tree.owner(path).filter(|root| !root.excludes(path, false)) else {
            return Ok(Availability::Absent);
        };
        let (name, mut wait) = (store.index.name(path)?, None);
        let object = store.index.object(name.object)?;
        let version = object.map(|object| object.version).filter(|it| it.layout().is_some());
        let is_database =
            version.as_ref().and_then(|it| it.layout()).is_some_and(Layout::is_database);
        if let Some(primary) = &mut self.primary {
            let there = root.look(path).ok().flatten();
            let is_companion =
                |(parent, _): &(_, _)| crate::source::is_companion(parent, path).unwrap_or(false);
            let Some((_, status)) = there.filter(|it| it.1.kind.is_file() && !is_companion(it))
            else {
                return Ok(Availability::Absent);
            };
            if status.fingerprint != name.fingerprint && !is_database {
                store.survey.note(path.clone(), Hint { scanned: true, ..Hint::default() });
            }
            primary.absorb(store)?;
            wait = primary.schedule.get(path).map(|waiting| waiting.due - Instant::now());
            wait = wait
                .filter(|_| !(is_database && name.settled))
                .or(version.is_none().then_some(SOON));
        }
        Ok(match (wait, version) {
            (Some(wait), _) => Availability::Waiting(wait),
            (None, None) => Availability::Absent,
            (None, Some(_)) if is_database && name.shown == name.object => {
                Availability::Ready(None)
            }
            (None, Some(_)) if !name.settled || name.stage != Stage::Current => {
                Availability::Waiting(SOON)
            }
            (None, Some(version)) => Availability::Ready(Some(tag(version.digest, version.size))),
        })
    }

    /// Opens a file that is ready, or returns `None` if it has just changed. It must happen here:
    /// closing a database on another thread would release the locks of a publication.
    pub(crate) fn open_object(&self, path: &FilePath) -> io::Result<Option<Opened>> {
        let store = &self.store;
        let lookup = || {
            let name = store.index.name(path)?;
            Result::Ok(store.index.object(name.shown)?.map(|object| (object, name.fingerprint)))
        };
        let (Some(root), Some((object, fingerprint))) =
            (store.tree.owner(path), lookup().map_err(io::Error::other)?)
        else {
            return Ok(None);
        };
        let Some(parent) = root.directory(&path.parent())? else { return Ok(None) };
        let Some((file, status)) = open_regular(&parent, path.name())? else { return Ok(None) };
        let Some(layout) = object.version.layout().filter(|layout| layout.is_database()) else {
            let tag = tag(object.version.digest, object.version.size);
            return Ok((status.fingerprint == fingerprint).then_some(Opened { file, status, tag }));
        };
        let copy = tempfile::tempfile_in(&store.shared.directory)?;
        if !export(&parent, path, file, layout, &copy)? {
            return Ok(None);
        }
        let mut copy = crate::source::Plain::open(copy, layout)?;
        let tag = tag(copy.digest(layout)?, copy.size);
        Ok(Some(Opened { status: Status::of(&copy.file)?, file: copy.file, tag }))
    }
}

/// Copies a database in a committed state, as one file. False if it did not hold still for that.
fn export(
    parent: &Directory,
    path: &FilePath,
    main: File,
    layout: Layout,
    copy: &File,
) -> io::Result<bool> {
    let before = Status::of(&main)?;
    let aged = before.has_aged();
    let mut snapshot = snapshot(parent, path.name(), main.try_clone()?, layout)?;
    let mut buffer = Vec::new();
    let mut write = |snapshot: &mut Snapshot, pages: Range<u64>| {
        layout.spans(pages).try_for_each(|span| {
            let data = snapshot.data(layout, span.clone(), &mut buffer)?;
            std::os::unix::fs::FileExt::write_all_at(copy, data, span.start * layout.block_size())
        })
    };
    let pages = 0..layout.blocks_in(snapshot.size());
    write(&mut snapshot, pages)?;
    while snapshot.follows_wal() && snapshot.is_exposed() {
        let mut changed = BTreeSet::new();
        if snapshot.refresh(parent.read(path.companion(WAL).name())?, &mut changed)?
            == Continuity::Broken
        {
            return Ok(false);
        }
        changed.into_iter().try_for_each(|page| write(&mut snapshot, page..page + 1))?;
    }
    copy.set_len(snapshot.size())?;
    let still =
        aged && Status::of(&main)?.fingerprint == before.fingerprint && !snapshot.is_overtaken();
    Ok(snapshot.follows_wal() || still)
}
