use crate::transaction::Transaction;
use crate::{
    Caller, Change, Command, Create, Effect, Error, Expect, Failure, Lifetime, Op, Path,
    Permission, Place, Reply, Session, SessionId, Store, WatchKind, limits, lock,
};

/// One command on its way.
pub(crate) struct Applying<'a> {
    pub(crate) store: &'a mut Store,
    pub(crate) time: u64,
    pub(crate) effects: &'a mut Vec<Effect>,
}

impl Applying<'_> {
    pub(crate) fn run(&mut self, command: Command) -> Result<Reply, Failure> {
        let store = &mut *self.store;
        match command {
            Command::Open { session, secret, timeout, client, member } => {
                let (opened_at, attached) = (self.time, store.revision);
                self.open(
                    session,
                    Session { secret, timeout, client, member, opened_at, attached },
                )?;
            }
            Command::Resume { session, secret, timeout, member } => {
                let known = store.authenticate(session, secret)?.clone();
                let resumed = Session { timeout, member, attached: store.revision, ..known };
                store.sessions.insert(session, resumed);
                self.effects.push(Effect::Attached(session));
            }
            Command::Close(session) => self.close(session)?,
            Command::Write(caller, ops) => return self.write(&caller, ops),
            Command::Watch(session, path, kind) => {
                store.session(session)?;
                store.watches.add(session, path, kind)?;
            }
            Command::Unwatch(session, path) => {
                store.session(session)?;
                let removed = WatchKind::ALL.map(|kind| store.watches.remove(session, &path, kind));
                removed.contains(&true).then_some(()).ok_or(Error::NoWatch)?;
            }
            Command::Lock(session, lock) => {
                if store.place(session, &lock) == Err(Error::NotQueued) {
                    self.write(&Caller::default(), vec![Op::Create(lock::ticket(session, &lock))])?;
                }
                return Ok(Reply::Queued(self.store.place(session, &lock)?));
            }
            Command::Unlock(session, lock, token) => {
                let place = store.place(session, &lock)?;
                if token.is_some_and(|token| token != place.token) {
                    return Err(Error::NotQueued.into());
                }
                self.leave(&place)?;
            }
            Command::StopWaiting(session, lock) => match store.place(session, &lock)? {
                place @ Place { behind: None, .. } => return Ok(Reply::Queued(place)),
                place => self.leave(&place)?,
            },
            Command::Reap(paths) => {
                for path in paths {
                    if self.store.key(&path).is_ok_and(|node| node.stat.has_lapsed(self.time)) {
                        self.remove(vec![path])?;
                    }
                }
            }
        }
        Ok(Reply::Done)
    }

    fn open(&mut self, id: SessionId, session: Session) -> Result<(), Error> {
        if self.store.sessions.len() >= limits::SESSIONS {
            return Err(Error::Limit(limits::SESSIONS, "sessions"));
        }
        if self.store.sessions.contains_key(&id) {
            return Err(Error::Exists);
        }
        self.store.sessions.insert(id, session);
        self.effects.push(Effect::Attached(id));
        Ok(())
    }

    fn close(&mut self, session: SessionId) -> Result<(), Error> {
        self.store.sessions.remove(&session).ok_or(Error::Expired)?;
        self.store.watches.forget(session);
        self.store.notices.forget(session);
        self.remove(self.store.ephemerals(session).cloned().collect())?;
        self.effects.push(Effect::Ended(session));
        Ok(())
    }

    fn write(&mut self, caller: &Caller, ops: Vec<Op>) -> Result<Reply, Failure> {
        let store = &mut *self.store;
        if let Some((session, attached)) = caller.connection
            && store.session(session)?.attached != attached
        {
            return Err(Error::Moved.into());
        }
        if ops.len() > limits::OPERATIONS {
            return Err(Error::TooManyOperations.into());
        }
        let mut transaction =
            Transaction::new(&mut store.tree, (store.revision, self.time), &caller.identities);
        let mut written = Vec::with_capacity(ops.len());
        for (operation, op) in ops.into_iter().enumerate() {
            let result = match owner(&op) {
                Some(owner) if !store.sessions.contains_key(&owner) => Err(Error::Expired),
                _ => transaction.run(op),
            };
            written.push(result.map_err(|error| Failure { operation, error })?);
        }
        let changes = transaction.commit();
        self.publish(changes);
        Ok(Reply::Written(written))
    }

    fn leave(&mut self, place: &Place) -> Result<(), Failure> {
        let delete = Op::Delete { path: place.key.to_string(), expect: Expect::Any };
        self.write(&Caller::default(), vec![delete]).map(drop)
    }

    fn remove(&mut self, paths: Vec<Path>) -> Result<(), Error> {
        let store = &mut *self.store;
        let mut transaction = Transaction::new(&mut store.tree, (store.revision, self.time), &[]);
        paths.into_iter().try_for_each(|path| transaction.remove(path))?;
        let changes = transaction.commit();
        self.publish(changes);
        Ok(())
    }

    fn publish(&mut self, changes: Vec<Change>) {
        for change in changes {
            let watchers = self.store.watches.fire(&change.event);
            // A session's own watches are set over HTTP, where callers have no identity.
            for session in
                watchers.into_iter().filter(|_| change.acl.permits(Permission::Read, &[]))
            {
                self.store.notices.push(session, change.event.clone());
                self.effects.push(Effect::Noticed(session));
            }
            self.effects.push(Effect::Key(change));
        }
    }
}

/// The session that would own the key that `op` creates.
fn owner(op: &Op) -> Option<SessionId> {
    let (Op::Create(Create { lifetime, .. }) | Op::Put(Create { lifetime, .. }, _)) = op else {
        return None;
    };
    if let Lifetime::Ephemeral(owner) = lifetime { Some(*owner) } else { None }
}
