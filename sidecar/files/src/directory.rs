//! File operations relative to an open directory. None of them follows a symlink.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, StatxFlags, Timespec, Timestamps, UTIME_OMIT, Uid,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use understudy_sqlite::WAL;

use crate::blocks::mix;
use crate::path::companion;

/// The longest that a kernel's file timestamps stand still.
pub(crate) const TICK: Duration = Duration::from_millis(12);

/// What is replicated of a file besides its content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub(crate) mode: u16,
    pub(crate) owner: (u32, u32),
    pub(crate) modified: (i64, u32),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    pub(crate) kind: FileType,
    pub(crate) meta: Meta,
    pub(crate) size: u64,
    pub(crate) links: u32,
    pub(crate) sparse: bool,
    /// Tells this file from others, under whichever name.
    pub(crate) inode: u64,
    /// Differs after any change, unless that came within a tick of the one before.
    pub(crate) fingerprint: u64,
    changed: Duration,
}

impl Status {
    pub(crate) fn of(file: &impl AsFd) -> io::Result<Self> {
        Ok(Self::at(file.as_fd(), b"")?)
    }

    fn at(directory: BorrowedFd<'_>, name: &[u8]) -> rustix::io::Result<Self> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        let stat = fs::statx(directory, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let kind = FileType::from_raw_mode(stat.stx_mode.into());
        let nanos = |time: fs::StatxTimestamp| {
            (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into())
        };
        // Inode numbers are soon reused, so the time of birth is part of a file's identity.
        let inode = mix(&[stat.stx_ino, nanos(stat.stx_btime)]);
        let (modified, changed) = (nanos(stat.stx_mtime), nanos(stat.stx_ctime));
        Ok(Self {
            kind,
            meta: Meta {
                mode: stat.stx_mode & 0o7777,
                owner: (stat.stx_uid, stat.stx_gid),
                modified: (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec),
            },
            size: stat.stx_size,
            links: stat.stx_nlink,
            sparse: stat.stx_blocks * 512 < stat.stx_size,
            inode,
            fingerprint: mix(&[inode, stat.stx_size, modified, changed]),
            changed: Duration::from_nanos(changed),
        })
    }

    /// Sockets, pipes and devices belong to their own pod.
    pub(crate) fn is_replicable(&self) -> bool {
        matches!(self.kind, FileType::RegularFile | FileType::Directory | FileType::Symlink)
    }

    /// How long ago it last changed by the wall clock, unless that clock has since stepped back.
    pub(crate) fn age(&self) -> Option<Duration> {
        SystemTime::now().duration_since(SystemTime::UNIX_EPOCH + self.changed).ok()
    }

    /// Whether the next change is sure to alter the fingerprint.
    pub(crate) fn has_aged(&self) -> bool {
        let in_whole_seconds = self.changed.subsec_nanos() == 0;
        let tick = if in_whole_seconds { Duration::from_secs(1) } else { TICK };
        self.age().is_none_or(|age| age > tick)
    }
}

pub(crate) struct Directory(OwnedFd);

