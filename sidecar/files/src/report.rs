//! What a member says of its files, at `GET /v1/files`. Paths are escaped to plain text.

use serde::{Deserialize, Serialize};
use understudy_core::Problem;

/// Lists in a report end after this many items.
pub const MAX_LISTED: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    pub primary: bool,
    /// It has every file that the log names, as far as it has applied the log.
    pub complete: bool,
    /// On the primary, how many paths have changes that no replica has.
    pub unshipped: u64,
    /// The age of the oldest of those changes, in seconds.
    pub lag: f64,
    /// On the primary, the paths that replicas do not show yet.
    pub waiting: Vec<Waiting>,
    pub copy: Option<Copy>,
    pub set_aside: Vec<SetAside>,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiting {
    pub path: String,
    /// Seconds until it is shown, if it is left alone.
    pub due_in: f64,
    /// Replicas have its latest version, and would show it on promotion.
    pub shipped: bool,
}

/// A copy under way, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copy {
    pub done: u64,
    pub total: u64,
}

/// The files that were set aside at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetAside {
    pub name: String,
    pub files: u64,
    pub bytes: u64,
    pub paths: Vec<String>,
}

pub(crate) fn problem(reason: &str, message: String) -> Problem {
    Problem { reason: reason.to_owned(), message }
}

/// Names the first few of `items`.
pub(crate) fn some_of<T: ToString>(items: impl IntoIterator<Item = T>) -> Option<String> {
    let mut items = items.into_iter();
    let named: Vec<_> = items.by_ref().take(3).map(|item| item.to_string()).collect();
    let more = if items.next().is_some() { " and more" } else { "" };
    (!named.is_empty()).then(|| named.join(", ") + more)
}
