use std::ops::Range;

use rusqlite::Row;
use rusqlite::types::FromSqlError;

use super::{Index, PAGE};
use crate::blocks::{Hash, SPAN_BLOCKS, mix, sum};
use crate::change::{ObjectId, Version};
use crate::directory::Status;
use crate::error::Result;
use crate::tree::RootId;

/// An object's content on this member is its base, overlaid with some blocks of its staged file.
/// With no base, the staged file is all of it.
#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub(crate) id: ObjectId,
    pub(crate) version: Version,
    /// The digest of the content that this member has.
    pub(crate) held: Hash,
    /// The digest of the version that was last published here, while that file is still there.
    pub(crate) base: Option<Hash>,
    pub(crate) staged: bool,
    /// That file's identity and fingerprint, by which a primary knows it under a new name.
    pub(crate) seen: Option<(u64, u64)>,
}

impl Object {
    pub(crate) fn new(id: ObjectId, version: Version) -> Self {
        Self { id, version, held: 0, base: None, staged: false, seen: None }
    }

    pub(crate) fn is_missing(&self) -> bool {
        self.held != self.version.digest
    }

    /// Hard links are kept within each replicated directory, but not between them.
    pub(crate) fn identity(root: RootId, status: &Status) -> u64 {
        mix(&[root.0.into(), status.inode])
    }

    fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let body = postcard::from_bytes(row.get_ref(3)?.as_bytes()?);
        let (version, held, base, staged, fingerprint) = body.map_err(FromSqlError::other)?;
        let seen = row.get::<_, Option<i64>>(1)?.map(|inode| (inode as u64, fingerprint));
        Ok(Self { id: row.get(0)?, version, held, base, staged, seen })
    }
}

impl Index {
    pub(crate) fn object(&self, id: Option<ObjectId>) -> Result<Option<Object>> {
        id.map_or(Ok(None), |id| self.one("SELECT * FROM objects WHERE id = ?", [id], Object::read))
    }

    pub(crate) fn object_seen_as(&self, identity: u64) -> Result<Option<Object>> {
        self.one("SELECT * FROM objects WHERE inode = ?", [identity as i64], Object::read)
    }

    pub(crate) fn put(&self, object: &Object) -> Result {
        let Object { id, version, held, base, staged, seen } = object;
        let (inode, fingerprint) = (seen.map(|it| it.0 as i64), seen.map_or(0, |it| it.1));
        let body = postcard::to_stdvec(&(version, held, base, staged, fingerprint))?;
        self.run(
            "INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?)",
            (id, inode, object.is_missing(), body),
        )
    }

    /// At most `limit` of the objects whose content this member lacks, from `first` on.
    pub(crate) fn missing_from(&self, first: ObjectId, limit: u32) -> Result<Vec<Object>> {
        let sql = "SELECT * FROM objects INDEXED BY missing WHERE missing AND id >= ? ORDER BY id LIMIT ?";
        self.all(sql, (first, limit), Object::read)
    }

    pub(crate) fn is_complete(&self) -> Result<bool> {
        Ok(self.missing_from(ObjectId(0), 1)?.is_empty())
    }

    /// Gives an object another id. None of its blocks may be staged.
    pub(crate) fn rekey(&self, old: ObjectId, new: ObjectId) -> Result {
        self.run("UPDATE objects SET id = ?2 WHERE id = ?1", [old, new])?;
        self.run("UPDATE hashes SET object = ?2 WHERE object = ?1", [old, new])?;
        self.run("UPDATE names SET shown = ?2 WHERE shown = ?1 AND shown > 0", [old, new])
    }

    /// Drops the objects that have lost their last name, and tells `dropped` of each.
    pub(crate) fn sweep(&self, mut dropped: impl FnMut(&Object)) -> Result {
        loop {
            let ids =
                self.all("SELECT id FROM orphans LIMIT ?", [PAGE as u32], |row| row.get(0))?;
            let Some(&last) = ids.last() else { return Ok(()) };
            for id in ids {
                if self.one("SELECT 1 FROM names WHERE object = ?", [id], |_| Ok(()))?.is_none()
                    && let Some(object) = self.object(Some(id))?
                {
                    self.outdate(id)?;
                    self.clear_overlay(id)?;
                    self.run("DELETE FROM hashes WHERE object = ?", [id])?;
                    self.run("DELETE FROM objects WHERE id = ?", [id])?;
                    dropped(&object);
                }
            }
            self.run("DELETE FROM orphans WHERE id <= ?", [last])?;
        }
    }

