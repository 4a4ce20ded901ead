//! A store as a stream of records, so that saving it takes no second copy in memory.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};

use serde::{Deserialize, Serialize};

use crate::notices::Notices;
use crate::tree::Tree;
use crate::{Node, Path, Revision, Session, SessionId, Store, WatchKind};

/// The format is positional: add variants at the end, and change none.
#[derive(Serialize, Deserialize)]
enum Record<'a> {
    Session(SessionId, Cow<'a, Session>),
    Watch(SessionId, Cow<'a, (Path, WatchKind)>),
    /// After its parent.
    Key(Cow<'a, Path>, Cow<'a, Node>),
    End {
        revision: Revision,
        origins: Cow<'a, VecDeque<(u64, u64)>>,
        notices: Cow<'a, Notices>,
    },
}

impl Store {
    pub fn save(&self, out: &mut dyn Write) -> io::Result<()> {
        use Cow::Borrowed;
        let mut buffer = Vec::new();
        let mut write = |record: Record| {
            buffer.clear();
            postcard::to_io(&record, &mut buffer).map_err(io::Error::other)?;
            out.write_all(&(buffer.len() as u32).to_le_bytes())?;
            out.write_all(&buffer)
        };
        for (&id, session) in &self.sessions {
            write(Record::Session(id, Borrowed(session)))?;
            self.watches.of(id).try_for_each(|watch| write(Record::Watch(id, Borrowed(watch))))?;
        }
        for (path, node) in self.tree.walk("/") {
            write(Record::Key(Borrowed(path), Borrowed(node)))?;
        }
        let (origins, notices) = (Borrowed(&self.origins), Borrowed(&self.notices));
        write(Record::End { revision: self.revision, origins, notices })
    }

    pub fn load(input: &mut dyn Read) -> io::Result<Self> {
        let mut store = Self { tree: Tree::default(), ..Self::default() };
        let (mut length, mut buffer) = ([0; 4], Vec::new());
        loop {
            input.read_exact(&mut length)?;
            buffer.clear();
            input.take(u32::from_le_bytes(length).into()).read_to_end(&mut buffer)?;
            match postcard::from_bytes(&buffer).map_err(unreadable)? {
                Record::Session(id, session) => {
                    store.sessions.insert(id, session.into_owned());
                }
                Record::Watch(id, watch) => {
                    let (path, kind) = watch.into_owned();
                    store.watches.add(id, path, kind).map_err(unreadable)?;
                }
                Record::Key(path, node) => {
                    store.tree.insert(path.into_owned(), node.into_owned().into());
                }
                Record::End { revision, origins, notices } => {
                    let (origins, notices) = (origins.into_owned(), notices.into_owned());
                    return Ok(Self { revision, origins, notices, ..store });
                }
            }
        }
    }
}

fn unreadable(error: impl std::error::Error) -> io::Error {
    let message = format!("the snapshot of sessions and keys is from a newer version: {error}");
    io::Error::new(ErrorKind::InvalidData, message)
}
