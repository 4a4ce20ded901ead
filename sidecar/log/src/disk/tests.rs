use std::os::unix::fs::FileExt;

use tempfile::TempDir;
use understudy_core::Term;

use super::*;
use crate::{Epoch, Lane};

fn entries(indexes: std::ops::RangeInclusive<Index>, term: u64, bytes: usize) -> Vec<Entry> {
    let epoch = Epoch { term: Term(term), nonce: term };
    let data = |index| vec![index as u8; bytes].into();
    indexes
        .map(|index| Entry { index, epoch, lane: Some(Lane::Files), data: data(index) })
        .collect()
}

fn read_all(disk: &Disk, from: Index, last: Index) -> Vec<Entry> {
    let mut all = Vec::new();
    while from + (all.len() as Index) <= last {
        all.extend(disk.read(from + all.len() as Index, last).unwrap());
    }
    all
}

#[test]
fn a_write_torn_at_any_byte_loses_only_its_own_batch() {
    let root = TempDir::new().unwrap();
    let (mut disk, _) = Disk::open(root.path()).unwrap();
    disk.write(&entries(1..=2, 1, 5)).unwrap();
    disk.set_mark(Mark::Committed(2)).unwrap();
    let start = disk.segments[0].end;
    disk.write(&entries(3..=4, 1, 5)).unwrap();
    let (path, end) = (disk.segments[0].path.clone(), disk.segments[0].end);
    let whole = fs::read(&path).unwrap();

    for torn in start..end {
        let mut bytes = whole[..end as usize].to_vec();
        bytes[torn as usize] ^= 0xff;
        fs::write(&path, bytes).unwrap();
        let (mut disk, history) = Disk::open(root.path()).unwrap();
        assert_eq!(disk.mark, Mark::Committed(2));
        let next = history.last() + 1;
        assert!((3..=4).contains(&next));

        // The whole record behind a torn one must not come back after the new entry.
        disk.write(&entries(next..=next, 2, 5)).unwrap();
        assert_eq!(Disk::open(root.path()).unwrap().1.last(), next);
    }
}

#[test]
fn a_bad_record_among_committed_ones_is_damage_until_mended() {
    let root = TempDir::new().unwrap();
    let (mut disk, _) = Disk::open(root.path()).unwrap();
    disk.write(&entries(1..=9, 1, 100)).unwrap();
    disk.set_mark(Mark::Committed(9)).unwrap();
    open_writable(&disk.segments[0].path).unwrap().write_all_at(b"rot", 300).unwrap();

    for _restart in 0..2 {
        let (disk, history) = Disk::open(root.path()).unwrap();
        assert_eq!((disk.mark, history.last()), (Mark::Damaged, 2));
    }
    assert_eq!(list(&aside::dir(root.path())).unwrap().len(), 1);
}

#[test]
fn a_later_primarys_entries_replace_the_tail_across_segments() {
    let root = TempDir::new().unwrap();
    let (mut disk, _) = Disk::open(root.path()).unwrap();
    let old = entries(1..=100, 1, 100_000);
    old.chunks(3).for_each(|batch| disk.write(batch).unwrap());
    assert_eq!(disk.segments.len(), 3);
    assert_eq!(read_all(&disk, 40, 90), old[39..90]);

    let new = entries(20..=22, 2, 10);
    disk.write(&new).unwrap();
    let (disk, history) = Disk::open(root.path()).unwrap();
    assert_eq!(history.last(), 22);
    assert_eq!(read_all(&disk, 1, 22), [&old[..19], &new].concat());
}

#[test]
fn a_reused_file_brings_back_nothing_that_it_held_not_even_a_record_that_would_fit() {
    let root = TempDir::new().unwrap();
    let (mut disk, mut history) = Disk::open(root.path()).unwrap();
    let large = entries(1..=2, 1, SEGMENT_BYTES as usize);
    for entry in &large {
        disk.write(std::slice::from_ref(entry)).unwrap();
        history.extend(entry);
    }
    let mut planted = Vec::new();
    let salt = Name::of(&disk.segments[0].path).unwrap().salt;
    entries(3..=4, 1, 5).iter().for_each(|entry| record::encode(entry, salt, &mut planted));
    open_writable(&disk.segments[0].path).unwrap().write_all_at(&planted, 0).unwrap();
    disk.compact(Manifest { history, ..Manifest::default() }).unwrap();

    disk.write(&entries(3..=3, 1, 5)).unwrap();
    let reused = &disk.segments[1];
    assert!(fs::metadata(&reused.path).unwrap().len() > SEGMENT_BYTES, "it is a new file");
    let (disk, history) = Disk::open(root.path()).unwrap();
    assert_eq!((history.last(), read_all(&disk, 3, 3)), (3, entries(3..=3, 1, 5)));
}
