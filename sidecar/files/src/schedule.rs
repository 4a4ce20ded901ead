//! The delay rule: a file is due once its last change plus its delay is not after now.
//!
//! A change counts from when it was seen, on the monotonic clock, so no timestamp on the file can
//! hurry or postpone it.

use std::collections::{BTreeSet, HashMap};

use understudy_core::Instant;

use crate::Delays;
use crate::path::FilePath;

/// Past this many waiting paths, further ones share a single timer.
const MAX_WAITING: usize = 65_536;

#[derive(Default)]
pub(crate) struct Schedule {
    /// `None` stands for all the paths that are not here by name.
    waiting: HashMap<Option<FilePath>, Waiting>,
    /// One for each path. A later change leaves it alone: the rule is checked again when it rings.
    timers: BTreeSet<(Instant, Option<FilePath>)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Waiting {
    pub(crate) due: Instant,
    /// When it first changed after it was last shipped.
    pub(crate) unshipped: Option<Instant>,
    overdue: Instant,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Due {
    /// It has been left alone for its delay, so replicas may show it.
    Quiet(Option<FilePath>),
    /// It has been busy for too long, so replicas must get it, though not show it.
    Overdue(Option<FilePath>),
}

impl Schedule {
    pub(crate) fn changed(&mut self, path: &FilePath, delays: Delays, now: Instant) {
        let key = Some(path.clone());
        let fits = self.waiting.len() < MAX_WAITING || self.waiting.contains_key(&key);
        self.restart(key.filter(|_| fits), delays, now);
    }

    /// Some paths have changed, and the caller knows which.
    pub(crate) fn others_changed(&mut self, delays: Delays, now: Instant) {
        self.restart(None, delays, now);
    }

    fn restart(&mut self, key: Option<FilePath>, delays: Delays, now: Instant) {
        let (due, overdue) = (now + delays.retrieval, now + delays.max.max(delays.retrieval));
        let waiting = self.waiting.entry(key).or_insert_with_key(|key| {
            self.timers.insert((due, key.clone()));
            Waiting { due, unshipped: None, overdue: Instant::NEVER }
        });
        waiting.due = waiting.due.max(due);
        waiting.unshipped.get_or_insert(now);
        waiting.overdue = waiting.overdue.min(overdue);
    }

    pub(crate) fn shipped(&mut self, path: Option<&FilePath>) {
        if let Some(waiting) = self.waiting.get_mut(&path.cloned()) {
            (waiting.unshipped, waiting.overdue) = (None, Instant::NEVER);
        }
    }

    pub(crate) fn get(&self, path: &FilePath) -> Option<Waiting> {
        self.waiting.get(&Some(path.clone())).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&FilePath, &Waiting)> + Clone {
        self.waiting.iter().filter_map(|(path, waiting)| Some((path.as_ref()?, waiting)))
    }

    pub(crate) fn next_wake(&self) -> Instant {
        self.timers.first().map_or(Instant::NEVER, |(at, _)| *at)
    }

    pub(crate) fn poll(&mut self, now: Instant) -> Option<Due> {
        while self.next_wake() <= now {
            let (_, key) = self.timers.pop_first()?;
            let waiting = self.waiting.get_mut(&key)?;
            if waiting.due <= now {
                self.waiting.remove(&key);
                if self.waiting.is_empty() {
                    self.waiting.shrink_to(64);
                }
                return Some(Due::Quiet(key));
            }
            let overdue = waiting.overdue <= now;
            if overdue {
                waiting.overdue = Instant::NEVER;
            }
            self.timers.insert((waiting.due.min(waiting.overdue), key.clone()));
            if overdue {
                return Some(Due::Overdue(key));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn at(second: u64) -> Instant {
        Instant::ZERO + Duration::from_secs(second)
    }

    fn delays(retrieval: u64) -> Delays {
        Delays { retrieval: Duration::from_secs(retrieval), max: Duration::from_secs(30) }
    }

    fn object() -> FilePath {
        FilePath::new(b"/data/a")
    }

    const fn quiet(path: FilePath) -> Option<Due> {
        Some(Due::Quiet(Some(path)))
    }

    #[test]
    fn a_change_whose_delay_has_already_passed_is_due_at_once() {
        let mut schedule = Schedule::default();
        schedule.changed(&object(), delays(3), at(10));
        assert_eq!(schedule.poll(at(14)), quiet(object()));
    }

    #[test]
    fn a_change_waits_out_the_rest_of_its_delay_and_no_longer() {
        let mut schedule = Schedule::default();
        schedule.changed(&object(), delays(2), at(51));
        assert_eq!((schedule.poll(at(52)), schedule.next_wake()), (None, at(53)));
        assert_eq!(schedule.poll(at(53)), quiet(object()));
    }

    #[test]
    fn a_change_during_the_wait_is_found_after_it_and_waited_for_in_turn() {
        let mut schedule = Schedule::default();
        schedule.changed(&object(), delays(4), at(26));
        assert_eq!((schedule.poll(at(27)), schedule.next_wake()), (None, at(30)));
        schedule.changed(&object(), delays(4), at(28));
        assert_eq!((schedule.poll(at(30)), schedule.next_wake()), (None, at(32)));
        assert_eq!(schedule.poll(at(32)), quiet(object()));
        assert_eq!(schedule.next_wake(), Instant::NEVER);
    }

    #[test]
    fn a_file_that_never_goes_quiet_is_shipped_after_the_longest_delay_but_never_shown() {
        let mut schedule = Schedule::default();
        let mut shipments = Vec::new();
        for second in 0..70 {
            schedule.changed(&object(), delays(2), at(second));
            if let Some(due) = schedule.poll(at(second)) {
                assert_eq!(due, Due::Overdue(Some(object())));
                schedule.shipped(Some(&object()));
                shipments.push(second);
            }
        }
        assert_eq!(shipments, [30, 61]);
    }

    #[test]
    fn each_path_keeps_its_own_delay_and_a_crowd_shares_one_timer() {
        let mut schedule = Schedule::default();
        for number in 0..MAX_WAITING - 1 {
            schedule.changed(&object().join(number.to_string().as_bytes()), delays(9), at(0));
        }
        schedule.changed(&object(), delays(1), at(0));
        schedule.changed(&FilePath::new(b"/one/too/many"), delays(2), at(0));
        assert_eq!(schedule.poll(at(1)), quiet(object()));
        assert_eq!(schedule.poll(at(2)), Some(Due::Quiet(None)));
        assert_eq!(schedule.poll(at(8)), None);
    }
}
