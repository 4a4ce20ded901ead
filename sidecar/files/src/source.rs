//! Reads a file's blocks, whether it is a plain file or a database with its journal.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{FileType, SeekFrom, seek};
use rustix::io::Errno;
use understudy_sqlite::{Header, JOURNAL, Snapshot, WAL, read_up_to};

use crate::blocks::{Hash, Layout, sum};
use crate::directory::{Directory, Status};
use crate::path::{FilePath, companion};

pub(crate) trait Source {
    fn size(&self) -> u64;

    /// Fills `buffer` from block `first` on, and returns how much. What it leaves is zeros.
    fn fill(&mut self, first: u64, buffer: &mut [u8]) -> io::Result<usize>;

    fn data<'a>(
        &mut self,
        layout: Layout,
        span: Range<u64>,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<&'a [u8]> {
        let length = ((span.end - span.start) * layout.block_size()) as usize;
        if buffer.len() < length {
            *buffer = vec![0; length];
        }
        let filled = self.fill(span.start, &mut buffer[..length])?;
        Ok(&buffer[..filled])
    }

    /// Reads one span, and returns its data and its hashes.
    fn span<'a>(
        &mut self,
        layout: Layout,
        span: Range<u64>,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<(&'a [u8], Vec<Hash>)> {
        let data = self.data(layout, span.clone(), buffer)?;
        Ok((data, layout.hashes(span, data)))
    }

    fn digest(&mut self, layout: Layout) -> io::Result<Hash> {
        let mut buffer = Vec::new();
        let mut spans = layout.spans(0..layout.blocks_in(self.size()));
        spans.try_fold(0, |digest, span| Ok(sum(digest, &self.span(layout, span, &mut buffer)?.1)))
    }
}

/// The first `size` bytes of a file.
pub(crate) struct Plain {
    pub(crate) file: File,
    pub(crate) size: u64,
    block_size: u64,
    sparse: bool,
}

impl Plain {
    pub(crate) fn new(file: File, status: &Status, layout: Layout) -> Self {
        Self { file, size: status.size, block_size: layout.block_size(), sparse: status.sparse }
    }

    pub(crate) fn open(file: File, layout: Layout) -> io::Result<Self> {
        Status::of(&file).map(|status| Self::new(file, &status, layout))
    }

    fn is_hole(&self, offset: u64, length: u64) -> bool {
        match seek(&self.file, SeekFrom::Data(offset)) {
            Ok(data) => data >= offset + length,
            Err(error) => error == Errno::NXIO,
        }
    }
}

impl Source for Plain {
    fn size(&self) -> u64 {
        self.size
    }

    fn fill(&mut self, first: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let offset = first * self.block_size;
        let length = self.size.saturating_sub(offset).min(buffer.len() as u64);
        if self.sparse && self.is_hole(offset, length) {
            return Ok(0);
        }
        read_up_to(&self.file, &mut buffer[..length as usize], offset)
    }
}

impl Source for Snapshot {
    fn size(&self) -> u64 {
        Snapshot::size(self)
    }

    fn fill(&mut self, first: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.read(first, buffer)
    }
}

/// `None` unless there is a regular file of that name.
pub(crate) fn open(
    directory: &Directory,
    name: &[u8],
    layout: Layout,
) -> io::Result<Option<Box<dyn Source + Send>>> {
    let Some((file, status)) = open_regular(directory, name)? else { return Ok(None) };
    Ok(Some(match layout {
        Layout::Plain => Box::new(Plain::new(file, &status, layout)),
        Layout::Database { .. } => Box::new(snapshot(directory, name, file, layout)?),
    }))
}

pub(crate) fn open_regular(
    directory: &Directory,
    name: &[u8],
) -> io::Result<Option<(File, Status)>> {
    let Some(file) = directory.read(name)? else { return Ok(None) };
    let status = Status::of(&file)?;
    Ok((status.kind == FileType::RegularFile).then_some((file, status)))
}

pub(crate) fn snapshot(
    directory: &Directory,
    name: &[u8],
    main: File,
    layout: Layout,
) -> io::Result<Snapshot> {
    let open = |suffix| directory.read(&companion(name, suffix));
    Snapshot::open(main, layout.block_size() as u32, open(WAL)?, open(JOURNAL)?)
}

/// Databases are recognised by their content.
pub(crate) fn layout_of(file: &File) -> io::Result<Layout> {
    let header = Header::read(file)?;
    Ok(header.map_or(Layout::Plain, |Header { page_size, .. }| Layout::Database { page_size }))
}

/// Whether `path`, in `directory`, is part of a database and so not a file in its own right.
///
/// The journal of a database that cannot be read, such as an encrypted one, is an ordinary file.
pub(crate) fn is_companion(directory: &Directory, path: &FilePath) -> io::Result<bool> {
    let Some(database) = path.database() else { return Ok(false) };
    let Some((main, _)) = open_regular(directory, database.name())? else { return Ok(false) };
    Ok(layout_of(&main)?.is_database()
        || (path.name().ends_with(b"-shm")
            && directory.status(&companion(database.name(), WAL))?.is_some()))
}
