//! The primary's side: decides when to make a cut, and what it must take in.

mod capture;
mod database;
mod outbox;
mod plain;
mod reader;
mod review;
mod track;
mod troubles;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use tokio::sync::oneshot;
use understudy_core::{Instant, Term};
use understudy_log::Index as LogIndex;
use understudy_sqlite::{JOURNAL, WAL};

pub(crate) use self::outbox::Outbox;
use self::review::Review;
use self::track::Track;
use self::troubles::Troubles;
use crate::Error;
use crate::change::{Change, ObjectId};
use crate::error::Result;
use crate::index::Index;
use crate::path::FilePath;
use crate::report::{MAX_LISTED, Report, Waiting};
use crate::schedule::{Due, Schedule};
use crate::store::Store;
use crate::survey::Hints;

/// How soon a change is shipped when it is to a database, or while replies are being held.
const PROMPTLY: Duration = Duration::from_millis(10);
/// How soon a hint is followed up that has no delay of its own to wait for.
const EVENTUALLY: Duration = Duration::from_secs(1);
/// Cuts that nobody waits for take at most one part in this many of the time.
const UNHURRIED_SHARE: u32 = 4;
/// More hints than this are captured without further delay, which bounds their memory.
const MAX_DIRTY: usize = 16_384;

/// How many cuts may be tried ahead of a reply. One can come too early, in mid-transaction.
const HEAD_STARTS: u8 = 2;

/// After this many rounds, a cut need no longer be the state of one instant.
const EXACT_ROUNDS: u32 = 4;
/// After this many, the app is frozen to finish one that still could lose a file.
const FREE_ROUNDS: u32 = 8;
const MAX_ROUNDS: u32 = 16;

pub(crate) type Waiter = oneshot::Sender<Result<LogIndex>>;

pub(crate) struct Primary {
    pub(crate) outbox: Outbox,
    pub(crate) schedule: Schedule,
    /// Paths that the next cut must look at.
    dirty: Hints,
    /// Files that the last cut left out, because they could not be read at a bounded cost.
    deferred: Hints,
    /// Paths whose delay has passed, to be settled by the cut under way.
    quiet: BTreeSet<FilePath>,
    tracks: HashMap<ObjectId, Track>,
    reviews: VecDeque<Review>,
    review_at: Instant,
    troubles: Troubles,
    waiters: Vec<Waiter>,
    /// When a reply was last known to be held.
    last_waiter: Instant,
    head_starts: u8,
    cut_by: Instant,
    rested_at: Instant,
    frozen: Option<reader::Freeze>,
}

/// What one round of a cut has looked at.
#[derive(Default)]
struct Round {
    captured: BTreeSet<FilePath>,
    absent: BTreeSet<FilePath>,
}

impl Primary {
    pub(crate) fn new(outbox: Outbox) -> Self {
        Self {
            outbox,
            schedule: Schedule::default(),
            dirty: Hints::new(),
            deferred: Hints::new(),
            quiet: BTreeSet::new(),
            tracks: HashMap::new(),
            reviews: VecDeque::new(),
            review_at: Instant::ZERO,
            troubles: Troubles::default(),
            waiters: Vec::new(),
            last_waiter: Instant::ZERO,
            head_starts: 0,
            cut_by: Instant::NEVER,
            rested_at: Instant::ZERO,
            frozen: None,
        }
    }

    pub(crate) fn term(&self) -> Term {
        self.outbox.term
    }

    /// Gives back what it has not captured.
    pub(crate) fn retire(self, store: &mut Store) {
        store.survey.databases.clear();
        for (path, hint) in self.dirty.into_iter().chain(self.deferred) {
            store.survey.note(path, hint);
        }
    }

    /// `waiter` hears of the entry that ends the next cut.
    pub(crate) fn hold(&mut self, waiter: Waiter) {
        self.waiters.push(waiter);
    }

    pub(crate) fn cut_soon(&mut self) {
        self.cut_by = self.cut_by.min(Instant::now());
    }

    /// Whether a reply was held so lately that more are to be expected.
    fn holds_replies(&self, now: Instant) -> bool {
        now - self.last_waiter < EVENTUALLY
    }

    /// Whether it wants to hear of the app's next write at once.
    pub(crate) fn is_eager(&self) -> bool {
        self.head_starts > 0
    }

    pub(crate) fn next_wake(&self, store: &Store) -> Instant {
        if self.is_eager() && !self.dirty.is_empty() {
            return Instant::ZERO;
        }
        let cut = self.cut_by.max(self.rested_at).min(self.next_review());
        cut.min(self.schedule.next_wake()).min(store.survey.next_wake())
    }

