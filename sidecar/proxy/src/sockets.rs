use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::balance::{Share, Tally};

/// Descriptors that traffic can never take from the election, the log and the files.
const RESERVED_FILES: u64 = 512;

/// Counts the connections to clients and to the app, which share the limit on open files.
pub(crate) struct Sockets {
    pub clients: Tally,
    app: Tally,
    each_side: usize,
    files: u64,
}

impl Sockets {
    /// Raises the limit on open files as far as allowed.
    pub(crate) fn new(each_side: usize) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        Self::within(each_side, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
    }

    fn within(each_side: usize, files: u64) -> Self {
        let files = files - RESERVED_FILES.min(files / 2);
        Self { clients: Tally::default(), app: Tally::default(), each_side, files }
    }

    /// Leaves an eighth of the descriptors, so that the clients that got in can be served.
    pub(crate) fn for_client(&self) -> Option<Share> {
        self.clients.admit(self.each_side).filter(|_| self.used() <= self.files - self.files / 8)
    }

    pub(crate) fn for_app(&self) -> Option<Share> {
        self.app.admit(self.each_side).filter(|_| self.used() <= self.files)
    }

    fn used(&self) -> u64 {
        self.clients.get() + self.app.get()
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    #[test]
    fn clients_leave_room_for_the_app_and_both_leave_room_for_the_election() {
        let sockets = Sockets::within(usize::MAX, 800 + RESERVED_FILES);
        let clients: Vec<_> = from_fn(|| sockets.for_client()).collect();
        let app: Vec<_> = from_fn(|| sockets.for_app()).collect();
        assert_eq!((clients.len(), app.len()), (700, 100));
    }
}
