//! A database with a write-ahead log or a journal beside it, read as the sidecar reads the app's.

#![no_main]

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;
use understudy_fuzz::allocating_at_most;
use understudy_sqlite::{Header, Snapshot};

const WAL_MAGIC: u32 = 0x377f_0682;

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    main: &'a [u8],
    journal: Option<&'a [u8]>,
    /// The log as it is first, and then after each refresh.
    wals: Vec<Wal<'a>>,
    first_page: u32,
}

/// A fuzzer would never guess a checksum, so the frames are sealed for it, and then damaged.
#[derive(Arbitrary, Debug)]
struct Wal<'a> {
    big_endian: bool,
    salt: u8,
    /// The page's number, the database's size if this commits, and the start of the page.
    frames: Vec<(u32, u32, &'a [u8])>,
    damage: Option<(u16, &'a [u8])>,
    length: Option<u16>,
}

impl Wal<'_> {
    fn bytes(&self, page_size: u32) -> Vec<u8> {
        let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|it| it.to_be_bytes()));
        let word = if self.big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        let mut sum = [0u32; 2];
        let mut seal = |bytes: &[u8]| {
            for [first, second] in bytes.as_chunks::<4>().0.as_chunks::<2>().0 {
                sum[0] = sum[0].wrapping_add(word(*first)).wrapping_add(sum[1]);
                sum[1] = sum[1].wrapping_add(word(*second)).wrapping_add(sum[0]);
            }
            words(&sum)
        };
        let salt = words(&[self.salt.into(), 0]);
        let mut wal = words(&[WAL_MAGIC | u32::from(self.big_endian), 3_007_000, page_size, 0]);
        wal.extend(&salt);
        wal.extend(seal(&wal));
        for &(number, size, content) in self.frames.iter().take(16) {
            let (header, mut page) = (words(&[number, size]), content.to_vec());
            page.resize(page_size as usize, 0);
            seal(&header);
            wal.extend([header, salt.clone(), seal(&page), page].concat());
        }
        if let Some((at, damage)) = self.damage {
            wal.iter_mut().skip(at.into()).zip(damage).for_each(|(byte, new)| *byte = *new);
        }
        wal.truncate(self.length.map_or(usize::MAX, usize::from));
        wal
    }
}

fn file(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.write_all(bytes).unwrap();
    file
}

fuzz_target!(|input: Input| {
    let (main, journal) = (file(input.main), input.journal.map(file));
    let page_size = Header::read(&main).unwrap().map_or(512, |header| header.page_size);
    let wals = Vec::from_iter(input.wals.iter().take(4).map(|wal| file(&wal.bytes(page_size))));
    let mut pages = vec![0; 4 * page_size as usize];

    // A page or two, and a note for each frame: never the size that a file claims.
    allocating_at_most(2 * page_size as usize + (16 << 10), || {
        let mut wals = wals.into_iter();
        let mut snapshot = Snapshot::open(main, page_size, wals.next(), journal).unwrap();
        loop {
            snapshot.is_whole().unwrap();
            for first in snapshot.pages_in_wal().into_iter().chain([0, input.first_page.into()]) {
                assert!(snapshot.read(first, &mut pages).unwrap() as u64 <= snapshot.size());
            }
            let Some(wal) = wals.next() else { break };
            _ = snapshot.refresh(Some(wal), &mut BTreeSet::new()).unwrap();
        }
    });
});
