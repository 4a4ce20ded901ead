//! Every kind of change reaches the replica, at the cost of what changed.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, symlink};
use std::time::{Duration, SystemTime};

use crate::cluster::{BRIEF, Cluster, eventually, noise};

#[tokio::test]
async fn every_kind_of_file_and_name_arrives() {
    let cluster = Cluster::running(2, BRIEF).await;
    let path = |name: &str| cluster.path(0, name);
    cluster.write(0, "a/b/c/deep", "deep");
    cluster.write(0, "empty", "");
    cluster.write(0, "empty-journal", "not a database's");
    for name in [&b"line\nbreak \xff\xfe *?\\"[..], &[b'n'; 255], b"...", b"-rf"] {
        cluster.write(0, OsStr::from_bytes(name), name);
    }
    fs::create_dir(path("hollow")).unwrap();
    symlink("/etc/nowhere", path("dangling")).unwrap();
    fs::hard_link(path("a/b/c/deep"), path("link")).unwrap();
    let sparse = File::create(path("sparse")).unwrap();
    sparse.write_all_at(b"middle", 4 << 20).unwrap();
    sparse.set_len(8 << 20).unwrap();
    sparse.set_modified(SystemTime::UNIX_EPOCH + Duration::new(1_000_000, 7)).unwrap();
    let _ = chown(path("empty"), Some(1234), Some(5678));
    fs::set_permissions(path("empty"), Permissions::from_mode(0o4511)).unwrap();
    fs::set_permissions(path("a/b"), Permissions::from_mode(0o750)).unwrap();
    cluster.converge(1).await;
    assert!(fs::metadata(cluster.path(1, "sparse")).unwrap().blocks() < 64);

    cluster.write(0, "link", "through the other name");
    sparse.set_len(3).unwrap();
    fs::remove_dir(path("hollow")).unwrap();
    cluster.write(0, "hollow", "now a file");
    fs::remove_file(path("empty")).unwrap();
    cluster.write(0, "empty/inside", "now a directory");
    cluster.converge(1).await;
    fs::remove_dir_all(path("a")).unwrap();
    cluster.converge(1).await;
    assert_eq!(cluster.set_aside(1), []);
}

#[tokio::test]
async fn renames_resend_nothing_and_edits_only_their_blocks() {
    let cluster = Cluster::running(2, BRIEF).await;
    let path = |name: &str| cluster.path(0, name);
    let mut content = noise(1, 3 << 20);
    cluster.write(0, "one/large", &content);
    cluster.write(0, "other", noise(2, 100_000));
    cluster.converge(1).await;
    let sent = || cluster.metric(0, "shipped_bytes") + cluster.metric(1, "fetched_bytes");
    let before = sent();

    for (from, to) in
        [("one", "two"), ("other", "swap"), ("two/large", "other"), ("swap", "two/large")]
    {
        fs::rename(path(from), path(to)).unwrap();
    }
    cluster.converge(1).await;
    assert_eq!(sent(), before);

    File::options()
        .write(true)
        .open(path("other"))
        .unwrap()
        .write_all_at(b"edit", 1 << 20)
        .unwrap();
    cluster.converge(1).await;
    assert!((4096..5000).contains(&(sent() - before)));

    // As editors save: a new file, nearly the same, renamed over the old.
    content[7] ^= 1;
    fs::write(path("../saved"), &content).unwrap();
    fs::rename(path("../saved"), path("other")).unwrap();
    cluster.converge(1).await;
    assert!(sent() - before < 15_000);
}

#[tokio::test]
async fn a_delete_does_not_pass_through_a_new_symlink() {
    let cluster = Cluster::running(2, BRIEF).await;
    cluster.write(0, "a/file", "original");
    cluster.write(0, "b/a/file", "copy");
    cluster.converge(1).await;
    fs::remove_dir_all(cluster.path(0, "b/a")).unwrap();
    symlink("../a", cluster.path(0, "b/a")).unwrap();
    cluster.converge(1).await;
    assert_eq!(cluster.read(1, "a/file").unwrap(), "original");

    // Nor does a write, through one that somebody has put on the replica.
    cluster.write(1, "../outside/file", "not ours");
    fs::remove_dir_all(cluster.path(1, "a")).unwrap();
    symlink("../outside", cluster.path(1, "a")).unwrap();
    cluster.write(0, "a/file", "changed");
    cluster.converge(1).await;
    assert_eq!(cluster.read(1, "../outside/file").unwrap(), "not ours");
}

#[tokio::test]
async fn excluded_files_stay_where_they_are_and_a_path_can_be_added() {
    let mut cluster = Cluster::new(2, BRIEF);
    cluster.exclude = vec!["*.log".into(), "/cache/".into(), "!keep.log".into()];
    let cluster = cluster.start(2).await;
    cluster.write(1, "own.log", "the replica's");
    for name in ["a.log", "cache/b", "more/cache/c", "keep.log"] {
        cluster.write(0, name, name);
    }
    let has = |name| cluster.read(1, name).is_some();
    eventually("the rest arrives", || has("keep.log") && has("more/cache/c")).await;
    assert!(!has("a.log") && !has("cache/b") && has("own.log"));

    cluster.reconfigure(|config| {
        let mut cache = config.paths[0].clone();
        (cache.path, cache.inside) = ("/cache".into(), "cache".into());
        config.paths.push(cache);
    });
    eventually("the new path arrives", || has("cache/b")).await;
}

#[tokio::test]
async fn directories_that_cannot_be_watched_are_scanned_and_reported() {
    let mut cluster = Cluster::new(2, BRIEF);
    cluster.max_watches = 2;
    let mut cluster = cluster.start(2).await;
    cluster.write(0, "a/b/c/file", "first");
    cluster.converge(1).await;
    assert!(cluster.problem(0, "FilesUnwatched").await.contains("/data/a/b/c"));
    cluster.write(0, "a/b/c/file", "second");
    cluster.converge(1).await;

    cluster.write(0, "a/b/c/file", "acknowledged");
    cluster.reply().await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    assert_eq!(cluster.read(1, "a/b/c/file").unwrap(), "acknowledged");
}

#[tokio::test]
async fn a_change_whose_event_was_lost_to_an_overflow_is_acknowledged_only_once_it_is_safe() {
    let mut cluster = Cluster::running(2, crate::cluster::NEVER).await;
    cluster.write(0, "deep/file", "old");
    cluster.reply().await;
    // With no primary, nobody takes this member's events.
    cluster.group.depose();
    let term = cluster.term;
    eventually("it has stepped down", || cluster.files(0).barrier().pending(term).is_some()).await;
    let limit: u64 = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    let files = ["x", "y"].map(|name| File::create(cluster.path(0, name)).unwrap());
    (0..limit + 1000).for_each(|count| files[count as usize % 2].write_all_at(b".", 0).unwrap());
    cluster.write(0, "deep/file", "new");

    cluster.elect(0).await;
    cluster.reply().await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    assert_eq!(cluster.read(1, "deep/file").unwrap(), "new");
}
