//! A rollback journal: the pages as they were before a transaction that has not committed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use crate::{read_array, read_up_to, word};

const MAGIC: [u8; 8] = [0xd9, 0xd5, 0x05, 0xf9, 0x20, 0xa1, 0x63, 0xd7];

pub(crate) struct Journal {
    file: File,
    /// The database's size before the transaction, in pages.
    pub(crate) pages: u32,
    /// For each page, the offset of its record and the seed of that record's checksum.
    records: BTreeMap<u32, (u64, u32)>,
}

impl Journal {
    /// `None` unless the journal is hot. SQLite writes its magic just before it first changes the
    /// database, and commits by removing it.
    pub(crate) fn open(file: File, page_size: u32) -> io::Result<Option<Self>> {
        let Some(first) = segment_header(&file, 0)? else { return Ok(None) };
        let sector = u64::from(word(&first, 20));
        if word(&first, 24) != page_size || sector < 32 {
            return Ok(None);
        }
        let mut journal = Self { file, pages: word(&first, 16), records: BTreeMap::new() };
        let mut page = vec![0; page_size as usize];
        let mut offset = 0;
        while let Some(header) = segment_header(&journal.file, offset)? {
            offset += sector;
            let seed = word(&header, 12);
            for _ in 0..word(&header, 8) {
                let Some(number) = journal.read_record(offset, seed, &mut page)? else {
                    return Ok(Some(journal));
                };
                journal.records.entry(number).or_insert((offset, seed));
                offset += u64::from(page_size) + 8;
            }
            offset = offset.next_multiple_of(sector);
        }
        Ok(Some(journal))
    }

    pub(crate) fn pages_in(&self, first: u32, last: u32) -> impl Iterator<Item = u32> {
        self.records.range(first..=last).map(|(number, _)| *number)
    }

    /// False if the record is gone, because the transaction has ended.
    pub(crate) fn read_page(&self, number: u32, page: &mut [u8]) -> io::Result<bool> {
        let (offset, seed) = self.records[&number];
        Ok(self.read_record(offset, seed, page)? == Some(number))
    }

    fn read_record(&self, offset: u64, seed: u32, page: &mut [u8]) -> io::Result<Option<u32>> {
        let number = read_array(&self.file, offset)?.map(u32::from_be_bytes);
        read_up_to(&self.file, page, offset + 4)?;
        let stored =
            read_array(&self.file, offset + 4 + page.len() as u64)?.map(u32::from_be_bytes);
        let sampled = page[1..].iter().rev().skip(199).step_by(200);
        let sum = sampled.fold(seed, |sum, byte| sum.wrapping_add(u32::from(*byte)));
        Ok(number.filter(|number| *number != 0 && stored == Some(sum)))
    }
}

fn segment_header(file: &File, offset: u64) -> io::Result<Option<[u8; 28]>> {
    Ok(read_array::<28>(file, offset)?.filter(|header| header.starts_with(&MAGIC)))
}
