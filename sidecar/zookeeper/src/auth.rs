use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use understudy_sessions::Exposure;
use understudy_store::Identity;

use crate::reply::Fault;

/// The digest user whose password is the group's token.
pub const USER: &str = "understudy";

/// They travel with each of the connection's writes.
const MAX_IDENTITIES: usize = 16;
const MAX_USER_BYTES: usize = 256;

/// The part of `user:password` or `user:hash` before the colon.
pub(crate) fn user_of(id: &str) -> &str {
    id.split(':').next().unwrap_or(id)
}

/// What one connection has proved.
pub(crate) struct Credentials {
    pub(crate) identities: Vec<Identity>,
    /// Until the client gives this token, it may do nothing else.
    owed: Option<Exposure>,
}

impl Credentials {
    pub(crate) fn new(peer: IpAddr, owed: Option<Exposure>) -> Self {
        Self { identities: vec![Identity::Ip(peer.to_canonical())], owed }
    }

    pub(crate) fn is_admitted(&self) -> bool {
        self.owed.is_none()
    }

    pub(crate) fn present(&mut self, scheme: &str, credential: &[u8]) -> Result<(), Fault> {
        match scheme {
            "digest" => {}
            "ip" => return Ok(()),
            _ => return Err(Fault::AuthFailed),
        }
        let text = String::from_utf8_lossy(credential);
        let user = user_of(&text);
        if let Some(exposure) = self.owed.as_ref().filter(|_| user == USER) {
            if !exposure.accepts(credential.get(USER.len() + 1..).unwrap_or_default()) {
                return Err(Fault::AuthFailed);
            }
            self.owed = None;
        }
        let hash = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, credential));
        let identity = Identity::Digest(format!("{user}:{hash}"));
        if !self.identities.contains(&identity) {
            if self.identities.len() > MAX_IDENTITIES || user.len() > MAX_USER_BYTES {
                return Err(Fault::AuthFailed);
            }
            self.identities.push(identity);
        }
        Ok(())
    }
}
