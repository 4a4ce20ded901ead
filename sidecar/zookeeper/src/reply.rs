//! Encodes what the server sends.

use std::time::Duration;

use bytes::BufMut;
use understudy_sessions::Ticket;
use understudy_store::{Error, EventKind, Failure, Revision, Stat, Written};

use crate::jute::Writer;
use crate::request::code;

/// ZooKeeper's error codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    RuntimeInconsistency = -2,
    Marshalling = -5,
    Unimplemented = -6,
    BadArguments = -8,
    NoNode = -101,
    NoAuth = -102,
    BadVersion = -103,
    NoChildrenForEphemerals = -108,
    NodeExists = -110,
    NotEmpty = -111,
    SessionExpired = -112,
    InvalidAcl = -114,
    AuthFailed = -115,
    SessionMoved = -118,
    NoWatcher = -121,
    ReconfigDisabled = -123,
    QuotaExceeded = -125,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::BadPath(_)
            | Error::Reserved
            | Error::ValueTooLarge
            | Error::TooManyOperations => Self::BadArguments,
            Error::NoKey | Error::NotQueued => Self::NoNode,
            Error::Exists => Self::NodeExists,
            Error::Changed => Self::BadVersion,
            Error::NotEmpty => Self::NotEmpty,
            Error::EphemeralParent => Self::NoChildrenForEphemerals,
            Error::Forbidden => Self::NoAuth,
            Error::BadAcl => Self::InvalidAcl,
            Error::Expired => Self::SessionExpired,
            Error::Moved => Self::SessionMoved,
            Error::NoWatch => Self::NoWatcher,
            Error::Limit(..) => Self::QuotaExceeded,
        }
    }
}

/// Frames that have yet to be sent.
#[derive(Default)]
pub(crate) struct Replies(pub(crate) Vec<u8>);

impl Replies {
    /// With no ticket, this tells the client that its session has expired.
    pub(crate) fn connected(&mut self, granted: Option<(Ticket, Duration)>, knows_read_only: bool) {
        self.frame(|out| {
            out.put_i32(0);
            out.put_i32(granted.map_or(0, |it| it.1.as_millis().try_into().unwrap_or(i32::MAX)));
            out.put_u64(granted.map_or(0, |it| it.0.session.0));
            out.put_buffer(Some(&granted.map(|it| it.0.secret.0).unwrap_or_default()));
            out.extend(knows_read_only.then_some(0));
        });
    }

    /// If `body` fails, the reply has that error in place of what it wrote.
    pub(crate) fn reply(
        &mut self,
        xid: i32,
        revision: Revision,
        body: impl FnOnce(&mut Vec<u8>) -> Result<(), Fault>,
    ) {
        self.frame(|out| {
            out.put_i32(xid);
            out.put_u64(revision);
            let header = out.len();
            out.put_i32(0);
            if let Err(fault) = body(out) {
                out.truncate(header);
                out.put_i32(fault as i32);
            }
        });
    }

    pub(crate) fn event(&mut self, kind: EventKind, path: &str) {
        const CONNECTED: i32 = 3;
        self.reply(-1, Revision::MAX, |out| {
            out.put_i32(match kind {
                EventKind::Created => 1,
                EventKind::Deleted => 2,
                EventKind::Changed => 3,
                EventKind::ChildrenChanged => 4,
            });
            out.put_i32(CONNECTED);
            out.put_text(path);
            Ok(())
        });
    }

    fn frame(&mut self, body: impl FnOnce(&mut Vec<u8>)) {
        self.0.put_u32(0);
        let start = self.0.len();
        body(&mut self.0);
        let length = (self.0.len() - start) as u32;
        self.0[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }
}

pub(crate) fn put_stat(out: &mut Vec<u8>, stat: &Stat) {
    for long in [stat.created, stat.modified, stat.created_at, stat.modified_at] {
        out.put_u64(long);
    }
    for int in [stat.version, stat.children_version(), stat.acl_version] {
        out.put_i32(int);
    }
    out.put_u64(stat.owner().map_or(0, |owner| owner.0));
    out.put_u32(stat.bytes);
    out.put_u32(stat.children);
    out.put_u64(stat.children_modified);
}

pub(crate) fn put_item_header(out: &mut Vec<u8>, code: i32, done: bool, error: i32) {
    out.put_i32(code);
    out.put_u8(done.into());
    out.put_i32(error);
}

pub(crate) fn put_item_error(out: &mut Vec<u8>, error: i32) {
    put_item_header(out, -1, false, error);
    out.put_i32(error);
}

pub(crate) fn put_multi_end(out: &mut Vec<u8>) {
    put_item_header(out, -1, true, -1);
}

/// The body of the reply to a write.
pub(crate) fn put_written(
    out: &mut Vec<u8>,
    codes: &[i32],
    multi: bool,
    result: Result<Vec<Written>, Failure>,
) -> Result<(), Fault> {
    match result {
        Ok(written) => {
            for (&code, Written { path, stat, .. }) in codes.iter().zip(&written) {
                let is_create2 = matches!(code, code::CREATE_CONTAINER | code::CREATE_TTL);
                let code = if is_create2 { code::CREATE2 } else { code };
                if multi {
                    put_item_header(out, code, false, 0);
                }
                if matches!(code, code::CREATE | code::CREATE2) {
                    out.put_text(path);
                }
                if matches!(code, code::CREATE2 | code::SET_DATA | code::SET_ACL) {
                    put_stat(out, stat);
                }
            }
        }
        Err(Failure { operation, error }) => {
            let fault = match (error, codes.get(operation)) {
                // Creating a key in /zookeeper is how a quota is set.
                (Error::Reserved, Some(&(code::CREATE | code::CREATE2))) => Fault::Unimplemented,
                _ => error.into(),
            };
            if !multi || matches!(error, Error::Expired | Error::Moved) {
                return Err(fault);
            }
            (0..operation).for_each(|_| put_item_error(out, 0));
            put_item_error(out, fault as i32);
            let skipped = Fault::RuntimeInconsistency as i32;
            (operation + 1..codes.len()).for_each(|_| put_item_error(out, skipped));
        }
    }
    if multi {
        put_multi_end(out);
    }
    Ok(())
}
