use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use understudy_sqlite::COMPANIONS;

/// An absolute path as the app sees it, in any bytes that Linux allows.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct FilePath(#[serde(with = "serde_bytes")] Vec<u8>);

impl FilePath {
    /// Drops empty components, so the root directory is the empty path.
    pub(crate) fn new(bytes: &[u8]) -> Self {
        components(bytes).fold(Self::default(), |path, name| path.join(name))
    }

    pub(crate) fn from_parts(parent: &[u8], name: &[u8]) -> Self {
        Self([parent, b"/", name].concat())
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The parent's path and the last component.
    pub(crate) fn split(&self) -> (&[u8], &[u8]) {
        let slash = self.0.iter().rposition(|byte| *byte == b'/');
        slash.map_or((&[], &self.0), |at| (&self.0[..at], &self.0[at + 1..]))
    }

    pub(crate) fn parent(&self) -> Self {
        Self(self.split().0.to_vec())
    }

    pub(crate) fn name(&self) -> &[u8] {
        self.split().1
    }

    pub(crate) fn join(&self, name: &[u8]) -> Self {
        Self::from_parts(&self.0, name)
    }

    /// What follows `ancestor`, which is nothing if the two are the same.
    pub(crate) fn within(&self, ancestor: &Self) -> Option<&[u8]> {
        let rest = self.0.strip_prefix(ancestor.as_bytes())?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
    }

    pub(crate) fn companion(&self, suffix: &str) -> Self {
        Self(companion(&self.0, suffix))
    }

    /// The database to which a file of this name would belong.
    pub(crate) fn database(&self) -> Option<Self> {
        let (parent, name) = self.split();
        let main = COMPANIONS.iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()))?;
        (!main.is_empty()).then(|| Self::from_parts(parent, main))
    }
}

pub(crate) fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !name.is_empty())
}

pub(crate) fn companion(database: &[u8], suffix: &str) -> Vec<u8> {
    [database, suffix.as_bytes()].concat()
}

impl From<&Path> for FilePath {
    fn from(path: &Path) -> Self {
        Self::new(path.as_os_str().as_bytes())
    }
}

/// Escapes whatever is not printable, so that a name cannot steer a terminal or forge a log line.
impl fmt::Display for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.utf8_chunks().try_for_each(|chunk| {
            write!(f, "{}{}", chunk.valid().escape_debug(), chunk.invalid().escape_ascii())
        })
    }
}

impl fmt::Debug for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_name_is_not_within_a_shorter_one() {
        let data = FilePath::new(b"/data/");
        assert_eq!(FilePath::new(b"/data//a/b").within(&data), Some(&b"a/b"[..]));
        assert_eq!(FilePath::new(b"/database").within(&data), None);
    }

    #[test]
    fn names_are_shown_as_plain_text() {
        assert_eq!(FilePath::new(b"/caf\xc3\xa9\n\x1b\xff").to_string(), r"/café\n\u{1b}\xff");
    }
}
