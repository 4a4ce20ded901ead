use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPath {
    #[error("a path must start with /")]
    Relative,
    #[error("a path must not end with / or have an empty part")]
    EmptyPart,
    #[error("a path must not have . or .. as a part")]
    Dots,
    #[error("a path must not hold the character U+{:04X}", u32::from(*.0))]
    Character(char),
    #[error("a path holds at most {} bytes", limits::PATH_BYTES)]
    TooLong,
}

/// The name of a key, valid by ZooKeeper's rules.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Path(Arc<str>);

impl Path {
    pub fn new(text: &str) -> Result<Self, BadPath> {
        Self::check(text).map(|()| Self(text.into()))
    }

    pub fn check(text: &str) -> Result<(), BadPath> {
        let parts = text.strip_prefix('/').ok_or(BadPath::Relative)?;
        if text.len() > limits::PATH_BYTES {
            return Err(BadPath::TooLong);
        }
        // Java sees a character beyond U+FFFF as two surrogates, which ZooKeeper refuses.
        let refused =
            |c: &char| c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
        if let Some(character) = text.chars().find(refused) {
            return Err(BadPath::Character(character));
        }
        parts.split('/').try_for_each(|part| match part {
            "" if text != "/" => Err(BadPath::EmptyPart),
            "." | ".." => Err(BadPath::Dots),
            _ => Ok(()),
        })
    }

    /// The last part.
    pub fn name(&self) -> &str {
        self.rsplit('/').next().unwrap_or_default()
    }
}

/// `None` for the root.
pub(crate) fn parent(path: &str) -> Option<&str> {
    let slash = path.rfind('/').filter(|_| path != "/")?;
    Some(&path[..slash.max(1)])
}

/// The path itself, its parent, and so on to the root.
pub(crate) fn lineage(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| parent(path))
}

impl Deref for Path {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Path {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
