use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};

use parking_lot::Mutex;
use porcupine_rs::{Model, Operation, check_operations};

/// What a client did to a key or a lock, and what it was told. No value is written twice.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Read(Option<u64>),
    Put(u64),
    /// `swapped` is `None` if the client never learnt.
    Swap {
        from: Option<u64>,
        to: u64,
        swapped: Option<bool>,
    },
    Acquire {
        token: u64,
    },
    Release {
        token: u64,
    },
}

#[derive(Clone)]
struct Object;

impl Model for Object {
    /// A key's value or a lock's latest token, and whether the lock is held.
    type State = (Option<u64>, bool);
    type Op = Step;
    type Metadata = ();

    fn init() -> Self::State {
        (None, false)
    }

    fn step(&(value, held): &Self::State, step: &Step) -> (bool, Self::State) {
        match *step {
            Step::Read(seen) => (seen == value, (value, held)),
            Step::Put(new) => (true, (Some(new), held)),
            Step::Swap { from, to, swapped } => {
                let matches = from == value;
                (
                    swapped.is_none_or(|it| it == matches),
                    (if matches { Some(to) } else { value }, held),
                )
            }
            Step::Acquire { token } => (!held && Some(token) > value, (Some(token), true)),
            Step::Release { token } => (held && Some(token) == value, (value, false)),
        }
    }
}

/// What all clients saw, to be checked for linearizability.
#[derive(Default)]
pub struct History {
    clock: AtomicI64,
    objects: Mutex<BTreeMap<String, Vec<Operation<Object>>>>,
}

impl History {
    /// Take this just before sending a request.
    pub fn now(&self) -> i64 {
        self.clock.fetch_add(1, Ordering::SeqCst)
    }

    /// A step that is not `confirmed` may take effect at any later time.
    pub fn record(&self, object: &str, began: i64, op: Step, confirmed: bool) {
        let return_time = if confirmed { self.now() } else { i64::MAX };
        let operation =
            Operation { client_id: None, call_time: began, return_time, op, metadata: None };
        self.objects.lock().entry(object.into()).or_default().push(operation);
    }

    pub fn confirmed(&self, counts: impl Fn(&Step) -> bool) -> usize {
        let objects = self.objects.lock();
        objects.values().flatten().filter(|it| it.return_time < i64::MAX && counts(&it.op)).count()
    }

    /// The first key or lock whose steps fit no single order.
    pub fn violation(&self) -> Option<String> {
        let objects = self.objects.lock();
        let (name, steps) = objects.iter().find(|(_, steps)| !check_operations(steps))?;
        let steps =
            steps.iter().map(|it| format!("{} {} {:?}", it.call_time, it.return_time, it.op));
        Some(format!("{name} is not linearizable:\n{}", Vec::from_iter(steps).join("\n")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_linearizable(steps: &[Step]) -> bool {
        let history = History::default();
        steps.iter().for_each(|step| history.record("a", history.now(), *step, true));
        history.violation().is_none()
    }

    #[test]
    fn a_lost_write_and_a_second_holder_are_caught() {
        use Step::*;
        assert!(is_linearizable(&[Put(1), Put(2), Read(Some(2))]));
        assert!(!is_linearizable(&[Put(1), Put(2), Read(Some(1))]));
        assert!(!is_linearizable(&[Acquire { token: 1 }, Acquire { token: 2 }]));
        assert!(!is_linearizable(&[
            Acquire { token: 2 },
            Release { token: 2 },
            Acquire { token: 1 }
        ]));
    }
}
