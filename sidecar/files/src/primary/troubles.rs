//! Files that the primary cannot replicate as promised, for the group's status.

use std::collections::BTreeMap;
use std::time::Duration;

use understudy_core::{Instant, Problem};

use crate::path::FilePath;
use crate::report::{problem, some_of};

const MAX_REMEMBERED: usize = 1024;
/// A trouble that comes and goes stays in the status for this long, so that the status holds still.
const LINGER: Duration = Duration::from_secs(30);
/// A file is slow when it was read whole twice within this time.
const OFTEN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trouble {
    /// Its mode keeps the sidecar out.
    Unreadable,
    /// Reading it ends in any other error.
    Failing,
    RestlessDatabase,
    Restless,
    /// Replies do not wait for it.
    Uncovered,
    /// It was read whole once while replies waited.
    ReadWhole,
    Slow,
    /// Replies wait for what it gains, which is much.
    Growing,
}

#[derive(Default)]
pub(super) struct Troubles(BTreeMap<(Trouble, FilePath), (Instant, String)>);

impl Troubles {
    /// These last until the file has been read.
    const BLOCKING: [Trouble; 4] =
        [Trouble::Unreadable, Trouble::Failing, Trouble::RestlessDatabase, Trouble::Restless];
    /// While one of these lasts, replies fail.
    const GRAVE: [Trouble; 2] = [Trouble::Failing, Trouble::RestlessDatabase];

    pub(super) fn note(&mut self, trouble: Trouble, path: &FilePath, detail: String, now: Instant) {
        let key = (trouble, path.clone());
        if self.0.len() < MAX_REMEMBERED
            || self.0.contains_key(&key)
            || Self::GRAVE.contains(&trouble)
        {
            let earlier = self.0.insert(key, (now, detail));
            if trouble == Trouble::ReadWhole && earlier.is_some_and(|(at, _)| now - at < OFTEN) {
                self.note(Trouble::Slow, path, String::new(), now);
            }
        }
    }

    /// Whether the version that replicas have of `path` is not its last.
    pub(super) fn blocks(&self, path: &FilePath) -> bool {
        !self.0.is_empty()
            && Self::BLOCKING.iter().any(|it| self.0.contains_key(&(*it, path.clone())))
    }

    /// `path` has been read. Returns whether that ends a trouble.
    pub(super) fn clear(&mut self, path: &FilePath) -> bool {
        let blocked = self.blocks(path);
        if blocked {
            self.0.retain(|(trouble, it), _| it != path || !Self::BLOCKING.contains(trouble));
        }
        blocked
    }

    /// A file whose change a reply may speak of, and which no replica has.
    pub(super) fn unconfirmable(&self) -> Option<&FilePath> {
        self.0.keys().find(|key| Self::GRAVE.contains(&key.0)).map(|key| &key.1)
    }

    pub(super) fn problems(&mut self, now: Instant) -> Vec<Problem> {
        self.0
            .retain(|(trouble, _), (at, _)| Self::BLOCKING.contains(trouble) || now - *at < LINGER);
        let kinds = [
            (
                Trouble::Unreadable,
                "FileUnreadable",
                "cannot be read, so replicas keep the last version that could; let the app's runAsUser read it, or exclude it",
            ),
            (
                Trouble::Failing,
                "FileUnreadable",
                "has changed and cannot be read, so replies fail; repair the volume, or delete or exclude the file",
            ),
            (
                Trouble::RestlessDatabase,
                "DatabaseRestless",
                "changes too fast to be read in one piece, so replies fail; use WAL mode and keep a connection open",
            ),
            (
                Trouble::Restless,
                "FileRestless",
                "changes too fast to be read in one piece, so replicas have an older version and replies do not wait for it",
            ),
            (
                Trouble::Uncovered,
                "FileNotAwaited",
                "is large and open for writing, so replies do not wait for it and a failover can lose its latest changes; close it, or call POST /v1/flush",
            ),
            (
                Trouble::Slow,
                "FileSlow",
                "is read whole for each change, which delays replies; exclude it, or for SQLite use WAL mode and keep a connection open",
            ),
            (
                Trouble::Growing,
                "FileSlow",
                "grows by over 32 MiB a second, and replies wait for what it gains; exclude it, or write it elsewhere and move it into place",
            ),
        ];
        let describe = |(trouble, reason, advice): (Trouble, &str, &str)| {
            let entries = self.0.iter().filter(|(key, _)| key.0 == trouble);
            let named = entries.map(|((_, path), (_, detail))| match detail.as_str() {
                "" => path.to_string(),
                detail => format!("{path} ({detail})"),
            });
            Some(problem(reason, format!("{} {advice}", some_of(named)?)))
        };
        kinds.into_iter().filter_map(describe).collect()
    }
}
