use bytes::BufMut;
use understudy_sessions::Listener;
use understudy_store::{
    Error, EventKind, Identity, Path, Permission, SessionId, Stat, Store, WatchKind,
};

use crate::auth::user_of;
use crate::jute::Writer;
use crate::reply::{Fault, Replies, put_item_error, put_item_header, put_multi_end, put_stat};
use crate::request::{KeyRead, Read, Restoration, code};

/// One small request could otherwise ask for a thousand of the largest values.
const MAX_MULTI_REPLY_BYTES: usize = 16 << 20;

/// One client's look at the store, which holds still meanwhile.
pub(crate) struct Reading<'a> {
    pub(crate) store: &'a Store,
    pub(crate) listener: &'a Listener,
    pub(crate) session: SessionId,
    pub(crate) identities: &'a [Identity],
}

impl Reading<'_> {
    pub(crate) fn answer(&self, xid: i32, read: Read, replies: &mut Replies) {
        let restored = match &read {
            Read::SetWatches(restoration) => self.restore(restoration, replies),
            _ => Ok(()),
        };
        replies
            .reply(xid, self.store.revision(), |out| restored.and_then(|()| self.body(read, out)));
    }

    fn body(&self, read: Read, out: &mut Vec<u8>) -> Result<(), Fault> {
        match read {
            Read::Ping | Read::SetWatches(_) => {}
            Read::Key(key) => self.key(key, out)?,
            Read::Multi(keys) => {
                for key in keys {
                    let start = out.len();
                    put_item_header(out, key.code, false, 0);
                    if let Err(fault) = self.key(key, out) {
                        out.truncate(start);
                        put_item_error(out, fault as i32);
                    }
                    if out.len() > MAX_MULTI_REPLY_BYTES {
                        return Err(Fault::Marshalling);
                    }
                }
                put_multi_end(out);
            }
            Read::Acl(path) => self.acl(path, out)?,
            Read::Ephemerals(prefix) => {
                let owned = self.store.ephemerals(self.session).map(|path| &**path);
                out.put_texts(
                    Vec::from_iter(owned.filter(|it| it.starts_with(prefix))).into_iter(),
                );
            }
            Read::Descendants(path) => {
                self.store.read(path, self.identities)?;
                out.put_i32(self.store.subtree(path).count() as i32 - 1);
            }
            Read::WhoAmI => {
                out.put_i32(self.identities.len() as i32);
                for identity in self.identities {
                    let (scheme, user) = match identity {
                        Identity::Digest(id) => ("digest", user_of(id).into()),
                        Identity::Ip(ip) => ("ip", ip.to_string()),
                    };
                    out.put_text(scheme);
                    out.put_text(&user);
                }
            }
            Read::AddWatch(path, kind) => {
                self.watch(path, kind.ok_or(Fault::BadArguments)?)?;
                // Java's client reads an error code here as well.
                out.put_i32(0);
            }
            Read::FindWatch { path, kinds, remove } => {
                let path = Path::new(path).map_err(|_| Fault::NoWatcher)?;
                let found = kinds.iter().filter(|kind| match remove {
                    true => self.listener.unwatch(&path, **kind),
                    false => self.listener.is_watching(&path, **kind),
                });
                if found.count() == 0 {
                    return Err(Fault::NoWatcher);
                }
            }
        }
        Ok(())
    }

    fn key(&self, KeyRead { code, path, watch }: KeyRead, out: &mut Vec<u8>) -> Result<(), Fault> {
        // As in ZooKeeper 3.8.0, anyone may ask whether a key exists.
        let node = if code == code::EXISTS {
            self.store.key(path)
        } else {
            self.store.read(path, self.identities)
        };
        let lists = matches!(code, code::GET_CHILDREN | code::GET_CHILDREN2);
        let awaits_creation = code == code::EXISTS && matches!(node, Err(Error::NoKey));
        if watch && (node.is_ok() || awaits_creation) {
            self.watch(path, if lists { WatchKind::Children } else { WatchKind::Value })?;
        }
        let node = node?;
        if lists {
            out.put_texts(node.children.iter().map(Path::name));
        } else if code == code::GET_DATA {
            out.put_buffer(node.value.as_deref());
        }
        if code != code::GET_CHILDREN {
            put_stat(out, &node.stat);
        }
        Ok(())
    }

    fn acl(&self, path: &str, out: &mut Vec<u8>) -> Result<(), Fault> {
        let node = self.store.key(path)?;
        let is_admin = node.acl.permits(Permission::Admin, self.identities);
        if !is_admin {
            node.acl.require(Permission::Read, self.identities)?;
        }
        let grants = node.acl.grants();
        out.put_i32(grants.len() as i32);
        for grant in grants {
            out.put_i32(grant.permissions);
            out.put_text(&grant.scheme);
            // A hash would let a mere reader guess at the password.
            let masked = grant.scheme == "digest" && !is_admin;
            out.put_text(&if masked { format!("{}:x", user_of(&grant.id)) } else { grant.id });
        }
        put_stat(out, &node.stat);
        Ok(())
    }

    /// Fires the watches whose keys changed while the client was away, and sets the others again.
    fn restore(&self, restoration: &Restoration, replies: &mut Replies) -> Result<(), Fault> {
        let Restoration { seen, values, absent, children, lasting, subtrees } = restoration;
        let mut one_shots = |paths: &[&str], kind, missed: &dyn Fn(Option<&Stat>) -> Option<_>| {
            for path in paths {
                let event = match self.store.read(path, self.identities) {
                    Ok(node) => missed(Some(&node.stat)),
                    Err(Error::NoKey) => missed(None),
                    Err(_) => None,
                };
                match event {
                    Some(event) => replies.event(event, path),
                    None => self.watch(path, kind)?,
                }
            }
            Ok::<_, Fault>(())
        };
        one_shots(values, WatchKind::Value, &|stat| match stat {
            Some(stat) => (stat.modified > *seen).then_some(EventKind::Changed),
            None => Some(EventKind::Deleted),
        })?;
        one_shots(absent, WatchKind::Value, &|stat| stat.map(|_| EventKind::Created))?;
        one_shots(children, WatchKind::Children, &|stat| match stat {
            Some(stat) => (stat.children_modified > *seen).then_some(EventKind::ChildrenChanged),
            None => Some(EventKind::Deleted),
        })?;
        lasting.iter().try_for_each(|path| self.watch(path, WatchKind::Lasting))?;
        subtrees.iter().try_for_each(|path| self.watch(path, WatchKind::Subtree))
    }

    fn watch(&self, path: &str, kind: WatchKind) -> Result<(), Fault> {
        // No key can ever have a bad path, so such a watch would never fire.
        let Ok(path) = Path::new(path) else { return Ok(()) };
        Ok(self.listener.watch(self.store, path, kind)?)
    }
}
