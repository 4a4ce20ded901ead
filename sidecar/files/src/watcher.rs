//! inotify, as a source of hints about where to look.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tracing::warn;

use crate::directory::{Directory, handle_path};
use crate::path::FilePath;

const EVENTS: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::EXCL_UNLINK);

pub(crate) enum Event {
    Entry(FilePath, ReadFlags),
    /// A watched directory has itself been moved or removed.
    Gone(FilePath),
    Overflow,
}

pub(crate) struct Watcher {
    /// `None` if the node has no inotify instance left for this user.
    pub(crate) queue: Option<Arc<OwnedFd>>,
    directories: HashMap<i32, FilePath>,
    limit: usize,
}

impl Watcher {
    /// It watches at most `limit` directories.
    pub(crate) fn new(limit: usize) -> Self {
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .inspect_err(|error| warn!(%error, "cannot watch files, so will scan them"));
        Self { queue: queue.ok().map(Arc::new), directories: HashMap::new(), limit }
    }

    /// Returns whether `directory` is watched. One that was already goes by `path` from now on.
    pub(crate) fn watch(&mut self, directory: &Directory, path: &FilePath) -> bool {
        let Some(queue) = &self.queue else { return false };
        let Ok(watch) = inotify::add_watch(queue, handle_path(directory), EVENTS) else {
            return false;
        };
        if self.directories.len() >= self.limit && !self.directories.contains_key(&watch) {
            let _ = inotify::remove_watch(queue, watch);
            return false;
        }
        self.directories.insert(watch, path.clone());
        true
    }

    /// Takes at least the events that were queued before the call.
    pub(crate) fn drain(&mut self) -> io::Result<Vec<Event>> {
        let (Some(queue), mut events) = (&self.queue, Vec::new()) else { return Ok(Vec::new()) };
        // Counting first keeps a busy writer from holding this loop for ever.
        let mut queued = rustix::io::ioctl_fionread(queue)? as usize;
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(queue, &mut buffer);
        while queued > 0 || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                other => other?,
            };
            let (flags, name) = (event.events(), event.file_name().map(|name| name.to_bytes()));
            queued = queued.saturating_sub(16 + name.map_or(0, <[u8]>::len));
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                events.push(Event::Overflow);
            } else if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            } else if let Some(directory) = self.directories.get(&event.wd()) {
                match name {
                    Some(name) => events.push(Event::Entry(directory.join(name), flags)),
                    None if flags.contains(ReadFlags::ATTRIB) => {}
                    None => events.push(Event::Gone(directory.clone())),
                }
            }
        }
        Ok(events)
    }
}
