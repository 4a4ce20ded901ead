//! Decodes what clients send. It allocates at most 32 times a frame's size.

use std::time::Duration;

use bytes::Bytes;
use understudy_sessions::Ticket;
use understudy_store::{
    Acl, Create, Expect, Grant, Lifetime, Op, Revision, Secret, SessionId, WatchKind,
};

use crate::jute::{Malformed, Reader};

/// ZooKeeper's `jute.maxbuffer`. A longer frame closes the connection.
pub const MAX_FRAME_BYTES: usize = 0xf_ffff;
const MAX_TTL: i64 = (1 << 40) - 1;

pub(crate) mod code {
    pub(crate) const CREATE: i32 = 1;
    pub(crate) const DELETE: i32 = 2;
    pub(crate) const EXISTS: i32 = 3;
    pub(crate) const GET_DATA: i32 = 4;
    pub(crate) const SET_DATA: i32 = 5;
    pub(crate) const GET_ACL: i32 = 6;
    pub(crate) const SET_ACL: i32 = 7;
    pub(crate) const GET_CHILDREN: i32 = 8;
    pub(crate) const SYNC: i32 = 9;
    pub(crate) const PING: i32 = 11;
    pub(crate) const GET_CHILDREN2: i32 = 12;
    pub(crate) const CHECK: i32 = 13;
    pub(crate) const MULTI: i32 = 14;
    pub(crate) const CREATE2: i32 = 15;
    pub(crate) const RECONFIG: i32 = 16;
    pub(crate) const CHECK_WATCHES: i32 = 17;
    pub(crate) const REMOVE_WATCHES: i32 = 18;
    pub(crate) const CREATE_CONTAINER: i32 = 19;
    pub(crate) const CREATE_TTL: i32 = 21;
    pub(crate) const MULTI_READ: i32 = 22;
    pub(crate) const AUTH: i32 = 100;
    pub(crate) const SET_WATCHES: i32 = 101;
    pub(crate) const SASL: i32 = 102;
    pub(crate) const GET_EPHEMERALS: i32 = 103;
    pub(crate) const GET_ALL_CHILDREN_NUMBER: i32 = 104;
    pub(crate) const SET_WATCHES2: i32 = 105;
    pub(crate) const ADD_WATCH: i32 = 106;
    pub(crate) const WHO_AM_I: i32 = 107;
    pub(crate) const CLOSE_SESSION: i32 = -11;
}

/// A connection's first frame.
#[derive(Debug)]
pub struct Connect {
    pub timeout: Duration,
    /// `None` asks for a new session.
    pub ticket: Option<Ticket>,
    /// Old clients send no read-only flag, and expect none back.
    pub knows_read_only: bool,
}

impl Connect {
    pub fn decode(frame: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(frame);
        // The last zxid that the client saw is of no use: its session is opened or resumed through
        // the log, which makes this member at least as current.
        let (_version, _last_seen) = (reader.int()?, reader.long()?);
        let timeout = Duration::from_millis(reader.int()?.try_into().unwrap_or(0));
        let session = SessionId(reader.long()? as u64);
        let secret = Secret(reader.buffer()?.and_then(|it| it.try_into().ok()).unwrap_or_default());
        let ticket = (session.0 != 0).then_some(Ticket { session, secret });
        Ok(Self { timeout, ticket, knows_read_only: reader.flag().is_ok() })
    }
}

