//! Random file operations, with crashes and failovers between and during them.
//!
//! `SEEDS=0..500` runs other seeds than the few that run by default.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use understudy_files::Error;

use crate::cluster::{BRIEF, Cluster, noise, tree};

const MEMBERS: usize = 3;

#[tokio::test]
async fn replicas_converge_show_only_whole_files_and_keep_what_was_acknowledged() {
    for seed in seeds(0..6) {
        run(SmallRng::seed_from_u64(seed)).await;
    }
}

pub(crate) fn seeds(default: Range<u64>) -> impl Iterator<Item = u64> {
    let chosen = std::env::var("SEEDS").map(|seeds| {
        let (first, end) = seeds.split_once("..").unwrap();
        first.parse().unwrap()..end.parse().unwrap()
    });
    chosen.unwrap_or(default).inspect(|seed| println!("seed {seed}"))
}

async fn run(mut random: SmallRng) {
    let mut cluster = Cluster::running(MEMBERS, BRIEF).await;
    let mut deposed = None;
    for _ in 0..60 {
        let primary = cluster.group.primary().unwrap();
        let top = cluster.path(primary, "");
        for _ in 0..random.random_range(1..6) {
            // Many fail, such as the rename of a directory into itself.
            let _ = change(&top, &mut random);
        }
        let other = (primary + random.random_range(1..MEMBERS)) % MEMBERS;
        match random.random_range(0..14) {
            0..3 => cluster.reply().await,
            3..5 => tokio::time::sleep(Duration::from_millis(random.random_range(0..40))).await,
            // The replica is caught anywhere between receiving and publishing.
            5..7 => {
                tokio::time::sleep(Duration::from_millis(random.random_range(0..30))).await;
                cluster.boot(other).await;
            }
            7 => {
                cluster.group.in_sync(MEMBERS).await;
                cluster.reply().await;
                let acknowledged = tree(&top);
                let successor =
                    cluster.group.in_sync_members().into_iter().choose(&mut random).unwrap();
                cluster.boot(primary).await;
                cluster.elect(successor).await;
                assert_eq!(tree(&cluster.path(successor, "")), acknowledged);
            }
            // Whatever was on its way may be lost.
            8 => {
                cluster.group.in_sync(MEMBERS).await;
                tokio::time::sleep(Duration::from_millis(random.random_range(0..30))).await;
                let successor =
                    cluster.group.in_sync_members().into_iter().choose(&mut random).unwrap();
                if random.random() {
                    cluster.boot(primary).await;
                }
                // A primary that was deposed just now may not yet have undone its unshipped changes.
                // It must then refuse the role, and the election goes on to another member.
                match cluster.try_elect(successor).await {
                    Err(Error::Incomplete) if deposed == Some(successor) => {
                        cluster.elect(primary).await
                    }
                    outcome => outcome.unwrap(),
                }
                if cluster.group.primary() != Some(primary) {
                    deposed = Some(primary);
                }
            }
            _ => {}
        }
        (0..MEMBERS).for_each(|member| assert_whole(&cluster.path(member, "whole")));
    }
    for member in 0..MEMBERS {
        cluster.converge(member).await;
    }
}

pub(crate) fn change(top: &Path, random: &mut SmallRng) -> std::io::Result<()> {
    let mut pick = || {
        let depth = random.random_range(1..4);
        let path = (0..depth)
            .fold(top.to_owned(), |path, _| path.join(["a", "b", "c"][random.random_range(0..3)]));
        // Going through a symlink would make the choice depend on more than the seed.
        let straight = path.ancestors().skip(1).all(|it| !it.is_symlink());
        if straight { path } else { top.join("c") }
    };
    let (path, other): (PathBuf, PathBuf) = (pick(), pick());
    let length = [0, 10, 4096, 9000, 300_000, 3_300_000][random.random_range(0..6)];
    let data = noise(random.random(), length);
    let open = || {
        File::options()
            .write(true)
            .open(&path)
            .ok()
            .filter(|_| !path.is_symlink())
            .ok_or(std::io::ErrorKind::NotFound)
    };
    match random.random_range(0..14) {
        0..2 if !path.is_symlink() => fs::write(&path, data),
        2 => open()?.write_all_at(&data, random.random_range(0..20_000)),
        3 => open()?.write_all_at(&vec![0; length], random.random_range(0..20_000)),
        4 => open()?.set_len(length as u64),
        5..7 => fs::rename(&path, other),
        7 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
        8..10 => fs::create_dir_all(&path),
        10 => symlink(["a", "../b", "nowhere"][random.random_range(0..3)], &path),
        11 if !path.is_symlink() => fs::hard_link(&path, other),
        12 if !path.is_symlink() => {
            fs::set_permissions(&path, Permissions::from_mode(random.random_range(0o700..0o777)))
        }
        _ => {
            let (fill, mut draft) =
                (random.random_range(1..=255), File::create(top.join("draft"))?);
            (0..3).try_for_each(|_| draft.write_all(&vec![fill; usize::from(fill) * 2000]))?;
            fs::rename(top.join("draft"), top.join("whole"))
        }
    }
}

/// Each version of this file is one byte throughout, and its length follows from that byte.
fn assert_whole(path: &Path) {
    if let Ok(content) = fs::read(path) {
        assert!(
            content == vec![content[0]; usize::from(content[0]) * 6000],
            "{path:?} is not whole"
        );
    }
}