    pub(crate) fn step(&mut self, store: &mut Store) -> Result {
        let now = Instant::now();
        if store.shared.gate.take_demand() {
            (self.last_waiter, self.head_starts) = (now, HEAD_STARTS);
        } else if !self.holds_replies(now) {
            self.head_starts = 0;
        }
        self.absorb(store)?;
        if store.survey.patrol(&store.tree, &store.index, now)? {
            self.recheck_open_files(store)?;
        }
        while store.survey.is_behind() && store.survey.found.len() + self.dirty.len() < MAX_DIRTY {
            store.survey.catch_up(&store.tree, &store.index)?;
        }
        self.note_found(store);

        let (any_due, others_quiet) = self.take_due(store, now)?;
        let awaited = !self.waiters.is_empty() || self.take_head_start(store);
        let pressing = any_due || awaited || self.dirty.len() >= MAX_DIRTY;
        if pressing || store.survey.is_behind() || now >= self.cut_by.max(self.rested_at) {
            self.cut(store, others_quiet)?;
            let done = Instant::now();
            self.rested_at = done + ((done - now) * UNHURRIED_SHARE).min(EVENTUALLY);
            self.answer_waiters();
        }
        self.review(store, Instant::now())?;
        let survey = &store.survey;
        let seen_all = survey.unwatched.is_empty() && !survey.is_behind();
        if seen_all && self.dirty.is_empty() && self.troubles.unconfirmable().is_none() {
            store.shared.gate.open(self.term(), self.outbox.last);
        }
        Ok(())
    }

    /// Whether to cut before the reply that will need it has come. A commit is in the WAL before the
    /// app has synced it, so the replicas can sync at the same time. That pays only where a cut is
    /// cheap, and while the log has nothing else to do.
    fn take_head_start(&mut self, store: &Store) -> bool {
        if !self.is_eager() || self.dirty.is_empty() {
            return false;
        }
        let followed = |path| self.tracks.values().any(|track| track.follows(path));
        let idle =
            store.shared.gate.batches.are_idle() && store.shared.log.commit() >= self.outbox.last;
        let pays = idle && self.dirty.keys().all(followed);
        self.head_starts = if pays { self.head_starts - 1 } else { 0 };
        pays
    }

    fn answer_waiters(&mut self) {
        let unread = self.troubles.unconfirmable();
        for waiter in self.waiters.drain(..) {
            let unread = unread.map(|path| Err(Error::Unread(path.to_string())));
            let _ = waiter.send(unread.unwrap_or(Ok(self.outbox.last)));
        }
    }

    /// Ships every change at or below `path`, whatever that costs, and returns the last entry.
    pub(crate) fn flush(&mut self, store: &mut Store, path: &FilePath) -> Result<LogIndex> {
        self.absorb(store)?;
        let waiting = self.schedule.iter().map(|(path, _)| path);
        let paths = waiting.chain(self.deferred.keys()).filter(|it| it.within(path).is_some());
        for path in paths.cloned().collect::<Vec<_>>() {
            self.dirty.entry(path).or_default().thorough = true;
        }
        self.cut(store, false)?;
        match self.deferred.keys().find(|it| it.within(path).is_some()) {
            Some(path) => Err(Error::Unread(path.to_string())),
            None => Ok(self.outbox.last),
        }
    }

    pub(crate) fn absorb(&mut self, store: &mut Store) -> Result {
        store.shared.gate.close();
        store.survey.drain(&store.tree)?;
        if std::mem::take(&mut store.survey.overflowed) {
            // The event of a close may be among those that were lost.
            self.tracks.values_mut().for_each(|track| track.open = false);
        }
        self.note_found(store);
        Ok(())
    }

    fn note_found(&mut self, store: &mut Store) {
        let now = Instant::now();
        for (path, hint) in std::mem::take(&mut store.survey.found) {
            let Some(root) = store.tree.owner(&path) else { continue };
            let waiting = self.schedule.get(&path).is_some();
            if hint.changed || (hint.scanned && !waiting && !self.quiet.contains(&path)) {
                self.schedule.changed(&path, root.delays, now);
            } else if !waiting {
                self.cut_by = self.cut_by.min(now + EVENTUALLY);
            }
            if hint.database || self.holds_replies(now) {
                self.cut_by = self.cut_by.min(now + PROMPTLY);
            }
            self.dirty.entry(path).or_default().merge(hint);
        }
    }

    /// Returns whether anything is due, and whether the paths that have no timer of their own are.
    fn take_due(&mut self, store: &Store, now: Instant) -> Result<(bool, bool)> {
        let (mut any, mut others) = (false, false);
        while let Some(due) = self.schedule.poll(now) {
            match due {
                Due::Quiet(Some(path)) if self.awaits_review(store, &path, now)? => continue,
                Due::Quiet(Some(path)) => {
                    self.dirty.entry(path.clone()).or_default().thorough = true;
                    self.quiet.insert(path);
                }
                Due::Overdue(Some(path)) => self.dirty.entry(path).or_default().thorough = true,
                Due::Quiet(None) => others = true,
                Due::Overdue(None) => {}
            }
            any = true;
        }
        Ok((any, others))
    }

