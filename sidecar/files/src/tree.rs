//! Where the replicated paths lie on this member.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

use crate::blocks::hash;
use crate::directory::{Directory, Status};
use crate::error::Result;
use crate::path::{FilePath, components};
use crate::{Config, Delays, Error, Replicated};

/// Understudy's own directory at the root of each volume.
pub(crate) const HOME: &str = ".understudy";

/// Names a replicated directory in the same way on every member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RootId(pub(crate) u32);

pub(crate) struct Root {
    pub(crate) id: RootId,
    pub(crate) path: FilePath,
    pub(crate) delays: Delays,
    pub(crate) volume: Directory,
    pub(crate) volume_path: PathBuf,
    /// Content that has arrived and is not shown yet. It is published by renaming.
    pub(crate) staged: Directory,
    /// Large changes that wait for their log entries.
    pub(crate) parcels: Directory,
    inside: FilePath,
    exclude: Gitignore,
}

impl Root {
    fn open(config: &Replicated) -> Result<Self> {
        let path = FilePath::from(&*config.path);
        let invalid = |error| Error::Config(format!("an exclude of {path} is invalid: {error}"));
        let mut patterns = GitignoreBuilder::new("");
        for pattern in &config.exclude {
            patterns.add_line(None, pattern).map_err(invalid)?;
        }
        let exclude = patterns.build().map_err(invalid)?;

        let inside = FilePath::from(&*config.inside);
        let open = || {
            let volume = Directory::open(&config.volume)?;
            volume.make(components(inside.as_bytes()))?;
            let work = |name: &str| volume.make([HOME.as_bytes(), name.as_bytes()]);
            io::Result::Ok((work("staged")?, work("parcels")?, volume))
        };
        let (staged, parcels, volume) = open().map_err(|error| {
            Error::Config(format!(
                "cannot write to the volume of {path}: {error}; \
                 make it writable for the app's runAsUser, for instance with fsGroup"
            ))
        })?;
        // Staged files have their own modes, but not the protection of their directories'.
        let _ = rustix::fs::fchmod(&staged, rustix::fs::Mode::RWXU);
        let (id, delays) = (RootId(hash(path.as_bytes(), 0) as u32), config.delays);
        let volume_path = config.volume.canonicalize()?;
        Ok(Self { id, path, delays, volume, volume_path, staged, parcels, inside, exclude })
    }

    fn steps<'a>(&'a self, path: &'a FilePath) -> impl Iterator<Item = &'a [u8]> {
        let relative = path.within(&self.path).unwrap_or_default();
        components(self.inside.as_bytes()).chain(components(relative))
    }

    /// `None` if there is no directory at `path`, or a symlink leads there.
    pub(crate) fn directory(&self, path: &FilePath) -> io::Result<Option<Directory>> {
        self.volume.descend(self.steps(path))
    }

    /// Makes the replicated directory again, should somebody have removed it.
    pub(crate) fn recreate(&self) -> io::Result<Directory> {
        self.volume.make(self.steps(&self.path))
    }

    /// The directory that holds `path`, and what is there.
    pub(crate) fn look(&self, path: &FilePath) -> io::Result<Option<(Directory, Status)>> {
        let Some(parent) = self.directory(&path.parent())? else { return Ok(None) };
        Ok(parent.status(path.name())?.filter(Status::is_replicable).map(|status| (parent, status)))
    }

    /// For SQLite, which opens files by name.
    pub(crate) fn real_path(&self, path: &FilePath) -> PathBuf {
        self.steps(path)
            .fold(self.volume_path.clone(), |real, name| real.join(OsStr::from_bytes(name)))
    }

    pub(crate) fn excludes(&self, path: &FilePath, is_directory: bool) -> bool {
        let relative = Path::new(OsStr::from_bytes(path.within(&self.path).unwrap_or_default()));
        self.steps(path).next().is_some_and(|top| top == HOME.as_bytes() || top == b"lost+found")
            || (!self.exclude.is_empty()
                && self.exclude.matched_path_or_any_parents(relative, is_directory).is_ignore())
    }
}

pub(crate) struct Tree {
    /// The deepest come first, so that a nested directory has its own settings.
    pub(crate) roots: Vec<Arc<Root>>,
    pub(crate) hot: bool,
}

impl Tree {
    pub(crate) fn open(config: &Config) -> Result<Self> {
        let roots = config.paths.iter().map(|path| Root::open(path).map(Arc::new));
        let mut roots = roots.collect::<Result<Vec<_>>>()?;
        roots.sort_by(|a, b| b.path.cmp(&a.path));
        Ok(Self { roots, hot: config.hot })
    }

    pub(crate) fn root(&self, id: RootId) -> Result<Arc<Root>> {
        self.roots.iter().find(|root| root.id == id).cloned().ok_or(Error::UnknownPath)
    }

    /// The replicated directory that `path` is, or lies in.
    pub(crate) fn containing(&self, path: &FilePath) -> Option<Arc<Root>> {
        let escapes = |name: &[u8]| matches!(name, b"." | b"..") || name.contains(&0);
        let root = self.roots.iter().find(|root| path.within(&root.path).is_some())?;
        (!components(path.as_bytes()).any(escapes)).then(|| root.clone())
    }

    /// The replicated directory that has `path` among its entries, at any depth.
    pub(crate) fn owner(&self, path: &FilePath) -> Option<Arc<Root>> {
        self.containing(path).filter(|root| root.path != *path)
    }

    pub(crate) fn longest_delays(&self) -> Option<Delays> {
        self.roots.iter().map(|root| root.delays).max_by_key(|delays| delays.retrieval)
    }

    /// Makes everything on the volumes durable.
    pub(crate) fn sync(&self) -> io::Result<()> {
        Ok(self.roots.iter().try_for_each(|root| rustix::fs::syncfs(&root.volume))?)
    }
}
