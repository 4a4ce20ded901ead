use std::collections::{BTreeMap, VecDeque};

use understudy_core::Term;

use crate::applying::Applying;
use crate::notices::Notices;
use crate::tree::Tree;
use crate::{
    Change, Error, Identity, Node, Notice, Outcome, Path, Permission, Place, Proposal, Revision,
    Secret, Session, SessionId, Watches, lock,
};

/// Far more processes than can have a proposal outstanding at once.
const MAX_ORIGINS: usize = 256;

/// What the primary adds to a proposal.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    pub term: Term,
    /// Milliseconds since 1970.
    pub time: u64,
}

/// Something that a command did, for whoever waits on this member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    Key(Change),
    /// The session was opened or resumed.
    Attached(SessionId),
    /// One of its watches has fired.
    Noticed(SessionId),
    Ended(SessionId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Store {
    pub(crate) revision: Revision,
    pub(crate) tree: Tree,
    pub(crate) sessions: BTreeMap<SessionId, Session>,
    pub(crate) watches: Watches<SessionId>,
    pub(crate) notices: Notices,
    /// The next serial that is expected of each origin, the most recently heard first.
    pub(crate) origins: VecDeque<(u64, u64)>,
}

impl Default for Store {
    fn default() -> Self {
        Self {
            revision: 0,
            tree: Tree::initial(),
            sessions: BTreeMap::new(),
            watches: Watches::default(),
            notices: Notices::default(),
            origins: VecDeque::new(),
        }
    }
}

/// Reading.
impl Store {
    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// The key, whatever its ACL says.
    pub fn key(&self, path: &str) -> Result<&Node, Error> {
        self.tree.get(path)
    }

    pub fn read(&self, path: &str, identities: &[Identity]) -> Result<&Node, Error> {
        let node = self.key(path)?;
        node.acl.require(Permission::Read, identities).map(|()| node)
    }

    /// The key and all below it.
    pub fn subtree(&self, path: &str) -> impl Iterator<Item = (&Path, &Node)> {
        self.tree.walk(path)
    }

    pub fn key_count(&self) -> usize {
        self.tree.len()
    }

    pub fn key_bytes(&self) -> usize {
        self.tree.bytes()
    }

    pub fn sessions(&self) -> &BTreeMap<SessionId, Session> {
        &self.sessions
    }

    pub fn session(&self, id: SessionId) -> Result<&Session, Error> {
        self.sessions.get(&id).ok_or(Error::Expired)
    }

    /// A wrong secret looks like an ended session, so that it reveals nothing.
    pub fn authenticate(&self, id: SessionId, secret: Secret) -> Result<&Session, Error> {
        self.sessions.get(&id).filter(|session| session.secret == secret).ok_or(Error::Expired)
    }

    pub fn ephemerals(&self, session: SessionId) -> impl Iterator<Item = &Path> {
        self.tree.ephemerals(session)
    }

    pub fn watches(&self) -> &Watches<SessionId> {
        &self.watches
    }

    /// How many events the session has had, and those after `seen` unless some are dropped.
    pub fn notices(
        &self,
        session: SessionId,
        seen: u64,
    ) -> (u64, Option<impl Iterator<Item = Notice>>) {
        self.notices.after(session, seen)
    }

    pub fn place(&self, session: SessionId, lock: &str) -> Result<Place, Error> {
        self.session(session)?;
        lock::place(&self.tree, session, lock).ok_or(Error::NotQueued)
    }

    /// The paths of the locks that the session holds or awaits.
    pub fn locks(&self, session: SessionId) -> impl Iterator<Item = &str> {
        self.ephemerals(session).filter_map(lock::lock_of)
    }

    /// Whether any key is a container or has a TTL.
    pub fn may_lapse(&self) -> bool {
        self.tree.lapsing().next().is_some()
    }

    /// What [`Command::Reap`] would delete at `time`.
    pub fn lapsed(&self, time: u64) -> impl Iterator<Item = &Path> {
        self.tree.lapsing().filter(move |(_, node)| node.stat.has_lapsed(time)).map(|it| it.0)
    }

    /// The serial after the last that was applied from `origin`.
    pub fn next_serial(&self, origin: u64) -> u64 {
        self.origins.iter().find(|known| known.0 == origin).map_or(0, |known| known.1)
    }
}

/// Writing.
impl Store {
    /// Applies those commands of `proposal` that are new, and hands `done` each serial and outcome.
    pub fn apply(
        &mut self,
        stamp: Stamp,
        proposal: Proposal,
        effects: &mut Vec<Effect>,
        mut done: impl FnMut(u64, Outcome),
    ) {
        let Proposal { origin, first_serial, commands } = proposal;
        let mut fresh = 0;
        if let Some(origin) = origin {
            fresh = self.next_serial(origin);
            self.origins.retain(|known| known.0 != origin);
            self.origins.push_front((origin, fresh.max(first_serial + commands.len() as u64)));
            self.origins.truncate(MAX_ORIGINS);
        }
        for (serial, command) in (first_serial..).zip(commands).filter(|it| it.0 >= fresh) {
            self.revision = (self.revision + 1).max(stamp.term.0 << 32);
            let result = Applying { store: self, time: stamp.time, effects }.run(command);
            done(serial, Outcome { revision: self.revision, result });
        }
    }
}
