use std::fs::File;
use std::io;
use std::ops::Range;

use crate::{read_array, word};

const MAGIC: &[u8] = b"SQLite format 3\0";
const CHANGE_COUNTER: Range<usize> = 24..28;
/// The change counter at which the page count was valid, and the version of the last writer.
const LAST_WRITER: Range<usize> = 92..100;

/// What the first bytes of a database say about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub page_size: u32,
    /// How many pages the database claims to have, or zero if it does not say.
    pub pages: u32,
}

impl Header {
    /// `None` for anything but an unencrypted SQLite database.
    pub fn read(file: &File) -> io::Result<Option<Self>> {
        Ok(read_array::<100>(file, 0)?.and_then(|bytes| Self::parse(&bytes)))
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let page_size = match u16::from_be_bytes([bytes[16], bytes[17]]) {
            1 => 65536,
            size => u32::from(size),
        };
        let counted = word(bytes, CHANGE_COUNTER.start) == word(bytes, LAST_WRITER.start);
        (bytes.starts_with(MAGIC) && page_size >= 512 && page_size.is_power_of_two())
            .then_some(Self { page_size, pages: if counted { word(bytes, 28) } else { 0 } })
    }
}

/// Zeroes the fields of a first page that SQLite sets for itself on every commit, and which
/// therefore differ between equal copies.
pub fn mask_counters(first_page: &mut [u8]) {
    for field in [CHANGE_COUNTER, LAST_WRITER] {
        if let Some(bytes) = first_page.get_mut(field) {
            bytes.fill(0);
        }
    }
}
