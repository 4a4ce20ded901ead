use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use axum::http::Request;
use understudy_files::report::Report;

use crate::cluster::{BRIEF, Cluster, NEVER, eventually};

#[tokio::test]
async fn an_object_is_served_by_any_member_once_its_delay_has_passed() {
    const DELAY: Duration = Duration::from_millis(200);
    let cluster = Cluster::running(2, DELAY).await;
    for (member, content) in [(0, "0123456789"), (1, "abcdefghij")] {
        let written = Instant::now();
        cluster.write(0, "a b/%", content);
        assert_eq!(cluster.get(member, "/v1/objects/data/a%20b/%25").await.body(), content);
        assert!(written.elapsed() >= DELAY);
    }

    let get = || Request::get("/v1/objects/data/a%20b/%25");
    let etag = cluster.call(0, get()).await.headers()["etag"].clone();
    assert_eq!(cluster.call(1, get().header("if-none-match", &etag)).await.status(), 304);
    let part = cluster.call(1, get().header("range", "bytes=2-4").header("if-range", &etag)).await;
    assert_eq!((part.status().as_u16(), &part.body()[..]), (206, &b"cde"[..]));
    assert_eq!(part.headers()["content-range"], "bytes 2-4/10");
    let stale = get().header("range", "bytes=2-4").header("if-range", "\"other\"");
    assert_eq!(cluster.call(1, stale).await.status(), 200);
    assert_eq!(cluster.call(1, get().header("range", "bytes=50-")).await.status(), 416);
}

#[tokio::test]
async fn a_database_is_served_with_what_its_wal_holds() {
    let cluster = Cluster::running(1, BRIEF).await;
    let app = rusqlite::Connection::open(cluster.path(0, "app.db")).unwrap();
    app.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 42").unwrap();
    cluster.write(0, "../copy.db", cluster.get(0, "/v1/objects/data/app.db").await.body());
    let copy = rusqlite::Connection::open(cluster.path(0, "../copy.db")).unwrap();
    assert_eq!(copy.query_row("SELECT * FROM t", [], |row| row.get(0)), Ok(42));
}

#[tokio::test]
async fn nothing_outside_the_replicated_paths_is_served_or_flushed() {
    let mut cluster = Cluster::new(2, BRIEF);
    cluster.exclude = vec!["*.log".into()];
    let cluster = cluster.start(2).await;
    cluster.write(0, "../outside/secret", "secret");
    cluster.write(0, "private.log", "secret");
    symlink("../outside", cluster.path(0, "directory")).unwrap();
    symlink("../outside/secret", cluster.path(0, "link")).unwrap();
    eventually("the links arrive", || cluster.path(1, "link").is_symlink()).await;
    let outside = [
        "outside/secret",
        "data/../outside/secret",
        "data/%2e%2e%2foutside/secret",
        "data/%00",
        "data/private.log",
        "data/.understudy/index",
    ];
    for path in
        outside.into_iter().chain(["data/directory/secret", "data/link", "data/absent", "data"])
    {
        for member in [0, 1] {
            assert_eq!(
                cluster.get(member, &format!("/v1/objects/{path}")).await.status(),
                404,
                "{path}"
            );
        }
    }
    for path in outside {
        assert_eq!(
            cluster.call(0, Request::post(format!("/v1/flush?path=/{path}"))).await.status(),
            404,
            "{path}"
        );
    }
}

#[tokio::test]
async fn a_flush_returns_when_the_replicas_have_the_file() {
    let mut cluster = Cluster::running(2, NEVER).await;
    cluster.write(0, "file", "flushed");
    assert_eq!(cluster.call(1, Request::post("/v1/flush")).await.status(), 409);
    assert_eq!(cluster.call(0, Request::post("/v1/flush?path=/data/file")).await.status(), 204);
    cluster.crash(0).await;
    cluster.elect(1).await;
    assert_eq!(cluster.read(1, "file").unwrap(), "flushed");
}

#[tokio::test]
async fn what_was_set_aside_can_be_listed_fetched_and_cleared() {
    let cluster = Cluster::running(2, BRIEF).await;
    cluster.write(1, "stray", "local");
    cluster.problem(1, "FilesSetAside").await;
    let report: Report = serde_json::from_slice(cluster.get(1, "/v1/files").await.body()).unwrap();
    assert_eq!(report.set_aside[0].paths, ["/data/stray"]);

    let archive = cluster.get(1, "/v1/files/aside").await.into_body();
    tar::Archive::new(&archive[..]).unpack(cluster.path(1, "../fetched")).unwrap();
    let fetched = format!("../fetched/{}/data/stray", report.set_aside[0].name);
    assert_eq!(cluster.read(1, &fetched).unwrap(), "local");

    assert_eq!(cluster.call(1, Request::delete("/v1/files/aside")).await.status(), 204);
    eventually("the problem ends", || cluster.files(1).problems().borrow().is_empty()).await;
    assert_eq!(cluster.set_aside(1), []);
}
