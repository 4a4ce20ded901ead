use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{corrupt, open_writable, record, sync_dir};
use crate::entry::{BATCH_BYTES, batch};
use crate::{Entry, Index};

/// Zeros are written this far ahead, so that most syncs have no change of size to record.
const PADDING_BYTES: usize = 256 << 10;
/// A batch this large is worth a slower sync more than being written twice.
const LARGE_BATCH_BYTES: usize = 32 << 10;
/// The distance between the records whose offsets are kept in memory.
const SIGNPOST_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub(super) struct Name {
    pub(super) first: Index,
    pub(super) salt: u32,
}

impl Name {
    pub(super) fn of(path: &Path) -> Option<Self> {
        let (first, salt) = path.file_name()?.to_str()?.strip_suffix(".log")?.split_once('-')?;
        Some(Self { first: first.parse().ok()?, salt: u32::from_str_radix(salt, 16).ok()? })
    }

    fn path(self, dir: &Path) -> PathBuf {
        dir.join(format!("{:020}-{:08x}.log", self.first, self.salt))
    }
}

/// One file of consecutive entries, named after the first and its salt.
pub(super) struct Segment {
    pub(super) path: PathBuf,
    pub(super) first: Index,
    /// The index that the next entry must have.
    pub(super) next: Index,
    /// Where the last record ends.
    pub(super) end: u64,
    file: File,
    salt: u32,
    /// How far the file goes on past `end`, unless a failed write may have left a record there.
    padded: Option<u64>,
    signposts: Vec<(Index, u64)>,
}

impl Segment {
    /// Starts an empty segment, in the file `spare` if there is one. Writing over old blocks syncs
    /// in less than half the time that adding new ones does.
    pub(super) fn create(dir: &Path, first: Index, spare: Option<PathBuf>) -> io::Result<Self> {
        let name = Name { first, salt: rand::random() };
        let path = name.path(dir);
        let Some(spare) = spare else { return Self::empty(path, name) };
        let segment = Self::empty(spare, name)?;
        let padded = Some(segment.file.metadata()?.len());
        // Last, so that no failure leaves a file of this name that the log does not know.
        fs::rename(&segment.path, &path)?;
        Ok(Self { path, padded, ..segment })
    }

    fn empty(path: PathBuf, Name { first, salt }: Name) -> io::Result<Self> {
        let (file, signposts) = (open_writable(&path)?, vec![(first, 0)]);
        Ok(Self { path, first, next: first, end: 0, file, salt, padded: None, signposts })
    }

    /// Shows `visit` each entry up to the first bad record.
    pub(super) fn open(dir: &Path, name: Name, mut visit: impl FnMut(&Entry)) -> io::Result<Self> {
        let mut segment = Self::empty(name.path(dir), name)?;
        // A killed process may have left writes that are readable but not durable.
        segment.file.sync_data()?;
        let bytes = fs::read(&segment.path)?;
        for (entry, end) in record::decode(&bytes, name.salt) {
            if entry.index != segment.next {
                break;
            }
            visit(&entry);
            segment.note_record(end);
        }
        Ok(segment)
    }

    pub(super) fn append(&mut self, entries: &[Entry]) -> io::Result<()> {
        if self.end == 0 {
            self.path.parent().map(sync_dir).transpose()?;
        }
        let padded = self.drop_excess()?;
        self.padded = None;
        let mut bytes = Vec::with_capacity(entries.iter().map(Entry::weight).sum());
        let mut ends = Vec::with_capacity(entries.len());
        for entry in entries {
            record::encode(entry, self.salt, &mut bytes);
            ends.push(self.end + bytes.len() as u64);
        }
        if self.end + bytes.len() as u64 > padded && bytes.len() < LARGE_BATCH_BYTES {
            bytes.resize(bytes.len() + PADDING_BYTES, 0);
        }
        self.file.write_all_at(&bytes, self.end)?;
        self.file.sync_data()?;
        self.padded = Some(padded.max(self.end + bytes.len() as u64));
        ends.into_iter().for_each(|end| self.note_record(end));
        Ok(())
    }

    /// One batch of the entries `from..=to`, as far as they are in this segment.
    pub(super) fn read(&self, from: Index, to: Index) -> io::Result<Vec<Entry>> {
        let start = self.signpost(from);
        let mut later = self.signposts.iter().map(|signpost| signpost.1);
        let end = later.find(|offset| *offset > start + BATCH_BYTES as u64).unwrap_or(self.end);
        let bytes = self.bytes(start, end)?;
        let entries = record::decode(&bytes, self.salt).map(|(entry, _)| entry);
        let entries = batch(entries.filter(|entry| (from..=to).contains(&entry.index)));
        if entries.first().is_none_or(|entry| entry.index != from) {
            return Err(corrupt(&self.path));
        }
        Ok(entries)
    }

    /// Drops the entries from `from` on, and returns their records.
    pub(super) fn cut(&mut self, from: Index) -> io::Result<Vec<u8>> {
        let start = self.signpost(from);
        let mut bytes = self.bytes(start, self.end)?;
        let kept =
            record::decode(&bytes, self.salt).take_while(|(entry, _)| entry.index < from).last();
        let kept = kept.map_or(0, |(_, end)| end);
        self.signposts.retain(|signpost| signpost.0 <= from);
        (self.next, self.end, self.padded) = (from, start + kept, None);
        Ok(bytes.split_off(kept as usize))
    }

    /// Removes what follows the last record, if an older whole record could lie in wait there.
    /// Returns the file's length.
    pub(super) fn drop_excess(&self) -> io::Result<u64> {
        if let Some(padded) = self.padded {
            return Ok(padded);
        }
        self.file.set_len(self.end)?;
        self.file.sync_data()?;
        Ok(self.end)
    }

    fn note_record(&mut self, end: u64) {
        (self.next, self.end) = (self.next + 1, end);
        if self.signposts.last().is_some_and(|signpost| end - signpost.1 >= SIGNPOST_BYTES) {
            self.signposts.push((self.next, end));
        }
    }

    /// The offset of a record at or shortly before `index`.
    fn signpost(&self, index: Index) -> u64 {
        self.signposts.iter().rfind(|signpost| signpost.0 <= index).map_or(0, |it| it.1)
    }

    fn bytes(&self, start: u64, end: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes)
    }
}
