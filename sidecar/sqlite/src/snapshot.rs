use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use crate::journal::Journal;
use crate::wal::Wal;
use crate::{Header, read_up_to};

/// The first of the bytes that readers lock for reading and a committing writer for writing.
const SHARED_LOCK: i64 = 0x4000_0002;

/// The committed pages of a database: its main file, overlaid with its WAL or its hot journal.
///
/// Nothing stops the app from changing the main file meanwhile. In WAL mode, every page that it
/// changes is named by a later [`refresh`](Self::refresh). Otherwise the caller must make sure that
/// the file held still.
pub struct Snapshot {
    main: File,
    page_size: u32,
    size: u64,
    wal: Option<Wal>,
    /// For each page in the WAL, the offset of its last committed frame.
    frames: BTreeMap<u32, u64>,
    journal: Option<Journal>,
    exposed: bool,
    overtaken: bool,
}

/// Whether a [`Snapshot`] has seen every commit since it was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Continuity {
    Unbroken,
    /// Commits may have been checkpointed unseen. Open a new snapshot and compare every page.
    Broken,
}

impl Snapshot {
    pub fn open(
        main: File,
        page_size: u32,
        wal: Option<File>,
        journal: Option<File>,
    ) -> io::Result<Self> {
        let wal = wal.map(|file| Wal::open(file, page_size)).transpose()?.flatten();
        let journal = journal.map(|file| Journal::open(file, page_size)).transpose()?.flatten();
        let size = match &journal {
            Some(journal) => u64::from(journal.pages) * u64::from(page_size),
            None => main.metadata()?.len(),
        };
        let frames = BTreeMap::new();
        let (exposed, overtaken) = (false, false);
        let mut snapshot = Self { main, page_size, size, wal, frames, journal, exposed, overtaken };
        snapshot.advance(&mut BTreeSet::new())?;
        Ok(snapshot)
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn follows_wal(&self) -> bool {
        self.wal.is_some()
    }

    /// Whether the main file has pages of a transaction that had not committed.
    pub fn has_journal(&self) -> bool {
        self.journal.is_some()
    }

    /// The pages that the WAL holds, counted from zero.
    pub fn pages_in_wal(&self) -> BTreeSet<u64> {
        self.frames.keys().map(|number| u64::from(number - 1)).collect()
    }

    /// Moves on to the latest commit, and adds the pages that changed to `changed`, counted from
    /// zero. `wal` is the file that now has the WAL's name.
    pub fn refresh(
        &mut self,
        wal: Option<File>,
        changed: &mut BTreeSet<u64>,
    ) -> io::Result<Continuity> {
        // The header is read first: once it is that of a new generation, the old one is complete.
        let current = wal.map(|file| Wal::open(file, self.page_size)).transpose()?.flatten();
        let (Some(followed), Some(current)) = (&self.wal, current) else {
            return Ok(Continuity::Broken);
        };
        let reset = !followed.is_same_generation(&current);
        if reset && !followed.is_followed_by(&current) {
            return Ok(Continuity::Broken);
        }
        if !self.advance(changed)? {
            return Ok(Continuity::Broken);
        }
        if reset {
            if self.wal.replace(current).map_or(Ok(true), |old| old.may_be_cut())? {
                return Ok(Continuity::Broken);
            }
            self.frames.clear();
            if !self.advance(changed)? {
                return Ok(Continuity::Broken);
            }
        }
        self.exposed = false;
        Ok(Continuity::Unbroken)
    }

    /// False if the frames were overwritten while they were read.
    fn advance(&mut self, changed: &mut BTreeSet<u64>) -> io::Result<bool> {
        let Some(wal) = &mut self.wal else { return Ok(true) };
        let anchor = wal.anchor();
        let pages = wal.advance(|number, frame| {
            self.frames.insert(number, frame);
            changed.insert(u64::from(number - 1));
        })?;
        if let Some(pages) = pages {
            self.size = u64::from(pages) * u64::from(self.page_size);
        }
        wal.holds(anchor)
    }

    /// Whether a page has come from the main file since the last refresh. A checkpoint may have
    /// put a later version there, so only another refresh tells whether it was right.
    pub fn is_exposed(&self) -> bool {
        self.exposed
    }

    /// Whether the journal has gone while it was read, so that pages of two states were mixed.
    pub fn is_overtaken(&self) -> bool {
        self.overtaken
    }

    /// Fills `pages`, whose length is a multiple of the page size, from page `first` on, counted
    /// from zero. Returns how many of those bytes lie inside the database.
    pub fn read(&mut self, first: u64, pages: &mut [u8]) -> io::Result<usize> {
        let page_size = self.page_size as usize;
        let offset = first * page_size as u64;
        let length = self.size.saturating_sub(offset).min(pages.len() as u64) as usize;
        if length == 0 {
            return Ok(0);
        }
        let count = length.div_ceil(page_size);
        let number = |page: u64| u32::try_from(page).unwrap_or(u32::MAX);
        let (lowest, highest) = (number(first + 1), number(first + count as u64));
        let at = |number: u32| (number - lowest) as usize * page_size;
        let read_main = |into: &mut [u8], from: usize| {
            let filled = read_up_to(&self.main, into, offset + from as u64)?;
            into[filled..].fill(0);
            io::Result::Ok(())
        };

        if self.frames.range(lowest..=highest).count() < count {
            read_main(&mut pages[..length], 0)?;
            self.exposed = true;
        }
        if let Some(wal) = &self.wal {
            for (&number, &frame) in self.frames.range(lowest..=highest) {
                let page = &mut pages[at(number)..][..page_size];
                // A WAL is reset only when all of it is in the main file.
                if !wal.read_page(frame, page)? {
                    read_main(page, at(number))?;
                    self.exposed = true;
                }
            }
        } else if let Some(journal) = &self.journal {
            for number in journal.pages_in(lowest, highest) {
                let page = &mut pages[at(number)..][..page_size];
                if !journal.read_page(number, page)? {
                    read_main(page, at(number))?;
                    self.overtaken = true;
                }
            }
        }
        Ok(length)
    }

    /// Whether every page that the header counts is there, unlike in a copy that is under way.
    pub fn is_whole(&mut self) -> io::Result<bool> {
        let page_size = u64::from(self.page_size);
        let (mut first, exposed) = (vec![0; self.page_size as usize], self.exposed);
        self.read(0, &mut first)?;
        let pages = Header::parse(&first).map_or(u32::MAX, |header| header.pages);
        self.exposed = exposed;
        Ok(self.size.is_multiple_of(page_size) && self.size >= u64::from(pages) * page_size)
    }

    /// Whether another process may be halfway through a commit. With a journal in memory, or none,
    /// its lock is the only sign of that.
    pub fn is_locked_for_writing(&self) -> io::Result<bool> {
        let mut lock = libc::flock {
            l_type: libc::F_RDLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: SHARED_LOCK,
            l_len: 1,
            l_pid: 0,
        };
        fcntl(&self.main, FcntlArg::F_OFD_GETLK(&mut lock))?;
        Ok(i32::from(lock.l_type) != libc::F_UNLCK)
    }
}
