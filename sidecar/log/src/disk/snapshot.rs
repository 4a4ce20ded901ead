use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{checksum_from, corrupt, sync_dir};
use crate::history::History;
use crate::{Index, Lane};

/// Versions every file of a generation.
const FORMAT: &[u8] = b"understudy-log/2\n";

/// Names a snapshot: one file for each lane, all at the same index.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub(crate) history: History,
    pub(crate) parts: BTreeMap<Lane, Seal>,
}

/// What a file must add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seal {
    pub(crate) bytes: u64,
    checksum: u32,
}

impl Seal {
    pub(crate) fn add(&mut self, bytes: &[u8]) {
        let checksum = checksum_from(self.checksum, bytes);
        *self = Self { bytes: self.bytes + bytes.len() as u64, checksum };
    }
}

struct Sealing<W>(W, Seal);

impl<W: Write> Write for Sealing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.add(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub(crate) fn part_path(dir: &Path, lane: Lane, index: Index) -> PathBuf {
    dir.join(format!("{lane:?}-{index}.snapshot").to_lowercase())
}

/// Writes one lane's part, durably. It appears whole, since a follower may be reading the last.
pub(crate) fn write_part(
    path: &Path,
    save: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<Seal> {
    let draft = path.with_extension("draft.snapshot");
    let mut out =
        BufWriter::with_capacity(64 << 10, Sealing(File::create(&draft)?, Seal::default()));
    save(&mut out)?;
    let Sealing(file, seal) = out.into_inner()?;
    file.sync_data()?;
    fs::rename(draft, path)?;
    Ok(seal)
}

impl Manifest {
    pub(crate) fn index(&self) -> Index {
        self.history.last()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.parts.values().map(|seal| seal.bytes).sum()
    }

    /// Reads the manifest in `dir` and checks every part against it.
    pub(super) fn load(dir: &Path) -> io::Result<Self> {
        let path = dir.join("manifest");
        let bytes = fs::read(&path)?;
        let (body, _) = bytes
            .split_last_chunk()
            .filter(|(body, checksum)| crc32fast::hash(body) == u32::from_le_bytes(**checksum))
            .ok_or_else(|| corrupt(&path))?;
        let body = body.strip_prefix(FORMAT).ok_or_else(|| {
            let cause = "was written by another version of Understudy; run that version again";
            io::Error::new(io::ErrorKind::Unsupported, format!("{} {cause}", dir.display()))
        })?;
        let manifest: Self = postcard::from_bytes(body).map_err(|_| corrupt(&path))?;
        manifest.verify(dir)?;
        Ok(manifest)
    }

    pub(super) fn verify(&self, dir: &Path) -> io::Result<()> {
        for (lane, seal) in &self.parts {
            let path = part_path(dir, *lane, self.index());
            let mut found = Sealing(io::sink(), Seal::default());
            io::copy(&mut File::open(&path)?, &mut found)?;
            if found.1 != *seal {
                return Err(corrupt(&path));
            }
        }
        Ok(())
    }

    /// Makes this the snapshot of `dir`, in one step. Its parts must be durable.
    pub(super) fn store(&self, dir: &Path) -> io::Result<()> {
        let mut bytes = postcard::to_extend(self, FORMAT.to_vec()).map_err(io::Error::other)?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        sync_dir(dir)?;
        write_part(&dir.join("manifest"), |out| out.write_all(&bytes))?;
        sync_dir(dir)
    }

    /// Removes from `dir` the parts of every other snapshot.
    pub(super) fn sweep(&self, dir: &Path) -> io::Result<()> {
        for path in super::list(dir)? {
            let current = self.parts.keys().any(|lane| part_path(dir, *lane, self.index()) == path);
            if path.extension().is_some_and(|extension| extension == "snapshot") && !current {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
