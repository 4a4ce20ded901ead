use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Error, limits};

/// ZooKeeper's permission bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Read = 1,
    Write = 2,
    Create = 4,
    Delete = 8,
    Admin = 16,
}

const EVERY_PERMISSION: i32 = 31;

/// Something that a caller has proved about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Identity {
    /// `user:hash`, as an ACL of the scheme `digest` names it.
    Digest(String),
    Ip(IpAddr),
}

/// One line of an ACL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub permissions: i32,
    pub scheme: String,
    pub id: String,
}

impl Grant {
    pub fn to_anyone(permissions: i32) -> Self {
        Self { permissions, scheme: "world".into(), id: "anyone".into() }
    }

    fn network(&self) -> Option<IpNet> {
        self.id.parse().ok().or_else(|| self.id.parse::<IpAddr>().ok().map(IpNet::from))
    }

    fn is_valid(&self) -> bool {
        match self.scheme.as_str() {
            "world" => self.id == "anyone",
            "digest" => self.id.trim_end_matches(':').split(':').count() == 2,
            "ip" => self.network().is_some(),
            _ => false,
        }
    }

    fn covers(&self, identity: &Identity) -> bool {
        match (self.scheme.as_str(), identity) {
            ("digest", Identity::Digest(id)) => self.id == *id,
            ("ip", Identity::Ip(ip)) => self.network().is_some_and(|net| net.contains(ip)),
            _ => false,
        }
    }
}

/// Who may do what to a key. The default lets anyone do anything, and takes no memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acl(Option<Arc<[Grant]>>);

impl Acl {
    /// An ACL as a client asks for it, which is checked when it is used.
    pub fn new(grants: Vec<Grant>) -> Self {
        let open = matches!(&grants[..], [only] if only.permissions == EVERY_PERMISSION
            && only.scheme == "world" && only.id == "anyone");
        Self((!open).then(|| grants.into()))
    }

    pub fn grants(&self) -> Vec<Grant> {
        self.0.as_deref().map_or_else(|| vec![Grant::to_anyone(EVERY_PERMISSION)], <[_]>::to_vec)
    }

    pub fn permits(&self, permission: Permission, identities: &[Identity]) -> bool {
        let Some(grants) = &self.0 else { return true };
        grants.iter().filter(|grant| grant.permissions & permission as i32 != 0).any(|grant| {
            grant.scheme == "world" || identities.iter().any(|identity| grant.covers(identity))
        })
    }

    pub fn require(&self, permission: Permission, identities: &[Identity]) -> Result<(), Error> {
        self.permits(permission, identities).then_some(()).ok_or(Error::Forbidden)
    }

    /// Checks it, drops repeats, and puts the caller's identities in place of the scheme `auth`.
    pub(crate) fn resolve(self, identities: &[Identity]) -> Result<Self, Error> {
        let Some(asked) = self.0 else { return Ok(self) };
        let mut grants = Vec::new();
        for grant in asked.iter() {
            let own = identities.iter().filter_map(|identity| match identity {
                Identity::Digest(id) => {
                    Some(Grant { scheme: "digest".into(), id: id.clone(), ..*grant })
                }
                Identity::Ip(_) => None,
            });
            let meant: Vec<_> = match grant.scheme.as_str() {
                "auth" => own.collect(),
                _ => grant.is_valid().then(|| grant.clone()).into_iter().collect(),
            };
            if meant.is_empty() || grants.len() + meant.len() > limits::GRANTS {
                return Err(Error::BadAcl);
            }
            for grant in meant {
                if !grants.contains(&grant) {
                    grants.push(grant);
                }
            }
        }
        if grants.is_empty() { Err(Error::BadAcl) } else { Ok(Self::new(grants)) }
    }

    pub(crate) fn bytes(&self) -> usize {
        let grants = self.0.iter().flat_map(|grants| grants.iter());
        grants.map(|grant| size_of::<Grant>() + grant.id.len()).sum()
    }
}
