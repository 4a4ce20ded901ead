use std::collections::BTreeSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Acl, Path, Revision, SessionId};

/// What, besides a delete, ends a key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lifetime {
    #[default]
    Persistent,
    /// The end of this session.
    Ephemeral(SessionId),
    /// Having had children and having none now.
    Container,
    /// Having no children and no change for this many milliseconds.
    Ttl(u64),
}

/// All about a key but its value. Times are milliseconds since 1970, by the primary's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub created: Revision,
    pub modified: Revision,
    /// When a child was last created or deleted.
    pub children_modified: Revision,
    pub created_at: u64,
    pub modified_at: u64,
    pub version: i32,
    pub acl_version: i32,
    /// How many children it has ever had, which numbers the next sequential one.
    pub births: i32,
    pub children: u32,
    pub bytes: u32,
    pub lifetime: Lifetime,
}

impl Stat {
    /// Creations plus deletions of children.
    pub fn children_version(&self) -> i32 {
        self.births.wrapping_mul(2).wrapping_sub(self.children as i32)
    }

    pub fn owner(&self) -> Option<SessionId> {
        match self.lifetime {
            Lifetime::Ephemeral(session) => Some(session),
            _ => None,
        }
    }

    /// Whether a container or a key with a TTL has come to its end.
    pub(crate) fn has_lapsed(&self, time: u64) -> bool {
        self.children == 0
            && match self.lifetime {
                Lifetime::Container => self.births != 0,
                Lifetime::Ttl(ttl) => time.saturating_sub(self.modified_at) > ttl,
                Lifetime::Persistent | Lifetime::Ephemeral(_) => false,
            }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// ZooKeeper tells no value from an empty one.
    pub value: Option<Bytes>,
    pub acl: Acl,
    pub stat: Stat,
    #[serde(skip)]
    pub children: BTreeSet<Path>,
}

impl Node {
    pub(crate) fn bytes(&self) -> usize {
        self.value.as_ref().map_or(0, Bytes::len) + self.acl.bytes()
    }
}
