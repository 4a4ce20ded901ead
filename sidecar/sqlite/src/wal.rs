//! A cursor over the committed frames of a write-ahead log.

use std::fs::File;
use std::io;

use crate::{read_array, read_up_to, word};

const HEADER: u64 = 32;
const FRAME_HEADER: usize = 24;
/// The lowest bit says in which byte order the checksums read the data.
const MAGIC: u32 = 0x377f_0682;

type Checksum = (u32, u32);

/// The frames of one generation: what the WAL holds from one reset to the next.
pub(crate) struct Wal {
    file: File,
    page_size: usize,
    big_endian: bool,
    salt: (u32, u32),
    /// The offset after the last commit that was read, and the running checksum there.
    position: (u64, Checksum),
}

/// A place in a generation, by which to tell later whether the next has overwritten it.
#[derive(Clone, Copy)]
pub(crate) struct Anchor((u64, Checksum));

impl Wal {
    /// `None` if the file has no valid header, in which case SQLite ignores it too.
    pub(crate) fn open(file: File, page_size: u32) -> io::Result<Option<Self>> {
        let Some(header) = read_array::<32>(&file, 0)? else { return Ok(None) };
        let big_endian = word(&header, 0) & 1 == 1;
        let sum = checksum((0, 0), &header[..24], big_endian);
        let valid = word(&header, 0) & !1 == MAGIC
            && word(&header, 8) == page_size
            && sum == (word(&header, 24), word(&header, 28));
        let (page_size, salt) = (page_size as usize, (word(&header, 16), word(&header, 20)));
        Ok(valid.then_some(Self { file, page_size, big_endian, salt, position: (HEADER, sum) }))
    }

    pub(crate) fn is_same_generation(&self, other: &Self) -> bool {
        self.salt == other.salt
    }

    /// SQLite adds one to the first salt at each reset.
    pub(crate) fn is_followed_by(&self, next: &Self) -> bool {
        next.salt.0 == self.salt.0.wrapping_add(1)
    }

    pub(crate) fn anchor(&self) -> Anchor {
        Anchor(self.position)
    }

    /// Whether the frame before `anchor` is still there. A new generation is written in order from
    /// the start of the file, so then every later frame of this one is, too.
    pub(crate) fn holds(&self, Anchor((offset, sum)): Anchor) -> io::Result<bool> {
        if offset == HEADER {
            let header = read_array::<24>(&self.file, 0)?;
            return Ok(header.is_some_and(|it| (word(&it, 16), word(&it, 20)) == self.salt));
        }
        let frame = read_array::<FRAME_HEADER>(&self.file, offset - self.frame_size() as u64)?;
        Ok(frame.is_some_and(|it| self.owns(&it) && (word(&it, 16), word(&it, 20)) == sum))
    }

    /// Whether `journal_size_limit` may have cut frames off. It leaves part of a frame at the end.
    pub(crate) fn may_be_cut(&self) -> io::Result<bool> {
        let length = self.file.metadata()?.len();
        Ok(length < HEADER || !(length - HEADER).is_multiple_of(self.frame_size() as u64))
    }

    /// Reads on to the last commit, and tells `committed` each page's number and its frame's offset.
    /// Returns the database's size in pages, if there was a commit.
    pub(crate) fn advance(
        &mut self,
        mut committed: impl FnMut(u32, u64),
    ) -> io::Result<Option<u32>> {
        let (mut offset, mut sum) = self.position;
        let mut frame = vec![0; self.frame_size()];
        let (mut open, mut size) = (Vec::new(), None);
        while read_up_to(&self.file, &mut frame, offset)? == frame.len() && self.owns(&frame) {
            sum = checksum(sum, &frame[..8], self.big_endian);
            sum = checksum(sum, &frame[FRAME_HEADER..], self.big_endian);
            if sum != (word(&frame, 16), word(&frame, 20)) || word(&frame, 0) == 0 {
                break;
            }
            open.push((word(&frame, 0), offset));
            offset += frame.len() as u64;
            if word(&frame, 4) != 0 {
                open.drain(..).for_each(|(page, at)| committed(page, at));
                (self.position, size) = ((offset, sum), Some(word(&frame, 4)));
            }
        }
        Ok(size)
    }

    /// False if the frame is gone. Its header is overwritten before its page, so it is read last.
    pub(crate) fn read_page(&self, frame: u64, page: &mut [u8]) -> io::Result<bool> {
        Ok(read_up_to(&self.file, page, frame + FRAME_HEADER as u64)? == page.len()
            && read_array::<FRAME_HEADER>(&self.file, frame)?.is_some_and(|it| self.owns(&it)))
    }

    fn owns(&self, frame: &[u8]) -> bool {
        (word(frame, 8), word(frame, 12)) == self.salt
    }

    fn frame_size(&self) -> usize {
        FRAME_HEADER + self.page_size
    }
}

fn checksum((mut first, mut second): Checksum, bytes: &[u8], big_endian: bool) -> Checksum {
    let read = if big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
    for &[a, b, c, d, e, f, g, h] in bytes.as_chunks::<8>().0 {
        first = first.wrapping_add(read([a, b, c, d])).wrapping_add(second);
        second = second.wrapping_add(read([e, f, g, h])).wrapping_add(first);
    }
    (first, second)
}
