//! Finds the paths at which the disk may differ from the index: by events, and by scans behind them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::time::Duration;

use rustix::fs::FileType;
use rustix::fs::inotify::ReadFlags;
use understudy_core::Instant;
use understudy_sqlite::WAL;

use crate::Error;
use crate::error::Result;
use crate::index::Index;
use crate::path::{FilePath, companion};
use crate::tree::Tree;
use crate::watcher::{Event, Watcher};

/// Routine scans keep this far apart, and take at most this share of the time.
const SCAN_INTERVAL: Duration = Duration::from_secs(10);
const SCAN_SHARE: u32 = 200;
/// The same for directories that only scans can see.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const POLL_SHARE: u32 = 10;

/// Why a path deserves a look.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hint {
    /// An event said that it changed, which starts its delay again.
    pub(crate) changed: bool,
    /// Read it, whatever its timestamps say.
    pub(crate) written: bool,
    /// Read all of it, whatever that costs.
    pub(crate) thorough: bool,
    /// Whether the app has it open for writing, if the last event says.
    pub(crate) open: Option<bool>,
    /// A scan found it changed.
    pub(crate) scanned: bool,
    /// It seems to be a database, whose commits wait for no delay.
    pub(crate) database: bool,
    /// Its last version may have been read wrongly, so do not build on that.
    pub(crate) doubted: bool,
}

impl Hint {
    pub(crate) fn merge(&mut self, later: Self) {
        self.changed |= later.changed;
        self.written |= later.written;
        self.thorough |= later.thorough;
        self.open = later.open.or(self.open);
        self.scanned |= later.scanned;
        self.database |= later.database;
        self.doubted |= later.doubted;
    }
}

pub(crate) type Hints = BTreeMap<FilePath, Hint>;

pub(crate) struct Survey {
    pub(crate) watcher: Watcher,
    /// What has been found. The member's role takes it from here.
    pub(crate) found: Hints,
    /// Paths that are known to be databases, whose journals need no look of their own.
    pub(crate) databases: HashSet<FilePath>,
    pub(crate) unwatched: BTreeSet<FilePath>,
    /// Directories that could not be listed, and why.
    pub(crate) unreadable: BTreeMap<FilePath, String>,
    /// Events have been lost since this was last cleared.
    pub(crate) overflowed: bool,
    /// Directories in which changes may have gone unseen. Nothing is certain until they are scanned.
    urgent: BTreeSet<FilePath>,
    routine: BTreeSet<FilePath>,
    routine_cost: Duration,
    next_routine: Instant,
    next_poll: Instant,
}

impl Survey {
    pub(crate) fn new(watcher: Watcher) -> Self {
        Self {
            watcher,
            found: Hints::new(),
            databases: HashSet::new(),
            unwatched: BTreeSet::new(),
            unreadable: BTreeMap::new(),
            overflowed: false,
            urgent: BTreeSet::new(),
            routine: BTreeSet::new(),
            routine_cost: Duration::ZERO,
            next_routine: Instant::now() + SCAN_INTERVAL,
            next_poll: Instant::ZERO,
        }
    }

    pub(crate) fn note(&mut self, path: FilePath, hint: Hint) {
        self.found.entry(path).or_default().merge(hint);
    }

    pub(crate) fn rescan(&mut self, directory: FilePath) {
        self.urgent.insert(directory);
    }

    pub(crate) fn rescan_all(&mut self, tree: &Tree) {
        self.urgent = tree.roots.iter().map(|root| root.path.clone()).collect();
    }

    pub(crate) fn is_behind(&self) -> bool {
        !self.urgent.is_empty()
    }

    pub(crate) fn drain(&mut self, tree: &Tree) -> Result {
        for event in self.watcher.drain()? {
            match event {
                Event::Entry(path, flags) => self.interpret(tree, path, flags),
                Event::Gone(path) if tree.owner(&path).is_none() => self.rescan(path),
                Event::Gone(_) => {}
                Event::Overflow => {
                    self.overflowed = true;
                    self.rescan_all(tree);
                }
            }
        }
        Ok(())
    }

    fn interpret(&mut self, tree: &Tree, path: FilePath, flags: ReadFlags) {
        let Some(root) = tree.owner(&path) else { return };
        let is_directory = flags.contains(ReadFlags::ISDIR);
        let (written, closed) =
            (flags.contains(ReadFlags::MODIFY), flags.contains(ReadFlags::CLOSE_WRITE));
        let arrived = flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        let left = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);

