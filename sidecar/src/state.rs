//! A member's identity and its election memory, stored with its data.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;
use understudy_core::{MemberId, digest};
use understudy_election::Memory;

const FORMAT: u32 = 1;
/// One sector, rewritten in place: that is atomic, and works on a full disk.
const SIZE: usize = 512;

/// The file holds this as JSON, a line with its digest, and spaces up to `SIZE`.
#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    id: MemberId,
    /// The UID of the claim or pod that this was made on. A copy elsewhere is another member.
    volume: String,
    memory: Memory,
}

pub(crate) struct State {
    pub(crate) id: MemberId,
    stored: Stored,
    /// Locked, so that no two processes are ever the same member.
    file: File,
}

impl State {
    pub(crate) fn open(directory: &Path, volume: &str) -> anyhow::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o770).create(directory)?;
        let mut options = File::options();
        let mut file =
            options.read(true).write(true).create(true).open(directory.join("member"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another member is using this volume: give each pod a volume of its own")
            }
            locked => locked?,
        }
        let mut bytes = Vec::new();
        (&mut file).take(SIZE as u64).read_to_end(&mut bytes)?;
        let mut found = decode(&bytes)?;
        if let Some(stored) = found.take_if(|stored| stored.volume == volume) {
            return Ok(Self { id: stored.id, stored, file });
        }
        if !bytes.is_empty() {
            warn!("the state here is another member's, or damaged: starting as a new member");
        }
        // JSON tools round larger numbers, and people may pass the Lease through them.
        let id = MemberId(rand::random::<u64>() >> 11);
        let memory = found.map(|stored| stored.memory).unwrap_or_default();
        let stored = Stored { format: FORMAT, id, volume: volume.into(), memory };
        write(&file, &stored)?;
        for parent in directory.ancestors().take(3) {
            File::open(parent)?.sync_all()?;
        }
        Ok(Self { id, stored, file })
    }

    pub(crate) fn memory(&self) -> Memory {
        self.stored.memory
    }

    /// Returns once `memory` is durable.
    pub(crate) fn remember(&mut self, memory: Memory) -> io::Result<()> {
        if memory != self.stored.memory {
            let stored = Stored { memory, volume: self.stored.volume.clone(), ..self.stored };
            write(&self.file, &stored)?;
            self.stored = stored;
        }
        Ok(())
    }
}

fn write(file: &File, stored: &Stored) -> io::Result<()> {
    let json = serde_json::to_string(stored)?;
    let text = format!("{json}\n{:016x}\n", digest(json.as_bytes()));
    file.write_all_at(format!("{text:SIZE$}").as_bytes(), 0)?;
    file.sync_data()
}

/// `None` for a file that is empty or damaged.
fn decode(bytes: &[u8]) -> anyhow::Result<Option<Stored>> {
    let mut lines = bytes.split(|&byte| byte == b'\n');
    let (json, sum) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());
    if sum != format!("{:016x}", digest(json)).as_bytes() {
        return Ok(None);
    }
    let stored: serde_json::Value = serde_json::from_slice(json)?;
    let format = &stored["format"];
    ensure!(*format == FORMAT, "the state has format {format}: run a newer Understudy");
    Ok(Some(serde_json::from_value(stored)?))
}

#[cfg(test)]
mod tests {
    use understudy_core::Term;

    use super::*;

    #[test]
    fn a_member_keeps_its_identity_and_memory_on_its_own_volume_only() {
        let directory = tempfile::tempdir().unwrap();
        let open = |volume| State::open(directory.path(), volume);
        let memory = Memory { term: Term(7), ..Memory::default() };
        let mut first = open("claim").unwrap();
        first.remember(memory).unwrap();
        assert!(open("claim").is_err(), "it is locked");
        let id = first.id;
        drop(first);

        assert_eq!(open("claim").map(|it| (it.id, it.memory())).unwrap(), (id, memory));
        let clone = open("clone").unwrap();
        assert_ne!(clone.id, id);
        assert_eq!(clone.memory(), memory, "terms go on rising");
    }

    #[test]
    fn damage_makes_a_new_member_and_a_newer_format_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("member");
        let id = State::open(directory.path(), "claim").unwrap().id;
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("\"term\":0", "\"term\":1"))
            .unwrap();
        let mut state = State::open(directory.path(), "claim").unwrap();
        assert_ne!(state.id, id);

        state.stored.format += 1;
        write(&state.file, &state.stored).unwrap();
        drop(state);
        let error = State::open(directory.path(), "claim").err().unwrap();
        assert!(error.to_string().contains("newer"), "{error}");
    }
}
