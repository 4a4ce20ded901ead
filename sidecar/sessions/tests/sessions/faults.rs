use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;
use understudy_log::testkit::eventually;
use understudy_sessions::testkit::Workload;
use understudy_sessions::{CutOff, Sessions};
use understudy_store::{Caller, Command, Create, Expect, Op, Path, WatchKind};

use crate::group;

/// Writes `/a` a thousand times in each of `rounds` transactions.
async fn churn(sessions: &Sessions, rounds: usize, value: &str) {
    let ops = vec![Op::Put(Create::new("/a", value.to_owned()), Expect::Any); 1000];
    for _ in 0..rounds {
        sessions.execute(Command::Write(Caller::default(), ops.clone())).await.unwrap();
    }
}

#[tokio::test]
async fn writes_during_planned_moves_neither_fail_nor_repeat() {
    let group = group(3).await;
    let writers = (0..3).map(async |member| {
        for _ in 0..60 {
            group.client(member).call("PUT /v1/keys/queue/item?sequential", "").await.is(201);
        }
    });
    let moves = async {
        for member in (0..3).cycle().skip(1) {
            group.in_sync(3).await;
            group.switch_to(member).await;
            sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::select! {
        _ = join_all(writers) => {}
        () = moves => {}
    }
    group.promote(0).await;
    assert_eq!(group.sessions(0).store().key("/queue").unwrap().children.len(), 180);
}

#[tokio::test]
async fn with_no_primary_reads_are_stale_and_writes_are_refused() {
    let group = group(2).await;
    let client = group.client(1);
    client.call("PUT /v1/keys/a", "1").await.is(201);
    group.config.send_modify(|config| config.hold = Duration::from_millis(100));
    group.depose();

    let read = client.call("GET /v1/keys/a", "").await.is(200);
    assert_eq!((read.text.as_str(), read.header("understudy-stale")), ("1", Some("true")));
    let write = client.call("PUT /v1/keys/a", "2").await.is(503);
    assert_eq!(
        (write.header("retry-after"), &write.json()["error"]),
        (Some("1"), &"Unavailable".into())
    );
    group.promote(1).await;
    assert_eq!(client.call("GET /v1/keys/a", "").await.text, "1");
}

#[tokio::test]
async fn with_too_few_in_sync_no_member_confirms_a_write() {
    let mut group = group(3).await;
    group.settings.send_modify(|settings| settings.min_in_sync = 3);
    group.stop(2).await;
    eventually("the follower knows", || group.log(1).is_short()).await;
    group.config.send_modify(|config| config.hold = Duration::from_millis(100));
    for member in 0..2 {
        group.client(member).call("PUT /v1/keys/a", "").await.is(503);
    }
    group.config.send_modify(|config| config.hold = Duration::from_secs(30));
    group.boot(2).await;
    group.client(1).call("PUT /v1/keys/a", "").await.is(201);
}

#[tokio::test]
async fn a_slow_watcher_is_cut_off_and_a_new_member_catches_up_from_a_snapshot() {
    let mut group = group(2).await;
    group.settings.send_modify(|settings| settings.compact_after_bytes = 1 << 20);
    group.stop(1).await;
    let sessions = group.sessions(0).clone();
    let listener = sessions.listen(None);
    listener.watch(&sessions.store(), Path::new("/a").unwrap(), WatchKind::Lasting).unwrap();
    churn(&sessions, 20, &"x".repeat(500)).await;
    assert_eq!(listener.take(), Err(CutOff));
    eventually("the log is compacted", || group.log(0).disk_bytes() < 6 << 20).await;

    group.boot(1).await;
    eventually("the copies are equal", || *group.sessions(1).store() == *sessions.store()).await;
}

#[tokio::test]
async fn histories_under_crashes_and_partitions_are_linearizable() {
    let mut group = group(3).await;
    group.settings.send_modify(|settings| settings.compact_after_bytes = 10_000);
    let workload = Workload::start((0..3).map(|member| group.client(member)).collect()).await;
    for round in 0..6 {
        group.in_sync(3).await;
        let primary = group.primary().unwrap();
        let (victim, heir) = ((primary + round % 3 / 2) % 3, (primary + 2) % 3);
        if round % 2 == 0 {
            group.stop(victim).await
        } else {
            group.isolate(victim)
        }
        sleep(Duration::from_millis(50)).await;
        if victim == primary {
            group.elect(heir);
        }
        sleep(Duration::from_millis(100)).await;
        if round % 2 == 0 {
            group.boot(victim).await
        } else {
            group.heal(victim)
        }
        workload.advances().await;
    }
    workload.finish().await;
}
