use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::open_writable;
use crate::Index;

/// What a member last knew of its own log.
///
/// It is written only after the entries that it counts are durable. So a log that ends short of it
/// has lost data, while one that ends in a bad record beyond it was only torn by a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    Committed(Index),
    /// It has lost entries, and has not yet got them back.
    Damaged,
}

pub(super) struct MarkFile(File);

impl MarkFile {
    pub(super) fn open(dir: &Path) -> io::Result<Self> {
        open_writable(&dir.join("mark")).map(Self)
    }

    pub(super) fn read(&self) -> Mark {
        let mut words = [[0; 8]; 2];
        let read = self.0.read_exact_at(words.as_flattened_mut(), 0);
        match words.map(Index::from_le_bytes) {
            [value, inverse] if read.is_err() || value != !inverse => Mark::Committed(0),
            [Index::MAX, _] => Mark::Damaged,
            [value, _] => Mark::Committed(value),
        }
    }

    /// Only damage is synced: an old count is merely a weaker check.
    pub(super) fn write(&self, mark: Mark) -> io::Result<()> {
        let value = match mark {
            Mark::Committed(index) => index,
            Mark::Damaged => Index::MAX,
        };
        self.0.write_all_at([value, !value].map(Index::to_le_bytes).as_flattened(), 0)?;
        if mark == Mark::Damaged { self.0.sync_data() } else { Ok(()) }
    }
}
