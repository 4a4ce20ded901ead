use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;

use crate::path::parent;
use crate::{Acl, Error, Grant, Lifetime, Node, Path, Permission, SessionId, Stat};

/// The keys, with their indexes. It keeps those right and knows no other rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tree {
    nodes: HashMap<Path, Box<Node>>,
    ephemerals: HashMap<SessionId, BTreeSet<Path>>,
    /// Containers and keys with a TTL.
    lapsing: BTreeSet<Path>,
    bytes: usize,
}

impl Tree {
    /// The keys that ZooKeeper's clients expect of every server.
    pub(crate) fn initial() -> Self {
        let mut tree = Self::default();
        for text in ["/", "/zookeeper", "/zookeeper/config", "/zookeeper/quota"] {
            let acl = match text {
                "/zookeeper/config" => Acl::new(vec![Grant::to_anyone(Permission::Read as i32)]),
                _ => Acl::default(),
            };
            let path = Path::new(text).expect("the built-in paths are valid");
            tree.insert(path, Node { value: Some(Bytes::new()), acl, ..Node::default() }.into());
        }
        tree
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn entry(&self, path: &str) -> Result<(&Path, &Node), Error> {
        self.nodes.get_key_value(path).map(|(path, node)| (path, &**node)).ok_or(Error::NoKey)
    }

    pub(crate) fn get(&self, path: &str) -> Result<&Node, Error> {
        self.entry(path).map(|(_, node)| node)
    }

    pub(crate) fn ephemerals(&self, session: SessionId) -> impl Iterator<Item = &Path> {
        self.ephemerals.get(&session).into_iter().flatten()
    }

    pub(crate) fn lapsing(&self) -> impl Iterator<Item = (&Path, &Node)> {
        self.lapsing.iter().filter_map(|path| self.entry(path).ok())
    }

    /// The key and all below it, each before its children.
    pub(crate) fn walk(&self, path: &str) -> impl Iterator<Item = (&Path, &Node)> {
        let mut stack: Vec<_> = self.entry(path).into_iter().map(|(path, _)| path).collect();
        std::iter::from_fn(move || {
            let (path, node) = self.entry(stack.pop()?).ok()?;
            stack.extend(&node.children);
            Some((path, node))
        })
    }

    pub(crate) fn insert(&mut self, path: Path, node: Box<Node>) {
        if let Some(parent) = parent(&path).and_then(|parent| self.nodes.get_mut(parent)) {
            parent.children.insert(path.clone());
            parent.stat.children = parent.children.len() as u32;
        }
        match node.stat.lifetime {
            Lifetime::Persistent => false,
            Lifetime::Ephemeral(owner) => {
                self.ephemerals.entry(owner).or_default().insert(path.clone())
            }
            Lifetime::Container | Lifetime::Ttl(_) => self.lapsing.insert(path.clone()),
        };
        self.bytes += path.len() + node.bytes();
        self.nodes.insert(path, node);
    }

    pub(crate) fn remove(&mut self, path: &str) -> Result<Box<Node>, Error> {
        let node = self.nodes.remove(path).ok_or(Error::NoKey)?;
        if let Some(parent) = parent(path).and_then(|parent| self.nodes.get_mut(parent)) {
            parent.children.remove(path);
            parent.stat.children = parent.children.len() as u32;
        }
        if let Some(owner) = node.stat.owner()
            && let Some(owned) = self.ephemerals.get_mut(&owner)
            && owned.remove(path)
            && owned.is_empty()
        {
            self.ephemerals.remove(&owner);
        }
        self.lapsing.remove(path);
        self.bytes -= path.len() + node.bytes();
        Ok(node)
    }

    /// Changes a key in place, and returns how it was and its new stat.
    pub(crate) fn edit(
        &mut self,
        path: &str,
        change: impl FnOnce(&mut Node),
    ) -> Result<(Contents, Stat), Error> {
        let node = self.nodes.get_mut(path).ok_or(Error::NoKey)?;
        let before = (node.value.clone(), node.acl.clone(), node.stat);
        self.bytes -= node.bytes();
        change(node);
        self.bytes += node.bytes();
        Ok((before, node.stat))
    }
}

/// A key without its children.
pub(crate) type Contents = (Option<Bytes>, Acl, Stat);
