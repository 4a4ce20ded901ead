use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use understudy_core::{Holdings, Instant, Progress, Term, View};

use crate::history::History;
use crate::leadership::Leadership;
use crate::ledger::Ledger;
use crate::wire::{Ack, Hello};
use crate::{Condition, Entry, Epoch, Index, Lane, LinkId, MAX_ENTRY_BYTES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// With fewer in-sync members, the primary included, nothing is confirmed.
    pub min_in_sync: usize,
    /// A follower that holds up a commit for this long is stalled.
    pub patience: Duration,
    /// A snapshot is taken once the log has grown by this much, and by twice the last snapshot.
    pub compact_after_bytes: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { min_in_sync: 1, patience: Duration::from_secs(2), compact_after_bytes: 8 << 20 }
    }
}

/// What a member is to the log. Any change means that a question to the primary may have been lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It is connected to no primary.
    #[default]
    Adrift,
    /// `open` is false while it hands the role over or has too few members in sync. `opening` is
    /// the term's first entry.
    Primary {
        term: Term,
        open: bool,
        opening: Index,
    },
    Follower {
        term: Term,
        link: LinkId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error("this member is not the primary of that term")]
    Deposed,
    #[error("the primary is handing over its role")]
    HandingOver,
    #[error("an entry holds at most {MAX_ENTRY_BYTES} bytes")]
    TooLarge,
}

/// The primary's answer to a follower's greeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admission {
    pub link: LinkId,
    /// How many leading entries the two logs share.
    pub agreed: Index,
    /// It has applied entries that the primary lacks, so it has to start again from a snapshot.
    pub diverged: bool,
}

/// Every decision of one member's log, with no IO and no clock.
///
/// Call [`settle`](Self::settle) after any other change.
#[derive(Debug)]
pub struct Replica {
    pub view: View,
    pub settings: Settings,
    /// The primary has fewer members in sync than the settings ask for. Entries still commit, so
    /// that it can take office and fill a follower, but no client may be told of them.
    pub short: bool,
    pub(crate) ledger: Ledger,
    pub(crate) leadership: Option<Leadership>,
    pub(crate) conditions: BTreeMap<Lane, Condition>,
    /// It may have lost entries that it had acknowledged.
    pub(crate) damaged: bool,
    pub(crate) disk_failing: bool,
    /// The link to the primary, and the end of the primary's log when that began.
    following: Option<(Term, LinkId, Index)>,
    links: u64,
}

impl Replica {
    /// A member whose disk holds the log of `history`, of which `commit` entries are committed.
    pub fn new(view: View, settings: Settings, history: History, commit: Index) -> Self {
        Self {
            view,
            settings,
            short: false,
            ledger: Ledger::new(history, commit),
            leadership: None,
            conditions: BTreeMap::new(),
            damaged: false,
            disk_failing: false,
            following: None,
            links: 0,
        }
    }

    pub fn role(&self) -> Role {
        match (&self.leadership, self.following) {
            (Some(Leadership { epoch, open, opening, .. }), _) => {
                Role::Primary { term: epoch.term, open: *open && !self.short, opening: *opening }
            }
            (None, Some((term, link, _))) => Role::Follower { term, link },
            (None, None) => Role::Adrift,
        }
    }

    /// Entries up to here may be applied.
    pub fn commit(&self) -> Index {
        self.ledger.commit()
    }

    pub fn last(&self) -> Index {
        self.ledger.last()
    }

    /// One batch of the entries `from..=to`, or `None` if they have to be read from disk.
    pub fn recent(&self, from: Index, to: Index) -> Option<Vec<Entry>> {
        self.ledger.recent(from, to)
    }

    /// The next batch to write. It replaces whatever the disk holds from its first index on.
    pub fn unstored(&self) -> Vec<Entry> {
        self.recent(self.ledger.durable() + 1, Index::MAX).unwrap_or_default()
    }

    /// The batch that ends in `entry` is durable.
    pub fn stored(&mut self, entry: &Entry) {
        self.ledger.stored(entry);
    }

    /// Judges the followers and commits what can be. `mandated` is whether the mandate holds now.
    pub fn settle(&mut self, now: Instant, mandated: bool) {
        if let Some(leadership) = &mut self.leadership {
            let Settings { patience, min_in_sync, .. } = self.settings;
            let (view, ledger) = (&self.view, &mut self.ledger);
            leadership.review(view, (ledger.last(), ledger.commit()), patience, now);
            if mandated {
                ledger.announce(leadership.committable(ledger.durable()));
            }
            let short = leadership.in_sync(view) < min_in_sync;
            if std::mem::replace(&mut self.short, short) && !short {
                leadership.unlink_all();
            }
        }
        let whole_at = self.following.map(|(_, _, last)| last);
        // A damaged member leads only by a person's word, and then its log is the group's.
        self.damaged &=
            self.leadership.is_none() && whole_at.is_none_or(|last| self.ledger.durable() < last);
    }