#[derive(Debug)]
pub enum Request<'a> {
    Read(Read<'a>),
    /// With the operation code of each, which shapes its reply.
    Write {
        ops: Vec<Op>,
        codes: Vec<i32>,
        multi: bool,
    },
    Sync(&'a str),
    Auth {
        scheme: &'a str,
        credential: &'a [u8],
    },
    Close,
    Reconfig,
    Sasl,
    Unknown,
}

/// What this member answers from its own copy.
#[derive(Debug)]
pub enum Read<'a> {
    Ping,
    /// `exists`, `getData` or either `getChildren`.
    Key(KeyRead<'a>),
    Multi(Vec<KeyRead<'a>>),
    Acl(&'a str),
    Ephemerals(&'a str),
    Descendants(&'a str),
    WhoAmI,
    AddWatch(&'a str, Option<WatchKind>),
    FindWatch {
        path: &'a str,
        kinds: &'static [WatchKind],
        remove: bool,
    },
    SetWatches(Restoration<'a>),
}

#[derive(Clone, Copy, Debug)]
pub struct KeyRead<'a> {
    pub code: i32,
    pub path: &'a str,
    pub watch: bool,
}

/// The watches that a client had when it last saw the revision `seen`.
#[derive(Debug, Default)]
pub struct Restoration<'a> {
    pub seen: Revision,
    pub values: Vec<&'a str>,
    pub absent: Vec<&'a str>,
    pub children: Vec<&'a str>,
    pub lasting: Vec<&'a str>,
    pub subtrees: Vec<&'a str>,
}

impl<'a> Request<'a> {
    /// Returns the xid as well. `session` owns the ephemeral keys that the request creates.
    pub fn decode(frame: &'a [u8], session: SessionId) -> Result<(i32, Self), Malformed> {
        let reader = &mut Reader(frame);
        let (xid, code) = (reader.int()?, reader.int()?);
        let request = match code {
            code::MULTI => {
                let items =
                    multi(reader, |code, reader| Ok((write(code, reader, session)?, code)))?;
                let (ops, codes) = items.into_iter().unzip();
                Self::Write { ops, codes, multi: true }
            }
            code::SYNC => Self::Sync(reader.text()?),
            code::AUTH => {
                let (_kind, scheme) = (reader.int()?, reader.text()?);
                Self::Auth { scheme, credential: reader.buffer()?.unwrap_or_default() }
            }
            code::CLOSE_SESSION => Self::Close,
            code::RECONFIG => Self::Reconfig,
            code::SASL => Self::Sasl,
            _ => match write(code, reader, session) {
                Err(UNKNOWN) => read(code, reader)?.map_or(Self::Unknown, Self::Read),
                op => Self::Write { ops: vec![op?], codes: vec![code], multi: false },
            },
        };
        Ok((xid, request))
    }
}

const UNKNOWN: Malformed = Malformed("a multi holds an operation that it cannot");

fn read<'a>(code: i32, reader: &mut Reader<'a>) -> Result<Option<Read<'a>>, Malformed> {
    let key = |code, reader: &mut Reader<'a>| {
        Ok(KeyRead { code, path: reader.text()?, watch: reader.flag()? })
    };
    Ok(Some(match code {
        code::PING => Read::Ping,
        code::EXISTS | code::GET_DATA | code::GET_CHILDREN | code::GET_CHILDREN2 => {
            Read::Key(key(code, reader)?)
        }
        code::MULTI_READ => Read::Multi(multi(reader, |code, reader| match code {
            code::GET_DATA | code::GET_CHILDREN => key(code, reader),
            _ => Err(UNKNOWN),
        })?),
        code::GET_ACL => Read::Acl(reader.text()?),
        code::GET_EPHEMERALS => Read::Ephemerals(reader.text()?),
        code::GET_ALL_CHILDREN_NUMBER => Read::Descendants(reader.text()?),
        code::WHO_AM_I => Read::WhoAmI,
        code::ADD_WATCH => Read::AddWatch(
            reader.text()?,
            [WatchKind::Lasting, WatchKind::Subtree].get(reader.int()? as usize).copied(),
        ),
        code::CHECK_WATCHES | code::REMOVE_WATCHES => Read::FindWatch {
            path: reader.text()?,
            kinds: match reader.int()? {
                1 => &[WatchKind::Children],
                2 => &[WatchKind::Value],
                3 => &WatchKind::ALL,
                4 => &[WatchKind::Lasting],
                5 => &[WatchKind::Subtree],
                _ => &[],
            },
            remove: code == code::REMOVE_WATCHES,
        },
        code::SET_WATCHES | code::SET_WATCHES2 => {
            let seen = reader.long()? as Revision;
            let mut paths = || reader.list(Reader::text);
            let (values, absent, children) = (paths()?, paths()?, paths()?);
            let (lasting, subtrees) =
                if code == code::SET_WATCHES2 { (paths()?, paths()?) } else { Default::default() };
            Read::SetWatches(Restoration { seen, values, absent, children, lasting, subtrees })
        }
        _ => return Ok(None),
    }))
}

fn multi<'a, T>(
    reader: &mut Reader<'a>,
    mut item: impl FnMut(i32, &mut Reader<'a>) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    let mut items = Vec::new();
    loop {
        let (code, done, _error) = (reader.int()?, reader.flag()?, reader.int()?);
        if done {
            return Ok(items);
        }
        if items.len() == understudy_store::limits::OPERATIONS {
            return Err(Malformed("a multi holds too many operations"));
        }
        items.push(item(code, reader)?);
    }
}

fn write(code: i32, reader: &mut Reader, session: SessionId) -> Result<Op, Malformed> {
    let path = |reader: &mut Reader| reader.text().map(String::from);
    Ok(match code {
        code::CREATE | code::CREATE2 | code::CREATE_CONTAINER | code::CREATE_TTL => {
            let (path, value, acl, mode) =
                (path(reader)?, value(reader)?, acl(reader)?, reader.int()?);
            let ttl = (code == code::CREATE_TTL).then(|| reader.long()).transpose()?;
            let lifetime = match (mode, ttl) {
                (0 | 2, None) => Lifetime::Persistent,
                (1 | 3, None) => Lifetime::Ephemeral(session),
                (4, None) => Lifetime::Container,
                (5 | 6, Some(ttl @ 1..=MAX_TTL)) => Lifetime::Ttl(ttl as u64),
                // This fails as a bad argument, and in its turn if it is part of a multi.
                _ => return Ok(Op::Check { path: String::new(), expect: Expect::Any }),
            };
            let sequential = matches!(mode, 2 | 3 | 6);
            Op::Create(Create { path, value, acl, lifetime, sequential, parents: None })
        }
        code::DELETE => Op::Delete { path: path(reader)?, expect: expect(reader)? },
        code::CHECK => Op::Check { path: path(reader)?, expect: expect(reader)? },
        code::SET_DATA => {
            Op::Set { path: path(reader)?, value: value(reader)?, expect: expect(reader)? }
        }
        code::SET_ACL => {
            Op::SetAcl { path: path(reader)?, acl: acl(reader)?, expect: expect(reader)? }
        }
        _ => return Err(UNKNOWN),
    })
}

fn value(reader: &mut Reader) -> Result<Option<Bytes>, Malformed> {
    Ok(reader.buffer()?.map(Bytes::copy_from_slice))
}

fn expect(reader: &mut Reader) -> Result<Expect, Malformed> {
    reader.int().map(|version| if version == -1 { Expect::Any } else { Expect::Version(version) })
}

fn acl(reader: &mut Reader) -> Result<Acl, Malformed> {
    let grant = |reader: &mut Reader| {
        Ok(Grant {
            permissions: reader.int()?,
            scheme: reader.text()?.into(),
            id: reader.text()?.into(),
        })
    };
    reader.list(grant).map(Acl::new)
}
