//! A replica shows a file only after its delay, and only whole.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use tokio::time::sleep;

use crate::cluster::{BRIEF, Cluster, NEVER, eventually};

#[tokio::test]
async fn a_file_is_not_shown_while_it_is_written_whatever_its_mtime_and_though_it_is_shipped() {
    const DELAY: Duration = Duration::from_millis(700);
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    let cluster = Cluster::running(2, DELAY).await;
    let times = [("past", SystemTime::now() - YEAR), ("future", SystemTime::now() + YEAR)];
    let files =
        times.map(|(name, time)| (name, time, File::create(cluster.path(0, name)).unwrap()));
    let (mut written, mut unhurried) = (Instant::now(), true);
    for piece in 0..12 {
        let starting = Instant::now();
        for (name, time, file) in &files {
            let shown = cluster.path(1, name).exists();
            // On a busy machine, a pause may have been long enough for the file to be due.
            unhurried &= written.elapsed() < DELAY;
            assert!(!(shown && unhurried), "{name} was shown after {piece} pieces");
            file.set_len(12).and_then(|()| file.write_all_at(b"x", piece)).unwrap();
            file.set_modified(*time).unwrap();
        }
        unhurried &= written.elapsed() < DELAY;
        written = starting;
        cluster.reply().await;
        sleep(DELAY / 8).await;
    }
    eventually("it is shown", || cluster.read(1, "future").is_some_and(|it| it == "x".repeat(12)))
        .await;
    assert!(written.elapsed() >= DELAY);
    cluster.converge(1).await;
}

#[tokio::test]
async fn a_file_that_never_goes_quiet_is_shipped_anyway_and_published_at_promotion() {
    let mut cluster = Cluster::new(2, Duration::from_millis(500));
    cluster.delays.max = Duration::from_millis(700);
    let mut cluster = cluster.start(2).await;
    let mut log = File::create(cluster.path(0, "busy")).unwrap();
    eventually("some of it is shipped", || {
        log.write_all(b"line\n").unwrap();
        cluster.metric(0, "shipped_bytes") > 1000
    })
    .await;
    eventually("the replica has that", || {
        log.write_all(b"line\n").unwrap();
        std::fs::read_dir(cluster.path(1, ".understudy/staged")).unwrap().count() > 0
            || cluster.path(1, "busy").exists()
    })
    .await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    let promoted = cluster.read(1, "busy").unwrap();
    assert!(!promoted.is_empty() && cluster.read(0, "busy").unwrap().starts_with(&promoted));
}

#[tokio::test]
async fn a_file_that_is_left_alone_is_not_read_before_it_is_due() {
    let cluster = Cluster::running(2, NEVER).await;
    cluster.write(0, "file", "content");
    let report: understudy_files::report::Report =
        serde_json::from_slice(cluster.get(0, "/v1/files").await.body()).unwrap();
    assert_eq!(
        (&*report.waiting[0].path, report.waiting[0].shipped, report.unshipped),
        ("/data/file", false, 1)
    );
    sleep(Duration::from_millis(100)).await;
    assert_eq!(cluster.metric(0, "read_bytes"), 0);
}

#[tokio::test]
async fn a_hot_replicas_app_hears_of_new_files() {
    let mut cluster = Cluster::new(2, BRIEF);
    cluster.hot = true;
    let cluster = cluster.start(2).await;
    assert_eq!(cluster.app.notices.load(Ordering::Relaxed), 0);
    cluster.write(0, "settings", "new");
    eventually("the hook has run", || cluster.app.notices.load(Ordering::Relaxed) > 0).await;
    assert_eq!(cluster.read(1, "settings").unwrap(), "new");
}
