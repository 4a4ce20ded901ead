use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Instant, Term};

/// This member's permission to act as primary, which runs out by itself.
///
/// Check it at the point of use: a process can be frozen between any two instructions, and the
/// task that would have announced the end of the term is frozen with it.
#[derive(Clone, Debug, Default)]
pub struct Mandate(Arc<Mutex<(Term, Instant)>>);

impl Mandate {
    /// Replaces the permission. `Instant::ZERO` revokes it.
    pub fn set(&self, term: Term, until: Instant) {
        *self.lock() = (term, until);
    }

    /// Whether this member may act as the primary of `term` at this very moment.
    pub fn holds(&self, term: Term) -> bool {
        let (granted, until) = *self.lock();
        granted == term && Instant::now() < until
    }

    fn lock(&self) -> MutexGuard<'_, (Term, Instant)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_for_its_own_term_until_its_deadline() {
        let mandate = Mandate::default();
        assert!(!mandate.holds(Term(0)));
        mandate.set(Term(3), Instant::NEVER);
        assert!(mandate.holds(Term(3)));
        assert!(!mandate.holds(Term(2)));
        mandate.set(Term(3), Instant::now());
        assert!(!mandate.holds(Term(3)));
    }
}
