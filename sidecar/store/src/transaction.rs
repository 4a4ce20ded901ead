//! The rules for changing keys. Each operation checks things in the order that ZooKeeper does, so
//! that a request with two faults gets the same error.

use bytes::Bytes;

use crate::path::{lineage, parent};
use crate::tree::{Contents, Tree};
use crate::{
    Acl, BadPath, Change, Create, Error, Event, EventKind, Expect, Identity, Lifetime, Node, Op,
    Path, Permission, Revision, Stat, Written, limits,
};

enum Undo {
    Remove(Path),
    Insert(Path, Box<Node>),
    Edit(Path, Contents),
}

/// Changes that share one revision. Dropped before [`commit`](Self::commit), it undoes them.
pub(crate) struct Transaction<'a> {
    tree: &'a mut Tree,
    revision: Revision,
    time: u64,
    identities: &'a [Identity],
    undo: Vec<Undo>,
    changes: Vec<Change>,
}

impl<'a> Transaction<'a> {
    pub(crate) fn new(
        tree: &'a mut Tree,
        (revision, time): (Revision, u64),
        identities: &'a [Identity],
    ) -> Self {
        Self { tree, revision, time, identities, undo: Vec::new(), changes: Vec::new() }
    }

    pub(crate) fn commit(mut self) -> Vec<Change> {
        self.undo.clear();
        std::mem::take(&mut self.changes)
    }

    pub(crate) fn run(&mut self, op: Op) -> Result<Written, Error> {
        match op {
            Op::Create(create) => self.create(create),
            Op::Set { path, value, expect } => self.set(&path, value, expect),
            Op::Put(create, expect) => match self.tree.get(&create.path) {
                Ok(node)
                    if [Lifetime::Persistent, node.stat.lifetime].contains(&create.lifetime) =>
                {
                    self.set(&create.path, create.value, expect)
                }
                Err(missing) if expect != Expect::Any => Err(missing),
                _ => self.create(create),
            },
            Op::Delete { path, expect } => self.delete(&path, expect),
            Op::Check { path, expect } => {
                let (path, stat) = self.find(&path, Permission::Read)?;
                check(expect, stat.version, &stat)?;
                Ok(Written { path, stat, created: false })
            }
            Op::SetAcl { path, acl, expect } => self.set_acl(&path, acl, expect),
        }
    }

    /// Deletes a key that has no children, whatever the ACL.
    pub(crate) fn remove(&mut self, path: Path) -> Result<(), Error> {
        let node = self.tree.remove(&path)?;
        self.note(EventKind::Deleted, &path, node.acl.clone());
        self.undo.push(Undo::Insert(path.clone(), node));
        self.count_in_parent(&path, 0)
    }

    fn create(&mut self, create: Create) -> Result<Written, Error> {
        let Create { mut path, value, acl, lifetime, sequential, parents } = create;
        if path == "/" && !sequential {
            return Err(Error::Exists);
        }
        let slash = path.rfind('/').ok_or(BadPath::Relative)?;
        let parent = &path[..slash.max(1)];
        let acl = acl.resolve(self.identities)?;
        if let Some(lifetime) = parents {
            Path::check(parent)?;
            let missing = lineage(parent).take_while(|path| self.tree.get(path).is_err());
            for path in missing.collect::<Vec<_>>().into_iter().rev() {
                self.create(Create { lifetime, ..Create::new(path, "") })?;
            }
        }
        let parent = self.tree.get(parent)?;
        parent.acl.require(Permission::Create, self.identities)?;
        if sequential {
            path = format!("{path}{:010}", parent.stat.births);
        }
        let path = Path::new(&path)?;
        if self.tree.get(&path).is_ok() {
            return Err(Error::Exists);
        }
        if parent.stat.owner().is_some() {
            return Err(Error::EphemeralParent);
        }
        refuse_reserved(&path)?;
        if self.tree.len() >= limits::KEYS {
            return Err(Error::Limit(limits::KEYS, "keys"));
        }
        let stat = Stat {
            created: self.revision,
            modified: self.revision,
            children_modified: self.revision,
            created_at: self.time,
            modified_at: self.time,
            bytes: measure(&value)?,
            lifetime,
            ..Stat::default()
        };
        self.note(EventKind::Created, &path, acl.clone());
        self.tree.insert(path.clone(), Node { value, acl, stat, ..Node::default() }.into());
        self.undo.push(Undo::Remove(path.clone()));
        self.count_in_parent(&path, 1)?;
        self.check_room()?;
        Ok(Written { path, stat, created: true })
    }