    /// Ships every change that has been seen, not only the due ones. Otherwise a replica could lose
    /// a file whose data has moved to another that it has not got.
    ///
    /// Files change while they are read, so it goes round again until nothing that it read has.
    pub(crate) fn cut(&mut self, store: &mut Store, others_quiet: bool) -> Result {
        self.cut_by = Instant::NEVER;
        self.schedule.shipped(None);
        for (path, mut hint) in std::mem::take(&mut self.deferred) {
            hint.merge(self.dirty.get(&path).copied().unwrap_or_default());
            self.dirty.insert(path, hint);
        }
        store.survey.poll(&store.tree, &store.index)?;
        for number in 1..=MAX_ROUNDS {
            let round = self.round(store)?;
            self.absorb(store)?;
            let done = match self.flaw(store, &round)? {
                None => true,
                Some(Flaw::Inexact) => number >= EXACT_ROUNDS,
                Some(Flaw::Lossy) => false,
            };
            if done {
                break;
            } else if number == FREE_ROUNDS {
                self.frozen = reader::freeze(&store.shared);
            }
        }
        self.frozen = None;
        let dropped = store.sweep()?;
        self.forget_dropped(store, &dropped);
        self.settle(store, others_quiet)?;
        self.outbox.finish(store)
    }

    fn round(&mut self, store: &mut Store) -> Result<Round> {
        let mut round = Round::default();
        loop {
            while store.survey.is_behind() && store.survey.found.len() < MAX_DIRTY {
                store.survey.catch_up(&store.tree, &store.index)?;
            }
            self.note_found(store);
            let batch = std::mem::take(&mut self.dirty);
            self.capture_all(store, batch, &mut round)?;
            if !store.survey.is_behind() {
                return Ok(round);
            }
            // A round this long will not be the last, so there is no need to remember it.
            round.captured.clear();
            self.absorb(store)?;
        }
    }

    /// Why the captured state may not be one that the disk had at any one instant.
    fn flaw(&self, store: &Store, round: &Round) -> Result<Option<Flaw>> {
        let changes: Vec<_> =
            self.dirty.iter().filter(|(_, hint)| hint.changed).map(|it| it.0).collect();
        let moved = |absent: &FilePath| {
            let ancestors = std::iter::successors(Some(absent.clone()), |path| {
                Some(path.parent()).filter(|parent| !parent.as_bytes().is_empty())
            });
            let mut moves = ancestors.enumerate();
            moves.any(|(up, path)| {
                self.dirty.contains_key(&path) && (up == 0 || store.survey.is_behind())
            })
        };
        // A file that was not where an event said may be under a name that the round has not seen.
        if round.absent.iter().any(moved) {
            return Ok(Some(Flaw::Lossy));
        }
        let raced = changes.iter().filter(|path| round.captured.contains(path));
        let mut flaw = None;
        for path in raced {
            if !store.survey.databases.contains(path) && is_paired(&store.index, path)? {
                return Ok(Some(Flaw::Lossy));
            }
            // If one file alone has changed, all was as captured at the moment when that was read.
            flaw = (changes.len() > 1).then_some(Flaw::Inexact);
        }
        Ok(flaw)
    }

    fn settle(&mut self, store: &Store, others_quiet: bool) -> Result {
        let mut settle = |path: FilePath, always: bool| {
            let held = self.schedule.get(&path).is_some() || self.troubles.blocks(&path);
            if !held && (store.index.settle(&path)? || always) {
                self.outbox.push(store, Change::Settle(path))?;
            }
            Ok(())
        };
        for path in std::mem::take(&mut self.quiet) {
            let removed = store.index.name(&path)?.object.is_none();
            settle(path, removed)?;
        }
        if others_quiet {
            store.index.each(Index::unsettled_after, |name| settle(name.path, false))?;
            self.outbox.push(store, Change::SettleRemovals)?;
        }
        Ok(())
    }

    pub(crate) fn describe(&mut self, report: &mut Report, now: Instant) {
        let unshipped = self.schedule.iter().filter_map(|(_, waiting)| waiting.unshipped);
        report.unshipped = self.dirty.len().max(unshipped.clone().count()) as u64;
        report.lag = unshipped.min().map_or(0.0, |since| (now - since).as_secs_f64());
        let waiting = self.schedule.iter().take(MAX_LISTED).map(|(path, waiting)| Waiting {
            path: path.to_string(),
            due_in: (waiting.due - now).as_secs_f64(),
            shipped: waiting.unshipped.is_none(),
        });
        report.waiting = waiting.collect();
        report.waiting.sort_by(|a, b| a.path.cmp(&b.path));
        report.problems.extend(self.troubles.problems(now));
    }
}

enum Flaw {
    /// Each file is in a state that it had, and has all that was written before the cut began.
    Inexact,
    /// A file may be lost between two names, or parted from its journal.
    Lossy,
}

/// Whether `path` is a database that cannot be read as one, or the journal of such a database.
fn is_paired(index: &Index, path: &FilePath) -> Result<bool> {
    let partners = path.database().into_iter().chain([WAL, JOURNAL].map(|it| path.companion(it)));
    for partner in partners {
        if index.name(&partner)?.object.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
