use rusqlite::types::{Assign, FromSql, FromSqlResult, ValueRef};
use rusqlite::{Row, ToSql, params};

use super::{Index, PAGE};
use crate::change::ObjectId;
use crate::error::Result;
use crate::path::FilePath;

/// Shown in place of an object: something of ours is there, but nothing builds on it any more.
pub(crate) const OUTDATED: ObjectId = ObjectId(-1);

/// The names below the path `?1`. In bytes, `0` follows `/`.
macro_rules! below {
    () => {
        "(parent = ?1 OR (parent >= CAST(?1 || '/' AS BLOB) AND parent < CAST(?1 || '0' AS BLOB)))"
    };
}

#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub(crate) path: FilePath,
    /// What the name leads to in the replicated state.
    pub(crate) object: Option<ObjectId>,
    /// What it leads to on this member's disk.
    pub(crate) shown: Option<ObjectId>,
    /// Its delay has passed since it last changed.
    pub(crate) settled: bool,
    pub(crate) stage: Stage,
    /// Of what is shown, or zero if that must be read to be sure.
    pub(crate) fingerprint: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The disk matches the replicated state. On a primary it always does.
    Current = 0,
    Pending = 1,
    /// Everything is in place to publish it, which must be finished even after a crash.
    Publishing = 2,
}

impl Name {
    pub(crate) fn unused(path: &FilePath) -> Self {
        let (object, shown, stage) = (None, None, Stage::Current);
        Self { path: path.clone(), object, shown, settled: true, stage, fingerprint: 0 }
    }

    fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            path: FilePath::from_parts(row.get_ref(0)?.as_bytes()?, row.get_ref(1)?.as_bytes()?),
            object: row.get(2)?,
            shown: row.get(3)?,
            settled: row.get(4)?,
            stage: match row.get(5)? {
                0 => Stage::Current,
                1 => Stage::Pending,
                _ => Stage::Publishing,
            },
            fingerprint: row.get::<_, i64>(6)? as u64,
        })
    }
}

impl Index {
    pub(crate) fn name(&self, path: &FilePath) -> Result<Name> {
        let name = self.one(
            "SELECT * FROM names WHERE parent = ? AND name = ?",
            path.split(),
            Name::read,
        )?;
        Ok(name.unwrap_or_else(|| Name::unused(path)))
    }

    pub(crate) fn put_name(&self, name: &Name) -> Result {
        let Name { path, object, shown, settled, stage, fingerprint } = name;
        let (parent, last) = path.split();
        if object.is_none() && shown.is_none() {
            return self.run("DELETE FROM names WHERE parent = ? AND name = ?", (parent, last));
        }
        self.run(
            "INSERT OR REPLACE INTO names VALUES (?, ?, ?, ?, ?, ?, ?)",
            params![parent, last, object, shown, settled, *stage as u8, *fingerprint as i64],
        )
    }

    /// Points `name` at another object, or at none. The one that it led to may now be an orphan.
    pub(crate) fn repoint(&self, name: &mut Name, object: Option<ObjectId>) -> Result {
        if let Some(former) = std::mem::replace(&mut name.object, object) {
            self.orphan(former)?;
        }
        self.put_name(name)
    }

    /// The next sweep drops the object, unless it has a name by then.
    pub(crate) fn orphan(&self, id: ObjectId) -> Result {
        self.run("INSERT OR IGNORE INTO orphans VALUES (?)", [id])
    }

    pub(crate) fn set_stage(&self, path: &FilePath, stage: Stage) -> Result {
        let (parent, name) = path.split();
        let sql = "UPDATE names SET stage = ? WHERE parent = ? AND name = ?";
        self.run(sql, (stage as u8, parent, name))
    }

    pub(crate) fn children(&self, directory: &FilePath) -> Result<Vec<Name>> {
        self.all("SELECT * FROM names WHERE parent = ?", [directory.as_bytes()], Name::read)
    }

    pub(crate) fn below(&self, path: &FilePath) -> Result<Vec<Name>> {
        self.all(concat!("SELECT * FROM names WHERE ", below!()), [path.as_bytes()], Name::read)
    }

    pub(crate) fn names_of(&self, id: ObjectId) -> Result<Vec<Name>> {
        self.all("SELECT * FROM names WHERE object = ?", [id], Name::read)
    }

    pub(crate) fn showing(&self, id: ObjectId) -> Result<Vec<Name>> {
        self.all("SELECT * FROM names WHERE shown = ? AND shown > 0", [id], Name::read)
    }

    /// Forgets the names below `path`, which are gone from the disk.
    pub(crate) fn forget_below(&self, path: &FilePath) -> Result {
        self.orphan_below(path)?;
        self.run(concat!("DELETE FROM names WHERE ", below!()), [path.as_bytes()])
    }

    /// Takes the names below `path` out of the replicated state, to be removed from the disk later.
    pub(crate) fn retire_below(&self, path: &FilePath) -> Result {
        self.orphan_below(path)?;
        self.run(
            concat!("DELETE FROM names WHERE shown IS NULL AND ", below!()),
            [path.as_bytes()],
        )?;
        let retire =
            concat!("UPDATE names SET object = NULL, stage = 1, settled = 0 WHERE ", below!());
        self.run(retire, [path.as_bytes()])
    }