    fn set(&mut self, path: &str, value: Option<Bytes>, expect: Expect) -> Result<Written, Error> {
        let (path, before) = self.find(path, Permission::Write)?;
        check(expect, before.version, &before)?;
        refuse_reserved(&path)?;
        let (bytes, modified, modified_at) = (measure(&value)?, self.revision, self.time);
        let version = before.version.wrapping_add(1);
        let (acl, stat) = self.edit(&path, |node| {
            node.value = value;
            node.stat = Stat { modified, modified_at, version, bytes, ..before };
        })?;
        self.note(EventKind::Changed, &path, acl);
        self.check_room()?;
        Ok(Written { path, stat, created: false })
    }

    fn set_acl(&mut self, path: &str, acl: Acl, expect: Expect) -> Result<Written, Error> {
        Path::check(path)?;
        let acl = acl.resolve(self.identities)?;
        let (path, before) = self.find(path, Permission::Admin)?;
        check(expect, before.acl_version, &before)?;
        refuse_reserved(&path)?;
        let (_, stat) = self.edit(&path, |node| {
            (node.acl, node.stat.acl_version) = (acl, before.acl_version.wrapping_add(1));
        })?;
        self.check_room()?;
        Ok(Written { path, stat, created: false })
    }

    fn delete(&mut self, path: &str, expect: Expect) -> Result<Written, Error> {
        let parent = parent(path).ok_or(if path == "/" {
            Error::Reserved
        } else {
            BadPath::Relative.into()
        })?;
        refuse_reserved(path)?;
        self.tree.get(parent)?.acl.require(Permission::Delete, self.identities)?;
        let (path, node) = self.tree.entry(path)?;
        let (path, stat) = (path.clone(), node.stat);
        check(expect, stat.version, &stat)?;
        if stat.children > 0 {
            return Err(Error::NotEmpty);
        }
        self.remove(path.clone())?;
        Ok(Written { path, stat, created: false })
    }

    fn find(&self, path: &str, permission: Permission) -> Result<(Path, Stat), Error> {
        Path::check(path)?;
        let (path, node) = self.tree.entry(path)?;
        node.acl.require(permission, self.identities)?;
        Ok((path.clone(), node.stat))
    }

    /// Returns the ACL that the key had, and its new stat.
    fn edit(&mut self, path: &Path, change: impl FnOnce(&mut Node)) -> Result<(Acl, Stat), Error> {
        let (before, stat) = self.tree.edit(path, change)?;
        let acl = before.1.clone();
        self.undo.push(Undo::Edit(path.clone(), before));
        Ok((acl, stat))
    }

    fn count_in_parent(&mut self, child: &str, births: i32) -> Result<(), Error> {
        let parent = self.tree.entry(parent(child).ok_or(Error::Reserved)?)?.0.clone();
        let revision = self.revision;
        let (acl, _) = self.edit(&parent, |Node { stat, .. }| {
            (stat.births, stat.children_modified) = (stat.births.wrapping_add(births), revision);
        })?;
        self.note(EventKind::ChildrenChanged, &parent, acl);
        Ok(())
    }

    fn note(&mut self, kind: EventKind, path: &Path, acl: Acl) {
        let event = Event { kind, path: path.clone(), revision: self.revision };
        self.changes.push(Change { event, acl });
    }

    fn check_room(&self) -> Result<(), Error> {
        let full = Error::Limit(limits::TOTAL_BYTES, "bytes of keys");
        if self.tree.bytes() > limits::TOTAL_BYTES { Err(full) } else { Ok(()) }
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        while let Some(undo) = self.undo.pop() {
            let undone = match undo {
                Undo::Remove(path) => self.tree.remove(&path).is_ok(),
                Undo::Insert(path, node) => {
                    self.tree.insert(path, node);
                    true
                }
                Undo::Edit(path, was) => {
                    self.tree.edit(&path, |node| (node.value, node.acl, node.stat) = was).is_ok()
                }
            };
            debug_assert!(undone);
        }
    }
}

fn check(expect: Expect, version: i32, stat: &Stat) -> Result<(), Error> {
    match expect {
        Expect::Version(expected) if expected != version => Err(Error::Changed),
        Expect::Modified(expected) if expected != stat.modified => Err(Error::Changed),
        _ => Ok(()),
    }
}

fn measure(value: &Option<Bytes>) -> Result<u32, Error> {
    let bytes = value.as_ref().map_or(0, Bytes::len);
    if bytes > limits::VALUE_BYTES { Err(Error::ValueTooLarge) } else { Ok(bytes as u32) }
}

fn refuse_reserved(path: &str) -> Result<(), Error> {
    let rest = path.strip_prefix("/zookeeper");
    let reserved = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    if reserved { Err(Error::Reserved) } else { Ok(()) }
}
