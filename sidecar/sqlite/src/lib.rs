//! SQLite databases as arrays of pages.
//!
//! A [`Snapshot`] reads the committed pages of a database that an app is writing. It takes no lock,
//! since any lock can make the app's commit fail as busy or keep its WAL from being reused. Instead
//! it parses the WAL or the rollback journal, and notices when it has been overtaken.
//!
//! A [`Transaction`] writes pages to a copy through SQLite itself, so that open connections to the
//! copy see each change whole.

mod header;
mod journal;
mod snapshot;
mod transaction;
mod wal;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub use header::{Header, mask_counters};
pub use snapshot::{Continuity, Snapshot};
pub use transaction::{Transaction, WriteError};

pub const WAL: &str = "-wal";
pub const JOURNAL: &str = "-journal";
/// What SQLite appends to a database's name for the files that belong to it.
pub const COMPANIONS: [&str; 3] = [WAL, JOURNAL, "-shm"];

/// Reads until `buffer` is full or the file ends, and returns how much it read.
pub fn read_up_to(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

fn read_array<const N: usize>(file: &File, offset: u64) -> io::Result<Option<[u8; N]>> {
    let mut bytes = [0; N];
    Ok((read_up_to(file, &mut bytes, offset)? == N).then_some(bytes))
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}