    /// The hashes of the blocks that this member has in `span`.
    pub(crate) fn hashes(&self, id: ObjectId, span: Range<u64>) -> Result<Vec<Hash>> {
        Ok(self.hash_row(id, span.start)?[within_row(&span)].to_vec())
    }

    /// Records that the blocks from `first` on now have the hashes `new`, and returns their old ones.
    pub(crate) fn replace_hashes(
        &self,
        object: &mut Object,
        first: u64,
        new: &[Hash],
    ) -> Result<Vec<Hash>> {
        let empty = object.held == 0;
        let mut row =
            if empty { [0; SPAN_BLOCKS as usize] } else { self.hash_row(object.id, first)? };
        let slots = &mut row[within_row(&(first..first + new.len() as u64))];
        let old = slots.to_vec();
        if old != new {
            slots.copy_from_slice(new);
            object.held = sum(object.held, new).wrapping_sub(sum(0, &old));
            let used = row.iter().rposition(|hash| *hash != 0).map_or(0, |last| last + 1);
            let body: Vec<[u8; 16]> = row[..used].iter().map(|hash| hash.to_le_bytes()).collect();
            let row = (object.id, row_number(first), body.as_flattened());
            self.run("INSERT OR REPLACE INTO hashes VALUES (?, ?, ?)", row)?;
        }
        Ok(old)
    }

    /// One past the last block that may hold anything but zeros.
    pub(crate) fn extent(&self, id: ObjectId) -> Result<u64> {
        let sql = "SELECT span * ?2 + length(body) / 16 FROM hashes
                   WHERE object = ?1 AND length(body) > 0 ORDER BY span DESC LIMIT 1";
        let extent = self.one(sql, (id, SPAN_BLOCKS as i64), |row| row.get::<_, i64>(0))?;
        Ok(extent.unwrap_or(0) as u64)
    }

    fn hash_row(&self, id: ObjectId, block: u64) -> Result<[Hash; SPAN_BLOCKS as usize]> {
        let mut hashes = [0; SPAN_BLOCKS as usize];
        self.one(
            "SELECT body FROM hashes WHERE object = ? AND span = ?",
            (id, row_number(block)),
            |row| {
                for (hash, bytes) in
                    hashes.iter_mut().zip(row.get_ref(0)?.as_bytes()?.as_chunks().0)
                {
                    *hash = Hash::from_le_bytes(*bytes);
                }
                Ok(())
            },
        )?;
        Ok(hashes)
    }

    /// Records that these blocks, all in one span, come from the staged file.
    pub(crate) fn add_overlay(&self, id: ObjectId, blocks: Range<u64>) -> Result {
        let bits = within_row(&blocks).fold(0_i64, |bits, at| bits | 1 << at);
        self.run(
            "INSERT INTO overlay VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET blocks = blocks | ?3",
            (id, row_number(blocks.start), bits),
        )
    }

    /// The blocks that come from the staged file, in order.
    pub(crate) fn overlay(&self, id: ObjectId) -> Result<impl Iterator<Item = u64> + use<>> {
        let sql = "SELECT span, blocks FROM overlay WHERE object = ? ORDER BY span";
        let rows: Vec<(i64, i64)> = self.all(sql, [id], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(rows.into_iter().flat_map(|(row, bits)| {
            let set = (0..SPAN_BLOCKS).filter(move |at| bits & 1 << at != 0);
            set.map(move |at| row as u64 * SPAN_BLOCKS + at)
        }))
    }

    pub(crate) fn clear_overlay(&self, id: ObjectId) -> Result {
        self.run("DELETE FROM overlay WHERE object = ?", [id])
    }
}

fn row_number(block: u64) -> i64 {
    (block / SPAN_BLOCKS) as i64
}

fn within_row(blocks: &Range<u64>) -> Range<usize> {
    let start = (blocks.start % SPAN_BLOCKS) as usize;
    start..start + (blocks.end - blocks.start) as usize
}