        if let Some(database) =
            path.database().filter(|it| !is_directory && !root.excludes(it, false))
        {
            let known = self.databases.contains(&database);
            self.note(database, Hint { changed: !closed, database: true, ..Hint::default() });
            if known {
                return;
            }
        }
        if root.excludes(&path, is_directory) {
            return;
        }
        if (arrived || left) && path.split().0 != root.path.as_bytes() {
            self.note(path.parent(), Hint { changed: true, ..Hint::default() });
        }
        if is_directory && arrived {
            self.rescan(path.clone());
        }
        let open = (written || closed || arrived).then_some(written);
        let database = self.databases.contains(&path);
        self.note(path, Hint { changed: !closed, written, open, database, ..Hint::default() });
    }

    /// Scans one of the directories that cannot wait.
    pub(crate) fn catch_up(&mut self, tree: &Tree, index: &Index) -> Result {
        if let Some(directory) = self.urgent.pop_first() {
            let subdirectories = self.scan(tree, index, &directory)?;
            self.urgent.extend(subdirectories);
        }
        Ok(())
    }

    /// Scans the directories that have no watch.
    pub(crate) fn poll(&mut self, tree: &Tree, index: &Index) -> Result {
        if self.unwatched.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        for directory in self.unwatched.clone() {
            let subdirectories = self.scan(tree, index, &directory)?.into_iter();
            self.urgent.extend(subdirectories.filter(|it| self.found.contains_key(it)));
        }
        let now = Instant::now();
        self.next_poll = now + POLL_INTERVAL.max((now - started) * POLL_SHARE);
        Ok(())
    }

    /// Does a little of the scanning that is due. Returns true when a routine scan begins.
    pub(crate) fn patrol(&mut self, tree: &Tree, index: &Index, now: Instant) -> Result<bool> {
        if now >= self.next_poll {
            self.poll(tree, index)?;
        }
        let begins = now >= self.next_routine;
        if begins {
            self.routine = tree.roots.iter().map(|root| root.path.clone()).collect();
            (self.routine_cost, self.next_routine) = (Duration::ZERO, Instant::NEVER);
        }
        if let Some(directory) = self.routine.pop_first() {
            let subdirectories = self.scan(tree, index, &directory)?;
            self.routine.extend(subdirectories);
            self.routine_cost += Instant::now() - now;
        }
        if self.routine.is_empty() && self.next_routine == Instant::NEVER {
            self.next_routine = now + SCAN_INTERVAL.max(self.routine_cost * SCAN_SHARE);
        }
        Ok(begins)
    }

    pub(crate) fn next_wake(&self) -> Instant {
        let poll = if self.unwatched.is_empty() { Instant::NEVER } else { self.next_poll };
        if self.routine.is_empty() { self.next_routine.min(poll) } else { Instant::ZERO }
    }

    /// Returns the subdirectories. One that cannot be listed is not taken for empty.
    fn scan(&mut self, tree: &Tree, index: &Index, path: &FilePath) -> Result<Vec<FilePath>> {
        self.unreadable.remove(path);
        self.unwatched.remove(path);
        match self.compare(tree, index, path) {
            Err(Error::Io(error)) => {
                self.unreadable.insert(path.clone(), error.to_string());
                Ok(Vec::new())
            }
            other => other,
        }
    }

    fn compare(&mut self, tree: &Tree, index: &Index, path: &FilePath) -> Result<Vec<FilePath>> {
        let Some(root) = tree.containing(path) else { return Ok(Vec::new()) };
        let directory = match root.directory(path)? {
            Some(directory) => directory,
            None if root.path == *path => root.recreate()?,
            None => return Ok(Vec::new()),
        };
        // The watch comes first, so that whatever the listing misses makes an event.
        if !self.watcher.watch(&directory, path) {
            self.unwatched.insert(path.clone());
        }
        let shown = index.children(path)?.into_iter().filter(|name| name.shown.is_some());
        let known: HashMap<_, _> = shown.map(|name| (name.path, name.fingerprint)).collect();
        let mut present = HashSet::new();
        let names: HashSet<_> = directory.names()?.into_iter().collect();
        let scanned = Hint { scanned: true, ..Hint::default() };
        let mut subdirectories = Vec::new();

        for name in &names {
            let child = path.join(name);
            let status = match directory.status(name) {
                Err(error) if error.kind() != io::ErrorKind::PermissionDenied => {
                    self.note(child, scanned);
                    continue;
                }
                other => other?,
            };
            let Some(status) = status.filter(|it| it.is_replicable()) else { continue };
            let is_directory = status.kind == FileType::Directory;
            if tree.owner(&child).is_none() || root.excludes(&child, is_directory) {
                continue;
            }
            if is_directory {
                subdirectories.push(child.clone());
            }
            let Some((key, &recorded)) = known.get_key_value(&child) else {
                if !crate::source::is_companion(&directory, &child).unwrap_or(false) {
                    self.note(child, scanned);
                }
                continue;
            };
            present.insert(key);
            let has_wal =
                names.contains(&companion(name, WAL)) && !known.contains_key(&child.companion(WAL));
            let fingerprint = if has_wal {
                directory.fingerprint_with_wal(name, &status)?
            } else {
                status.fingerprint
            };
            if fingerprint != recorded {
                self.note(child, scanned);
            }
        }
        for vanished in known.keys().filter(|path| !present.contains(path)) {
            self.note(vanished.clone(), scanned);
        }
        Ok(subdirectories)
    }
}