impl Directory {
    const FLAGS: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, Self::FLAGS, Mode::empty())?))
    }

    /// `None` if one of `names` is missing or is not a directory.
    pub(crate) fn descend<'a>(
        &self,
        names: impl IntoIterator<Item = &'a [u8]>,
    ) -> io::Result<Option<Self>> {
        let mut reached: Option<Self> = None;
        for name in names {
            let flags = Self::FLAGS | OFlags::NOFOLLOW;
            match found(fs::openat(reached.as_ref().unwrap_or(self), name, flags, Mode::empty()))? {
                Some(next) => reached = Some(Self(next)),
                None => return Ok(None),
            }
        }
        reached
            .map_or_else(|| Ok(Self(fs::openat(self, c".", Self::FLAGS, Mode::empty())?)), Ok)
            .map(Some)
    }

    /// Descends, and creates the directories that are missing.
    pub(crate) fn make<'a>(&self, names: impl IntoIterator<Item = &'a [u8]>) -> io::Result<Self> {
        names.into_iter().try_fold(Self(self.0.try_clone()?), |parent, name| {
            match fs::mkdirat(&parent, name, Mode::from_raw_mode(0o775)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
            Ok(parent.descend([name])?.ok_or(Errno::NOTDIR)?)
        })
    }

    pub(crate) fn status(&self, name: &[u8]) -> io::Result<Option<Status>> {
        found(Status::at(self.as_fd(), name))
    }

    /// A database's fingerprint, which takes in its WAL.
    pub(crate) fn fingerprint_with_wal(&self, name: &[u8], main: &Status) -> io::Result<u64> {
        let wal = self.status(&companion(name, WAL))?.filter(|wal| wal.size > 0);
        Ok(wal.map_or(main.fingerprint, |wal| mix(&[main.fingerprint, wal.fingerprint])))
    }

    /// Opens for reading. It does not block, should a pipe have taken the file's place.
    pub(crate) fn read(&self, name: &[u8]) -> io::Result<Option<File>> {
        self.open_file(name, OFlags::RDONLY)
    }

    pub(crate) fn open_file(&self, name: &[u8], flags: OFlags) -> io::Result<Option<File>> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(found(fs::openat(self, name, flags, Mode::RUSR | Mode::WUSR))?.map(File::from))
    }

    pub(crate) fn link_target(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        match fs::readlinkat(self, name, Vec::new()) {
            Err(Errno::INVAL) => Ok(None),
            other => Ok(found(other)?.map(|target| target.into_bytes())),
        }
    }

    pub(crate) fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let entries = fs::Dir::read_from(self)?;
        let names = entries.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
        names.filter(|name| !matches!(name.as_deref(), Ok(b"." | b".."))).collect()
    }

    /// Returns once every rename in this directory that can be seen has queued its events: the
    /// kernel queues them under the lock that listing takes.
    pub(crate) fn await_renames(&self) {
        let mut buffer = [std::mem::MaybeUninit::uninit(); 512];
        let _ = fs::RawDir::new(self, &mut buffer).next();
    }

    /// Removes anything but a directory, if it is there.
    pub(crate) fn unlink(&self, name: &[u8]) -> io::Result<()> {
        found(fs::unlinkat(self, name, AtFlags::empty())).map(drop)
    }

    pub(crate) fn rename(&self, name: &[u8], to: &Self, new_name: &[u8]) -> io::Result<()> {
        Ok(fs::renameat(self, name, to, new_name)?)
    }

    /// Makes `new_name` a hard link to `name`, or a copy on a volume that has no hard links.
    pub(crate) fn link(&self, name: &[u8], to: &Self, new_name: &[u8]) -> io::Result<()> {
        to.unlink(new_name)?;
        match fs::linkat(self, name, to, new_name, AtFlags::empty()) {
            Err(Errno::PERM | Errno::OPNOTSUPP | Errno::MLINK) => self.copy(name, to, new_name),
            other => Ok(other?),
        }
    }

    pub(crate) fn copy(&self, name: &[u8], to: &Self, new_name: &[u8]) -> io::Result<()> {
        let mut copy = to.create(new_name)?;
        io::copy(&mut self.read(name)?.ok_or(Errno::NOENT)?, &mut copy)?;
        copy.sync_all()
    }

    /// A new, empty file. One that had the name before is left to its other names.
    pub(crate) fn create(&self, name: &[u8]) -> io::Result<File> {
        let create = || self.open_file(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL);
        let file = match create() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.unlink(name).and_then(|()| create())
            }
            other => other,
        };
        Ok(file?.ok_or(Errno::NOENT)?)
    }

    /// Gives `name` whatever it lacks of `meta`. Only root can give a file away, and only its
    /// owner can set the rest, so a refusal is no error.
    pub(crate) fn set_meta(&self, name: &[u8], status: &Status, meta: Meta) -> io::Result<()> {
        let allowed = |result| match result {
            Err(Errno::PERM | Errno::OPNOTSUPP) => Ok(()),
            other => other,
        };
        let new_owner = status.meta.owner != meta.owner;
        if new_owner {
            let (user, group) = (Uid::from_raw(meta.owner.0), Gid::from_raw(meta.owner.1));
            allowed(fs::chownat(self, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW))?;
        }
        if status.meta.modified != meta.modified {
            let times = timestamps(meta.modified);
            allowed(fs::utimensat(self, name, &times, AtFlags::SYMLINK_NOFOLLOW))?;
        }
        if status.kind != FileType::Symlink
            && (new_owner || status.meta.mode != meta.mode)
            && let Some(file) = self.open_file(name, OFlags::PATH)?
        {
            // By way of a handle, which needs no right to read and follows no symlink.
            allowed(fs::chmod(handle_path(&file), Mode::from_raw_mode(meta.mode.into())))?;
        }
        Ok(())
    }

    /// Lets this process change the entries of a directory that the app made read-only.
    pub(crate) fn unlock(&self) -> io::Result<()> {
        let mode = Mode::from_raw_mode(Status::of(self)?.meta.mode.into());
        if !mode.contains(Mode::RWXU) {
            fs::fchmod(self, mode | Mode::RWXU)?;
        }
        Ok(())
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        Ok(fs::fsync(self)?)
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) fn timestamps((seconds, nanoseconds): (i64, u32)) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() },
    }
}

/// `None` for the errors that prove that no such file is there.
fn found<T>(result: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// A path that leads to an open file, however it has been moved or removed.
pub(crate) fn handle_path(file: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_opened_or_made_through_a_symlink() {
        let top = tempfile::tempdir().unwrap();
        let path = |name| top.path().join(name);
        std::fs::create_dir(path("outside")).unwrap();
        std::fs::write(path("outside/file"), "not ours").unwrap();
        std::os::unix::fs::symlink("outside", path("to-directory")).unwrap();
        std::os::unix::fs::symlink("outside/file", path("to-file")).unwrap();

        let directory = Directory::open(top.path()).unwrap();
        assert!(directory.descend([&b"to-directory"[..]]).unwrap().is_none());
        assert!(directory.make([&b"to-directory"[..], b"new"]).is_err());
        assert!(directory.open_file(b"to-file", OFlags::WRONLY).unwrap().is_none());
        directory.create(b"to-file").unwrap();
        assert_eq!(std::fs::read_to_string(path("outside/file")).unwrap(), "not ours");
    }
}
