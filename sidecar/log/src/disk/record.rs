//! An entry on disk: its length, its checksum, and then the entry in postcard's format.
//!
//! The checksum starts from its segment's salt, so nothing that a reused file held before can pass.

use super::checksum_from;
use crate::Entry;

const HEADER_BYTES: usize = 8;

pub(super) fn encode(entry: &Entry, salt: u32, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; HEADER_BYTES]);
    postcard::to_io(entry, &mut *out).expect("an entry can always be written to memory");
    let (header, body) = out[start..].split_at_mut(HEADER_BYTES);
    header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    header[4..].copy_from_slice(&checksum_from(salt, body).to_le_bytes());
}

/// The whole records at the start of `bytes`, each with the offset at which it ends.
pub(super) fn decode(bytes: &[u8], salt: u32) -> impl Iterator<Item = (Entry, u64)> {
    let mut rest = bytes;
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        let (checksum, after) = after.split_first_chunk()?;
        let (body, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        if checksum_from(salt, body) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let entry = postcard::from_bytes(body).ok()?;
        rest = after;
        Some((entry, (bytes.len() - rest.len()) as u64))
    })
}
