use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use understudy_core::Instant;

use crate::SessionId;

/// The primary's clocks for all sessions. They are in no log: a new primary starts them afresh.
#[derive(Debug, Default)]
pub struct Expiry {
    /// The timeout and deadline of each session that has not been condemned.
    clocks: HashMap<SessionId, (Duration, Instant)>,
    deadlines: BTreeSet<(Instant, SessionId)>,
    /// Their end is on its way through the log, so not even a resume may start their clocks.
    condemned: BTreeSet<SessionId>,
    /// The last poll, if the primary could hear then.
    heard_at: Option<Instant>,
}

impl Expiry {
    /// [`poll`](Self::poll) is due this often while there are sessions.
    pub const TICK: Duration = Duration::from_millis(100);
    /// A longer gap between polls means that the primary was frozen, and heard nobody.
    pub const LAPSE: Duration = Duration::from_millis(500);

    pub fn start(&mut self, session: SessionId, timeout: Duration, now: Instant) {
        if self.condemned.contains(&session) {
            return;
        }
        self.stop(session);
        self.clocks.insert(session, (timeout, now + timeout));
        self.deadlines.insert((now + timeout, session));
    }

    pub fn stop(&mut self, session: SessionId) {
        self.condemned.remove(&session);
        if let Some((_, deadline)) = self.clocks.remove(&session) {
            self.deadlines.remove(&(deadline, session));
        }
        if self.clocks.is_empty() {
            self.heard_at = None;
        }
    }

    /// Counts a heartbeat. False if the session is unknown or condemned.
    pub fn touch(&mut self, session: SessionId, now: Instant) -> bool {
        let Some((timeout, deadline)) = self.clocks.get_mut(&session) else { return false };
        self.deadlines.remove(&(*deadline, session));
        *deadline = now + *timeout;
        self.deadlines.insert((*deadline, session))
    }

    /// Condemns and returns the sessions that have been silent for their timeout.
    ///
    /// `hearing` is whether clients can reach a working primary. After any time when they could
    /// not, every session gets its whole timeout again.
    pub fn poll(&mut self, now: Instant, hearing: bool) -> Vec<SessionId> {
        let heard_throughout = self.heard_at.is_some_and(|last| now - last <= Self::LAPSE);
        self.heard_at = hearing.then_some(now);
        if !hearing {
            return Vec::new();
        }
        if !heard_throughout {
            let restarted = self.clocks.iter_mut().map(|(session, (timeout, deadline))| {
                *deadline = now + *timeout;
                (*deadline, *session)
            });
            self.deadlines = restarted.collect();
        }
        let due = self.deadlines.iter().take_while(|(deadline, _)| *deadline <= now);
        let due: Vec<_> = due.map(|(_, session)| *session).collect();
        due.iter().for_each(|session| self.stop(*session));
        self.condemned.extend(&due);
        due
    }

    /// When to poll next, if at all.
    pub fn next_poll(&self, now: Instant) -> Option<Instant> {
        let deadline = self.deadlines.first()?.0;
        Some(self.heard_at.map_or(Instant::NEVER, |_| deadline).min(now + Self::TICK))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: SessionId = SessionId(1);

    fn at(millis: u64) -> Instant {
        Instant::ZERO + Duration::from_millis(millis)
    }

    /// When a session with a timeout of 10 s ends, if `step` says what happens each millisecond.
    fn ends_at(mut step: impl FnMut(&mut Expiry, u64) -> Option<bool>) -> u64 {
        let mut expiry = Expiry::default();
        expiry.start(ID, Duration::from_secs(10), at(0));
        let end = (0..).find(|&now| {
            step(&mut expiry, now).is_some_and(|hearing| expiry.poll(at(now), hearing) == [ID])
        });
        expiry.start(ID, Duration::MAX, at(0));
        assert!(!expiry.touch(ID, Instant::NEVER), "a condemned session cannot be saved");
        end.unwrap()
    }

    #[test]
    fn a_session_ends_exactly_one_timeout_after_its_last_heartbeat() {
        assert_eq!(ends_at(|expiry, now| Some(now != 9999 || expiry.touch(ID, at(now)))), 19_999);
    }

    #[test]
    fn half_an_hour_of_deafness_or_of_being_frozen_costs_a_session_nothing() {
        let outage = 9000..1_809_000;
        assert_eq!(ends_at(|_, now| Some(!outage.contains(&now))), 1_819_000);
        assert_eq!(ends_at(|_, now| (!outage.contains(&now)).then_some(true)), 1_819_000);
    }
}
