//! Makes the files that are copied, and sees them arrive.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, chown, fchown};
use std::path::{Path, PathBuf};

use tokio::process::Command;
use understudy_e2e::millis;

use crate::output;

pub(crate) const PAGE: u64 = 4096;
const FILES_IN_DIRECTORY: u64 = 500;
/// The specimen's.
const USER: Option<u32> = Some(1000);

fn noise(bytes: u64) -> impl Read {
    File::open("/dev/urandom").unwrap().take(bytes)
}

/// Makes `count` files of random bytes under `top`, and returns their paths within it.
pub(crate) fn make(top: &Path, count: u64, size: u64) -> Vec<PathBuf> {
    let name = |number| PathBuf::from(format!("{:04}/{number:07}", number / FILES_IN_DIRECTORY));
    let paths = Vec::from_iter((0..count).map(name));
    for path in paths.iter().map(|path| top.join(path)) {
        let directory = path.parent().unwrap();
        if !directory.exists() {
            fs::create_dir_all(directory).and_then(|()| chown(directory, USER, None)).unwrap();
        }
        let mut file = File::create(path).unwrap();
        std::io::copy(&mut noise(size), &mut file).and_then(|_| fchown(&file, USER, None)).unwrap();
    }
    chown(top, USER, None).unwrap();
    paths
}

/// Rewrites every hundredth page, give or take, and returns how many bytes that was.
pub(crate) fn edit(path: &Path) -> u64 {
    let file = File::options().write(true).open(path).unwrap();
    let (hundreds, mut page) = (file.metadata().unwrap().len() / PAGE / 100, [0; PAGE as usize]);
    for hundred in 0..hundreds {
        noise(PAGE).read_exact(&mut page).unwrap();
        file.write_all_at(&page, (hundred * 100 + rand::random_range(0..100)) * PAGE).unwrap();
    }
    hundreds * PAGE
}

/// Returns once each of `paths` is in `copy`, with the time that it has in `source`.
pub(crate) async fn arrival(source: &Path, copy: &Path, paths: &[PathBuf]) {
    let modified =
        |top: &Path, path| fs::metadata(top.join(path)).and_then(|it| it.modified()).ok();
    let start = std::time::Instant::now();
    for path in paths {
        let wanted = modified(source, path);
        while modified(copy, path) != wanted {
            assert!(start.elapsed().as_secs() < 900, "{} never arrived", path.display());
            tokio::time::sleep((start.elapsed() / 200).max(millis(1))).await;
        }
    }
}

pub(crate) async fn assert_same(source: &Path, copy: &Path) {
    output(Command::new("diff").args(["-rq", "--exclude=.stfolder"]).arg(source).arg(copy)).await;
}

/// So that nobody pays for writing out what came before.
pub(crate) async fn settle(path: &Path) {
    output(Command::new("sync").arg("--file-system").arg(path)).await;
}
