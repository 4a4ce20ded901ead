//! Where a log goes that a member has to give up.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::list;

/// Most failovers cut off a few entries that nobody was told of, so only the latest cuts are kept.
const MAX_TAILS: usize = 16;

pub(crate) fn dir(root: &Path) -> PathBuf {
    root.join("set-aside")
}

/// A new name, which sorts after the earlier ones of its kind.
pub(super) fn place(root: &Path, kind: &str) -> io::Result<PathBuf> {
    fs::create_dir_all(dir(root))?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Ok(dir(root).join(format!("{}.{:09}.{kind}", now.as_secs(), now.subsec_nanos())))
}

pub(super) fn copy(root: &Path, generation: &Path) -> io::Result<()> {
    let place = place(root, "damaged")?;
    fs::create_dir(&place)?;
    for file in fs::read_dir(generation)? {
        let file = file?;
        fs::copy(file.path(), place.join(file.file_name()))?;
    }
    Ok(())
}

pub(super) fn keep_tail(root: &Path, records: &[u8]) -> io::Result<()> {
    fs::write(place(root, "tail")?, records)?;
    let all = list(&dir(root))?;
    let tails = all.iter().filter(|path| path.extension().is_some_and(|kind| kind == "tail"));
    tails.rev().skip(MAX_TAILS).try_for_each(fs::remove_file)
}
