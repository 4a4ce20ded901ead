//! The log's files. Everything here blocks.
//!
//! A *generation* is a numbered directory with a snapshot and the segments that follow it. Taking
//! the primary's snapshot starts a new one, by a single rename.

pub(crate) mod aside;
mod mark;
mod record;
mod segment;
mod snapshot;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub(crate) use mark::Mark;
use mark::MarkFile;
use segment::{Name, Segment};
pub use snapshot::Manifest;
pub(crate) use snapshot::{Seal, part_path, write_part};
use tracing::warn;

use crate::history::History;
use crate::{Entry, Index};

const SEGMENT_BYTES: u64 = 4 << 20;
/// About as many as one snapshot frees.
const MAX_SPARES: usize = 3;
const SPARE: &str = "spare";

pub(crate) struct Disk {
    root: PathBuf,
    generation: u64,
    pub(crate) dir: PathBuf,
    pub(crate) manifest: Manifest,
    pub(crate) mark: Mark,
    mark_file: MarkFile,
    segments: Vec<Segment>,
    /// Segments that the snapshot covers, whose files are to be used again.
    spares: Vec<PathBuf>,
}

impl Disk {
    /// Recovers the log in `root`, or starts one. What is damaged is set aside.
    pub(crate) fn open(root: &Path) -> io::Result<(Self, History)> {
        fs::create_dir_all(root)?;
        let number = |path: &PathBuf| path.file_name()?.to_str()?.parse::<u64>().ok();
        let mut generations: Vec<u64> = list(root)?.iter().filter_map(number).collect();
        let Some(newest) = generations.pop() else {
            return Self::start_empty(root, 1, Mark::Committed(0));
        };
        for interrupted in generations {
            fs::rename(generation_dir(root, interrupted), aside::place(root, "replaced")?)?;
        }
        let dir = generation_dir(root, newest);
        match Manifest::load(&dir) {
            Ok(manifest) => Self::recover(root, newest, manifest),
            Err(error) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::NotFound) => {
                warn!(%error, "the log's snapshot is damaged");
                let empty = Self::start_empty(root, newest + 1, Mark::Damaged)?;
                fs::rename(dir, aside::place(root, "damaged")?)?;
                Ok(empty)
            }
            Err(error) => Err(error),
        }
    }

    /// An empty directory in which to gather the parts of the primary's snapshot.
    pub(crate) fn incoming(root: &Path) -> io::Result<PathBuf> {
        let dir = root.join("incoming");
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir(&dir)?;
        Ok(dir)
    }

    /// Replaces the whole log by the snapshot that was gathered in [`incoming`](Self::incoming).
    pub(crate) fn install(&mut self, manifest: Manifest, diverged: bool) -> io::Result<()> {
        let mark = if self.mark == Mark::Damaged { self.mark } else { Mark::Committed(0) };
        let (next, _) = Self::start(&self.root, self.generation + 1, manifest, mark)?;
        let old = std::mem::replace(self, next).dir;
        let removed = match diverged {
            true => aside::place(&self.root, "diverged").and_then(|place| fs::rename(old, place)),
            false => fs::remove_dir_all(old),
        };
        // The new generation stands either way, and the next start tidies up.
        removed.unwrap_or_else(|error| warn!(%error, "cannot remove the replaced log"));
        Ok(())
    }

    /// Durably replaces whatever is there from the first of `entries` on.
    pub(crate) fn write(&mut self, entries: &[Entry]) -> io::Result<()> {
        let Some(first) = entries.first().map(|entry| entry.index) else { return Ok(()) };
        self.cut(first)?;
        if self.segments.last().is_none_or(|segment| segment.end >= SEGMENT_BYTES) {
            self.segments.last().map(Segment::drop_excess).transpose()?;
            self.segments.push(Segment::create(&self.dir, first, self.spares.pop())?);
        }
        self.segments.last_mut().map_or(Ok(()), |segment| segment.append(entries))
    }

    pub(crate) fn set_mark(&mut self, mark: Mark) -> io::Result<()> {
        if mark != self.mark {
            self.mark_file.write(mark)?;
            self.mark = mark;
        }
        Ok(())
    }

    /// One batch of the entries `from..=to`.
    pub(crate) fn read(&self, from: Index, to: Index) -> io::Result<Vec<Entry>> {
        let segment = self.segments.iter().find(|it| (it.first..it.next).contains(&from));
        let missing = || io::Error::new(ErrorKind::NotFound, format!("entry {from} is compacted"));
        segment.ok_or_else(missing)?.read(from, to)
    }

    /// Adopts a snapshot whose parts are written. Returns the segments that it makes needless, for
    /// the caller to remove without holding up a write.
    pub(crate) fn compact(&mut self, manifest: Manifest) -> io::Result<Vec<PathBuf>> {
        manifest.store(&self.dir)?;
        self.manifest = manifest;
        let covered = self.segments.partition_point(|it| it.next <= self.manifest.index() + 1);
        // The newest segment stays, for followers that are only just behind.
        let covered = covered.min(self.segments.len().saturating_sub(1));
        let mut needless = Vec::from_iter(self.segments.drain(..covered).map(|it| it.path));
        for path in
            needless.drain(..needless.len().min(MAX_SPARES.saturating_sub(self.spares.len())))
        {
            let spare = path.with_extension(SPARE);
            fs::rename(path, &spare)?;
            self.spares.push(spare);
        }
        Ok(needless)
    }

    /// Removes `segments`, oldest first, and the parts of snapshots other than `manifest`.
    pub(crate) fn sweep(dir: &Path, manifest: &Manifest, segments: &[PathBuf]) -> io::Result<()> {
        segments.iter().try_for_each(fs::remove_file)?;
        manifest.sweep(dir)
    }

    pub(crate) fn segment_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.end).sum()
    }

    fn start_empty(root: &Path, generation: u64, mark: Mark) -> io::Result<(Self, History)> {
        Self::incoming(root)?;
        root.parent().filter(|parent| parent.is_dir()).map(sync_dir).transpose()?;
        Self::start(root, generation, Manifest::default(), mark)
    }

    fn start(
        root: &Path,
        generation: u64,
        manifest: Manifest,
        mark: Mark,
    ) -> io::Result<(Self, History)> {
        let incoming = root.join("incoming");
        manifest.verify(&incoming)?;
        MarkFile::open(&incoming)?.write(mark)?;
        manifest.store(&incoming)?;
        fs::rename(incoming, generation_dir(root, generation))?;
        sync_dir(root)?;
        Self::recover(root, generation, manifest)
    }

    fn recover(root: &Path, generation: u64, manifest: Manifest) -> io::Result<(Self, History)> {
        let dir = generation_dir(root, generation);
        let mut history = manifest.history.clone();
        let (mut segments, mut stranded, mut spares) = (Vec::new(), Vec::new(), Vec::new());
        for path in list(&dir)? {
            match Name::of(&path) {
                Some(name) if name.first <= history.last() + 1 && stranded.is_empty() => {
                    segments.push(Segment::open(&dir, name, |entry| {
                        if entry.index > history.last() {
                            history.extend(entry);
                        }
                    })?);
                }
                Some(_) => stranded.push(path),
                None if path.extension().is_some_and(|it| it == SPARE) => spares.push(path),
                None => {}
            }
        }
        let mark_file = MarkFile::open(&dir)?;
        let mut mark = mark_file.read();
        if let Mark::Committed(commit) = mark
            && (history.last() < commit || !stranded.is_empty())
        {
            warn!(found = history.last(), commit, "the log has lost entries");
            mark = Mark::Damaged;
            mark_file.write(mark)?;
            aside::copy(root, &dir)?;
        }
        // Segments that end within the snapshot cannot be continued.
        let needless = segments.extract_if(.., |it| it.next <= manifest.index());
        stranded.extend(needless.map(|segment| segment.path));
        Self::sweep(&dir, &manifest, &stranded)?;
        sync_dir(&dir)?;
        let root = root.into();
        let disk = Self { root, generation, dir, manifest, mark, mark_file, segments, spares };
        Ok((disk, history))
    }

    /// Drops the entries from `from` on, newest first, so that a crash leaves no gap.
    fn cut(&mut self, from: Index) -> io::Result<()> {
        while let Some(segment) = self.segments.last_mut()
            && (segment.next > from || segment.first > from)
        {
            let records = segment.cut(from.max(segment.first))?;
            // They can have been acknowledged only if the primary was promoted by force.
            if let Err(error) = aside::keep_tail(&self.root, &records) {
                warn!(%error, "cannot set aside the entries that the primary does not have");
            }
            if segment.first > from {
                fs::remove_file(&segment.path)?;
                self.segments.pop();
                sync_dir(&self.dir)?;
            }
        }
        Ok(())
    }
}

fn generation_dir(root: &Path, generation: u64) -> PathBuf {
    root.join(format!("{generation:010}"))
}

fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths: Vec<_> =
        fs::read_dir(dir)?.map(|file| Ok(file?.path())).collect::<io::Result<_>>()?;
    paths.sort();
    Ok(paths)
}

fn open_writable(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

fn checksum_from(start: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(start);
    hasher.update(bytes);
    hasher.finalize()
}

fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

pub(crate) fn corrupt(path: &Path) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("{} fails its checksum", path.display()))
}