    pub fn progress(&self) -> Progress {
        let (epoch, last) = self.ledger.history().tip();
        let files = self.conditions.values().find_map(|condition| condition.digest);
        let leadership = self.leadership.as_ref();
        Progress {
            term: leadership.map(|leadership| leadership.epoch.term).unwrap_or_default(),
            followers: leadership.iter().flat_map(|it| it.standings(self.commit())).collect(),
            holdings: Holdings { log: (epoch.term, last), files },
            impaired: self.is_impaired(),
        }
    }

    /// Stops leading or following.
    pub fn drift(&mut self) {
        (self.leadership, self.following) = (None, None);
    }

    fn is_impaired(&self) -> bool {
        self.damaged || self.disk_failing || self.conditions.values().any(|it| it.impaired)
    }

    fn next_link(&mut self) -> LinkId {
        self.links += 1;
        LinkId(self.links)
    }
}

/// As primary.
impl Replica {
    /// Opens a term with an empty entry, whose commit also commits all that precedes it.
    pub fn lead(&mut self, epoch: Epoch) {
        let index = self.last() + 1;
        self.ledger.push(Entry { index, epoch, lane: None, data: Bytes::new() });
        (self.leadership, self.following) = (Some(Leadership::new(epoch, index)), None);
        self.short = false;
    }

    pub fn append(&mut self, term: Term, lane: Lane, data: Bytes) -> Result<Index, Refused> {
        let leadership = self.leading(term).ok_or(Refused::Deposed)?;
        if !leadership.open {
            return Err(Refused::HandingOver);
        }
        if data.len() > MAX_ENTRY_BYTES {
            return Err(Refused::TooLarge);
        }
        let (index, epoch) = (self.last() + 1, leadership.epoch);
        self.ledger.push(Entry { index, epoch, lane: Some(lane), data });
        Ok(index)
    }

    /// Takes or refuses appends in `term` from now on.
    pub fn set_open(&mut self, term: Term, open: bool) {
        if let Some(leadership) = self.leadership.as_mut().filter(|it| it.epoch.term == term) {
            if open && !leadership.open {
                leadership.unlink_all();
            }
            leadership.open = open;
        }
    }

    /// Takes on a follower, unless it follows another term.
    pub fn admit(&mut self, hello: &Hello) -> Option<Admission> {
        let (link, agreed) = (self.next_link(), self.ledger.history().agreement(&hello.history));
        let leadership = self.leadership.as_mut().filter(|it| it.epoch.term == hello.term)?;
        leadership.link(hello.member, link, agreed);
        Some(Admission { link, agreed, diverged: agreed < hello.commit })
    }

    pub fn acknowledge(&mut self, link: LinkId, ack: Ack) {
        if let Some(leadership) = &mut self.leadership {
            leadership.acknowledge(link, ack);
        }
    }

    pub fn is_linked(&self, link: LinkId) -> bool {
        self.leadership.as_ref().is_some_and(|leadership| leadership.is_linked(link))
    }

    pub(crate) fn leading(&self, term: Term) -> Option<&Leadership> {
        self.leadership.as_ref().filter(|leadership| leadership.epoch.term == term)
    }
}

/// As follower.
impl Replica {
    pub fn hello(&self, term: Term) -> Hello {
        let history = self.ledger.history().clone();
        Hello { member: self.view.me.id, term, history, commit: self.commit() }
    }

    /// Drops what lies past `after`, and follows a primary whose log now ends at `last`.
    pub fn follow(&mut self, term: Term, after: Index, last: Index) {
        self.ledger.truncate(after);
        self.short = false;
        (self.leadership, self.following) = (None, Some((term, self.next_link(), last)));
    }

    /// Takes entries from the primary. False if they do not continue this log.
    #[must_use]
    pub fn accept(&mut self, entries: Vec<Entry>, commit: Index) -> bool {
        if !(self.last() + 1..).zip(&entries).all(|(index, entry)| entry.index == index) {
            return false;
        }
        entries.into_iter().for_each(|entry| self.ledger.push(entry));
        self.ledger.announce(commit);
        true
    }

    pub fn ack(&self) -> Ack {
        let lacking = self.conditions.values().filter_map(|condition| condition.lacks_from);
        let held = lacking.map(|first| first.saturating_sub(1));
        Ack { index: held.fold(self.ledger.durable(), Index::min), impaired: self.is_impaired() }
    }
}
