//! What was written before a reply is on the next primary.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::cluster::{Cluster, NEVER, eventually, noise, tree};

#[tokio::test]
async fn closed_files_open_files_renames_and_deletes_survive_a_failover() {
    let mut cluster = Cluster::running(2, NEVER).await;
    cluster.write(0, "doomed", "x");
    cluster.write(0, "new/directory/draft", "saved");
    let mut log = File::create(cluster.path(0, "log")).unwrap();
    let store = File::create(cluster.path(0, "store")).unwrap();
    store.write_all_at(&noise(1, 2 << 20), 0).unwrap();
    cluster.reply().await;
    for round in 0..4_u64 {
        log.write_all(&noise(round, 500_000)).unwrap();
        // Growth must not hide a write in the middle.
        store.write_all_at(b"in place", (1 << 20) + round * 9000).unwrap();
        store.write_all_at(b"at the end", (2 << 20) + round * 9000).unwrap();
        cluster.reply().await;
    }
    fs::remove_file(cluster.path(0, "doomed")).unwrap();
    fs::rename(cluster.path(0, "new/directory/draft"), cluster.path(0, "final")).unwrap();
    cluster.reply().await;
    assert_eq!(tree(&cluster.path(1, "")).len(), 0);

    cluster.crash(0).await;
    cluster.elect(1).await;
    assert_eq!(tree(&cluster.path(1, "")), tree(&cluster.path(0, "")));
}

#[tokio::test]
async fn with_nothing_changed_a_reply_goes_at_once_and_waiting_replies_share_a_cut() {
    let cluster = Cluster::running(2, NEVER).await;
    let barrier = cluster.files(0).barrier();
    let cuts = cluster.metric(0, "cuts");
    cluster.write(0, "file", "changed");
    let commits: Vec<_> = (0..50).map(|_| barrier.pending(cluster.term).unwrap()).collect();
    futures::future::try_join_all(commits).await.unwrap();
    assert_eq!(cluster.metric(0, "cuts"), cuts + 1);
    eventually("replies go at once", || barrier.pending(cluster.term).is_none()).await;
}

#[tokio::test]
async fn a_later_reply_gets_a_later_cut_and_is_not_held_up_by_one_that_nobody_reads() {
    let mut cluster = Cluster::running(2, NEVER).await;
    let (barrier, cuts) = (cluster.files(0).barrier(), cluster.metric(0, "cuts"));
    cluster.write(0, "file", "first");
    let _never_polled = barrier.pending(cluster.term).unwrap();
    // The log runs on this thread, so blocking it keeps the first cut from being committed.
    while cluster.metric(0, "cuts") == cuts {
        tokio::task::yield_now().await;
        std::thread::sleep(Duration::from_millis(20));
    }

    cluster.write(0, "file", "second");
    cluster.reply().await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    assert_eq!(cluster.read(1, "file").unwrap(), "second");
}

#[tokio::test]
async fn a_reply_that_cannot_be_committed_is_an_error() {
    let mut cluster = Cluster::running(2, NEVER).await;
    cluster.group.isolate(0);
    cluster.write(0, "file", "never confirmed");
    let mut commit = cluster.files(0).barrier().pending(cluster.term).unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut commit).await.is_err());
    cluster.elect(1).await;
    cluster.group.heal(0);
    commit.await.unwrap_err();
}

/// The two files stand for an encrypted database and its journal: the writer keeps their counters
/// equal, or the first one ahead, and rewrites each from its start to its end.
#[tokio::test]
async fn files_that_never_hold_still_are_captured_in_a_state_that_they_had() {
    const BLOCKS: u64 = 128;
    let mut cluster = Cluster::running(2, NEVER).await;
    let names = ["secret.db-wal", "secret.db"];
    let files = names.map(|name| File::create(cluster.path(0, name)).unwrap());
    let (running, done) = (cluster.app.running.clone(), Arc::new(AtomicBool::new(false)));
    let write = move |count: u64| {
        for (file, block) in files.iter().flat_map(|file| (0..BLOCKS).map(move |it| (file, it))) {
            let _running = futures::executor::block_on(tokio::task::unconstrained(running.lock()));
            file.write_all_at(&count.to_le_bytes(), block * 4096).unwrap();
        }
    };
    write(1);
    let stop = done.clone();
    let writer = std::thread::spawn(move || {
        (2..).take_while(|_| !stop.load(Ordering::Relaxed)).for_each(write)
    });
    for _ in 0..3 {
        cluster.reply().await;
    }
    cluster.crash(0).await;
    done.store(true, Ordering::Relaxed);
    writer.join().unwrap();

    cluster.elect(1).await;
    let counts = |name| {
        let content = fs::read(cluster.path(1, name)).unwrap();
        Vec::from_iter(
            content.chunks(4096).map(|block| u64::from_le_bytes(block[..8].try_into().unwrap())),
        )
    };
    let counts = names.map(counts).concat();
    assert!(
        counts.is_sorted_by(|a, b| a >= b) && counts[0] - counts[counts.len() - 1] <= 1,
        "{counts:?}"
    );
}

/// The writer puts the same count in the first block and then in the last, far faster than the file
/// can be read. One pass would find the last ahead of the first, which it never is.
#[tokio::test]
async fn a_file_that_changes_while_it_is_read_is_read_again() {
    const LAST: u64 = 4 << 20;
    let mut cluster = Cluster::running(2, NEVER).await;
    cluster.write(0, "file", noise(1, LAST as usize));
    let file = File::options().write(true).open(cluster.path(0, "file")).unwrap();
    let write = move |count: u64| {
        [0, LAST].iter().for_each(|at| file.write_all_at(&count.to_le_bytes(), *at).unwrap())
    };
    write(1);
    cluster.reply().await;
    let (running, done) = (cluster.app.running.clone(), Arc::new(AtomicBool::new(false)));
    let stop = done.clone();
    let writer = std::thread::spawn(move || {
        for count in (2..).take_while(|_| !stop.load(Ordering::Relaxed)) {
            let _running = futures::executor::block_on(running.lock());
            write(count);
        }
    });
    let read = cluster.metric(0, "read_bytes");
    while cluster.metric(0, "read_bytes") < read + 3 * LAST {
        cluster.reply().await;
        tokio::task::yield_now().await;
    }
    cluster.crash(0).await;
    done.store(true, Ordering::Relaxed);
    writer.join().unwrap();

    cluster.elect(1).await;
    let copy = fs::read(cluster.path(1, "file")).unwrap();
    let [first, last] =
        [0, LAST as usize].map(|at| u64::from_le_bytes(*copy[at..].first_chunk().unwrap()));
    assert!(first == last || first == last + 1, "{first} and {last}");
}
