//! Large files that stay open: logs, uploads and stores.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use crate::cluster::{Cluster, NEVER, noise, tree};

/// An open file of `2 * half` bytes, which the primary has come to take for a log.
async fn open_log(cluster: &Cluster, half: usize) -> File {
    let mut log = File::create(cluster.path(0, "log")).unwrap();
    for _ in 0..2 {
        log.write_all(&noise(1, half)).unwrap();
        cluster.reply().await;
    }
    log
}

#[tokio::test]
async fn appending_to_a_large_open_file_costs_only_what_was_appended() {
    let cluster = Cluster::running(2, NEVER).await;
    let mut log = open_log(&cluster, 2 << 20).await;
    let read = cluster.metric(0, "read_bytes");
    for _ in 0..20 {
        log.write_all(b"line\n").unwrap();
        cluster.reply().await;
    }
    assert!(cluster.metric(0, "read_bytes") - read < 1 << 20);
}

#[tokio::test]
async fn replies_wait_for_an_upload_only_once_it_is_closed_and_the_status_says_so() {
    let mut cluster = Cluster::running(2, NEVER).await;
    let mut upload = File::create(cluster.path(0, "../upload")).unwrap();
    upload.set_len(200 << 20).unwrap();
    upload.write_all_at(b"end", (200 << 20) - 3).unwrap();
    fs::rename(cluster.path(0, "../upload"), cluster.path(0, "upload")).unwrap();
    upload.write_all(b"start").unwrap();
    cluster.write(0, "small", "awaited");
    cluster.reply().await;
    assert!(cluster.problem(0, "FileNotAwaited").await.contains("/data/upload"));

    drop(upload);
    cluster.reply().await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    let mut end = [0; 3];
    File::open(cluster.path(1, "upload"))
        .unwrap()
        .read_exact_at(&mut end, (200 << 20) - 3)
        .unwrap();
    assert_eq!(&end, b"end");
}

#[tokio::test]
async fn a_file_that_replies_do_not_wait_for_keeps_its_last_version_through_a_rename() {
    let mut cluster = Cluster::running(2, NEVER).await;
    let store = File::create(cluster.path(0, "store")).unwrap();
    for (word, at) in [(b"kept", 2 << 20), (b"kept", 0)] {
        store.write_all_at(word, at).unwrap();
        cluster.reply().await;
    }
    store.set_len(100 << 20).unwrap();
    fs::rename(cluster.path(0, "store"), cluster.path(0, "renamed")).unwrap();
    store.write_all_at(b"late", 1 << 20).unwrap();
    cluster.reply().await;

    cluster.crash(0).await;
    cluster.elect(1).await;
    let mut start = [0; 4];
    File::open(cluster.path(1, "renamed")).unwrap().read_exact_at(&mut start, 0).unwrap();
    assert_eq!(&start, b"kept");
}

#[tokio::test]
async fn a_write_in_the_middle_of_what_seemed_a_log_is_found_and_named() {
    let mut cluster = Cluster::running(2, NEVER).await;
    let mut log = open_log(&cluster, 2 << 20).await;
    log.write_all_at(b"in place", 1 << 20).and_then(|()| log.write_all(b"appended")).unwrap();
    cluster.reply().await;
    cluster.files(0).hand_over(cluster.term).await.unwrap();
    assert!(cluster.problem(0, "FileNotAwaited").await.contains("/data/log"));

    log.write_all_at(b"once more", 3 << 20).and_then(|()| log.write_all(b"appended")).unwrap();
    cluster.reply().await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    assert_eq!(tree(&cluster.path(1, "")), tree(&cluster.path(0, "")));
}

#[tokio::test]
async fn a_quiet_log_is_shown_without_being_read_in_one_go_unless_it_hides_a_write() {
    let cluster = Cluster::running(2, Duration::from_millis(500)).await;
    let mut log = open_log(&cluster, 3 << 20).await;
    cluster.converge(1).await;
    let read = cluster.metric(0, "read_bytes");
    for awaited in [true, false] {
        log.write_all(b"line\n").unwrap();
        if awaited {
            cluster.reply().await;
        }
        assert_eq!(cluster.get(0, "/v1/objects/data/log").await.status(), 200);
        cluster.converge(1).await;
    }
    assert!(cluster.metric(0, "read_bytes") - read < 1 << 20);

    log.write_all_at(b"in place", 5 << 20).and_then(|()| log.write_all(b"line\n")).unwrap();
    cluster.reply().await;
    cluster.converge(1).await;
    assert!(cluster.problem(0, "FileNotAwaited").await.contains("/data/log"));
}

#[tokio::test]
async fn a_paced_upload_stays_so_near_the_replicas_that_replies_cover_it() {
    let mut cluster = Cluster::running(2, NEVER).await;
    let (barrier, piece) = (cluster.files(0).barrier(), noise(1, 256 << 10));
    let mut upload = File::create(cluster.path(0, "upload")).unwrap();
    for _ in 0..100 {
        if let Some(turn) = barrier.pace(cluster.term, piece.len()) {
            turn.await.unwrap();
        }
        upload.write_all(&piece).unwrap();
    }
    let shipped = cluster.metric(0, "shipped_bytes");
    cluster.reply().await;
    assert!(cluster.metric(0, "shipped_bytes") - shipped < 3 << 20);

    cluster.crash(0).await;
    cluster.elect(1).await;
    assert_eq!(tree(&cluster.path(1, "")), tree(&cluster.path(0, "")));
}
