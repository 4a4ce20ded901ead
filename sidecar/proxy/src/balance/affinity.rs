use std::net::IpAddr;

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};

use super::Candidate;
use crate::Affinity;

/// Tells a cookie that the proxy set from one of the app's own.
const COOKIE_MARK: &str = "member-";

/// Where a request would like to go. It follows from the request alone, so entry points agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Preference {
    /// The member with this key, while it serves.
    Member(u64),
    /// The member that ranks highest for this session, so that only a leaver's sessions move.
    Session(u64),
}

impl Preference {
    pub(super) fn pick(self, candidates: &[Candidate]) -> Option<Candidate> {
        let mut candidates = candidates.iter().copied();
        match self {
            Self::Member(key) => candidates.find(|candidate| candidate.key == key),
            Self::Session(session) => candidates.max_by_key(|it| scramble(it.key ^ session)),
        }
    }
}

impl Affinity {
    pub(crate) fn preference(&self, headers: &HeaderMap, client: IpAddr) -> Option<Preference> {
        let session = |bytes: &[u8]| Preference::Session(hash(bytes));
        match self {
            Self::ClientIp => Some(session(client.to_string().as_bytes())),
            Self::Header(name) => Some(session(headers.get(name)?.as_bytes())),
            Self::Cookie(name) => {
                let lines = headers.get_all(COOKIE).into_iter().map(HeaderValue::as_bytes);
                let mut cookies = lines.flat_map(|line| line.split(|byte| *byte == b';'));
                let value = cookies.find_map(|cookie| value_of(name, cookie))?;
                let key = str::from_utf8(value).ok().and_then(|it| it.strip_prefix(COOKIE_MARK));
                let key = key.and_then(|key| u64::from_str_radix(key, 16).ok());
                Some(key.map_or_else(|| session(value), Preference::Member))
            }
        }
    }

    /// Has the client come back to the member with `key`, if a cookie is needed for that.
    pub(crate) fn remember(&self, had: Option<Preference>, key: u64, reply: &mut HeaderMap) {
        let Self::Cookie(name) = self else { return };
        let settled = had.is_some_and(|had| !matches!(had, Preference::Member(old) if old != key));
        let apps_own = |line: &HeaderValue| value_of(name, line.as_bytes()).is_some();
        if settled || reply.get_all(SET_COOKIE).iter().any(apps_own) {
            return;
        }
        let cookie = format!("{name}={COOKIE_MARK}{key:016x}; Path=/; HttpOnly; SameSite=Lax");
        if let Ok(cookie) = HeaderValue::try_from(cookie) {
            reply.append(SET_COOKIE, cookie);
        }
    }
}

fn value_of<'a>(name: &str, cookie: &'a [u8]) -> Option<&'a [u8]> {
    cookie.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
}

/// Names a member without showing its name, and stays the same when its pod is replaced.
pub(crate) fn member_key(name: &str) -> u64 {
    hash(name.as_bytes())
}

/// It must never change, or members of two releases would send a session two ways.
fn hash(bytes: &[u8]) -> u64 {
    scramble(understudy_core::digest(bytes))
}

/// The finalizer of SplitMix64.
fn scramble(bits: u64) -> u64 {
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use understudy_core::MemberId;

    use super::*;

    #[test]
    fn sessions_spread_evenly_and_only_those_of_a_member_that_left_move() {
        let members = [0, 1, 2, 3].map(|id| Candidate {
            id: MemberId(id),
            key: member_key(&format!("app-{id}")),
            load_factor: 0.0,
        });
        let mut counts = [0; 4];
        for host in 0..4000u32 {
            let client = IpAddr::from(host.to_be_bytes());
            let session = Affinity::ClientIp.preference(&HeaderMap::new(), client).unwrap();
            let before = session.pick(&members).unwrap().id;
            let after = session.pick(&members[..3]).unwrap().id;
            assert!(before == after || before == MemberId(3));
            counts[before.0 as usize] += 1;
        }
        assert!(counts.iter().all(|count| (900..1100).contains(count)), "{counts:?}");
    }

    #[test]
    fn a_cookie_of_the_apps_own_is_followed_and_never_overwritten() {
        let affinity = Affinity::Cookie("id".into());
        let header = |name, value| HeaderMap::from_iter([(name, HeaderValue::from_static(value))]);
        let had = affinity.preference(&header(COOKIE, "xid=1; id=abc"), [0; 4].into());
        assert_eq!(had, Some(Preference::Session(hash(b"abc"))));

        let mut reply = HeaderMap::new();
        affinity.remember(had, 1, &mut reply);
        assert!(reply.is_empty());
        let mut reply = header(SET_COOKIE, "id=abc; Path=/");
        affinity.remember(None, 1, &mut reply);
        assert_eq!(reply.len(), 1);
    }
}