    /// Empties the replicated state, before another is put in its place name by name.
    pub(crate) fn unname_all(&self) -> Result {
        self.run("INSERT OR IGNORE INTO orphans SELECT id FROM objects", [])?;
        self.run("DELETE FROM names WHERE shown IS NULL", [])?;
        self.run("UPDATE names SET object = NULL", [])
    }

    /// The names that the new state lacks are to be removed from the disk.
    pub(crate) fn retire_unnamed(&self) -> Result {
        self.run("UPDATE names SET stage = 1, settled = 1 WHERE object IS NULL", [])
    }

    fn orphan_below(&self, path: &FilePath) -> Result {
        let select = concat!(
            "INSERT OR IGNORE INTO orphans SELECT object FROM names WHERE +object NOT NULL AND ",
            below!()
        );
        self.run(select, [path.as_bytes()])
    }

    /// An object has changed under all of its names.
    pub(crate) fn mark_names(&self, id: ObjectId, stage: Stage, settled: bool) -> Result {
        self.run(
            "UPDATE names SET stage = ?2, settled = ?3
             WHERE object = ?1 AND (stage != ?2 OR settled != ?3)",
            (id, stage as u8, settled),
        )
    }

    pub(crate) fn set_fingerprint(&self, shown: ObjectId, fingerprint: u64) -> Result {
        self.run(
            "UPDATE names SET fingerprint = ?2 WHERE shown = ?1 AND shown > 0 AND fingerprint != ?2",
            (shown, fingerprint as i64),
        )
    }

    /// Wherever the object is shown, that is no longer a version to build on.
    pub(crate) fn outdate(&self, id: ObjectId) -> Result {
        self.run(
            "UPDATE names SET shown = -1, stage = max(stage, 1) WHERE shown = ? AND shown > 0",
            [id],
        )
    }

    /// Returns whether `path` was waiting for this.
    pub(crate) fn settle(&self, path: &FilePath) -> Result<bool> {
        let sql = "UPDATE names SET settled = 1 WHERE parent = ? AND name = ? AND NOT settled";
        self.run(sql, path.split())?;
        Ok(self.connection.changes() > 0)
    }

    pub(crate) fn settle_removals_below(&self, path: &FilePath) -> Result {
        let sql = concat!(
            "UPDATE names SET settled = 1 WHERE NOT settled AND object IS NULL AND ",
            below!()
        );
        self.run(sql, [path.as_bytes()])
    }

    /// The next page of all names. Parents come before their children.
    pub(crate) fn names_after(&self, path: &FilePath) -> Result<Vec<Name>> {
        self.page("(parent, name) > (?, ?) ORDER BY parent, name", path)
    }

    pub(crate) fn unsettled_after(&self, path: &FilePath) -> Result<Vec<Name>> {
        self.page("NOT settled AND (parent, name) > (?, ?) ORDER BY parent, name", path)
    }

    pub(crate) fn pending_after(&self, path: &FilePath) -> Result<Vec<Name>> {
        self.page("stage > 0 AND stage = 1 AND (parent, name) > (?, ?) ORDER BY parent, name", path)
    }

    pub(crate) fn publishing(&self) -> Result<Vec<Name>> {
        self.all(
            "SELECT * FROM names WHERE stage > 0 AND stage = 2 ORDER BY parent, name",
            [],
            Name::read,
        )
    }

    /// The next page of pending removals, backwards, so that children come before their parents.
    pub(crate) fn removals_before(&self, path: &FilePath) -> Result<Vec<Name>> {
        let clause = "stage > 0 AND stage = 1 AND object IS NULL AND (parent, name) < (?, ?)
                      ORDER BY parent DESC, name DESC";
        self.page(clause, path)
    }

    fn page(&self, clause: &str, from: &FilePath) -> Result<Vec<Name>> {
        self.all(
            &format!("SELECT * FROM names WHERE {clause} LIMIT {PAGE}"),
            from.split(),
            Name::read,
        )
    }

    /// Goes through every name that `page` lists. `visit` may change the index.
    pub(crate) fn each(
        &self,
        page: fn(&Self, &FilePath) -> Result<Vec<Name>>,
        mut visit: impl FnMut(Name) -> Result,
    ) -> Result {
        let mut names = page(self, &FilePath::default())?;
        while let Some(last) = names.last().map(|name| name.path.clone()) {
            names.into_iter().try_for_each(&mut visit)?;
            names = page(self, &last)?;
        }
        Ok(())
    }

    pub(crate) fn distrust_fingerprints(&self) -> Result {
        self.run("UPDATE names SET fingerprint = 0", [])?;
        self.run("UPDATE objects SET inode = NULL", [])
    }
}

impl ToSql for ObjectId {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        self.0.to_sql(assign)
    }
}

impl FromSql for ObjectId {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(Self)
    }
}
