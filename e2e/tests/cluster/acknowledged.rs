//! What the app has confirmed is on the next primary, however the last one ended.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;
use understudy_core::Instant;
use understudy_crds::status::FILES_CURRENT;
use understudy_e2e::ledger::{self, Confirmed, KINDS};
use understudy_e2e::{Fault, Load, Site, Specimen, Upload, millis, secs, until};

/// Strikes the primary with each fault under load, and returns how many confirmed writes are gone.
pub(crate) async fn writes_lost(site: &Site, group: &str, faults: &[Fault]) -> usize {
    let app = Specimen::stateful_set(site, 3).with_files().await.group(group).apply(site).await;
    let (mut confirmed, mut lost) = (Confirmed::default(), 0);
    for (round, fault) in faults.iter().enumerate() {
        let old = site.healthy("app", 3).await.remove(0);
        let (service, term) = (site.service("own").await, site.term("app").await);
        let load = ledger::load(service, secs(3));
        until("a write to be confirmed", async || {
            understudy_e2e::http::get(old.address(app.port), "/ledger/rename")
                .await
                .ok()
                .filter(|it| !it.is_empty())
        })
        .await;
        sleep(millis(500) + Duration::from_micros(rand::random_range(0..500_000))).await;
        let struck = Instant::now();
        let new_term = until("a new term", async || (site.term("app").await > term).then_some(()));
        fault.during(site, "app", &old, new_term).await;
        let outcome = load.stop().await;
        confirmed.add(&outcome);

        lost = 0;
        for kind in KINDS {
            let missing = confirmed.missing(service, kind).await;
            if missing > 0 {
                println!("{missing} are missing from {kind}");
            }
            lost += missing;
        }
        let before = outcome.confirmed.iter().filter(|it| it.0 < struck).count();
        let all = KINDS.map(|kind| confirmed.count(kind));
        println!(
            "{round}: {fault:?} of {} after {before} writes; of {all:?}, {lost} lost",
            old.name
        );
        if lost > 0 {
            break;
        }
    }
    assert!(KINDS.iter().all(|kind| confirmed.count(kind) > 0), "some kind was never written");
    lost
}

#[tokio::test]
async fn no_confirmed_write_is_lost_to_a_partition_a_killed_sidecar_or_a_move() {
    let site = Site::shared("confirmed").await;
    let faults = [Fault::Isolation, Fault::KilledSidecar, Fault::Switchover];
    assert_eq!(writes_lost(&site, "{}", &faults).await, 0);
}

#[tokio::test]
async fn with_local_acknowledgement_the_same_partition_loses_writes() {
    let site = Site::shared("local").await;
    assert!(writes_lost(&site, "acknowledge: Local", &[Fault::Isolation]).await > 0);
}

#[tokio::test]
async fn an_upload_keeps_in_step_with_the_replicas_and_a_file_that_races_ahead_is_named() {
    const MEBIBYTES: usize = 96;
    let site = Site::shared("upload").await;
    let app = Specimen::stateful_set(&site, 2).with_files().await.apply(&site).await;
    let members = site.healthy("app", 2).await;
    let (old, entry) = (&members[0], members[1].address(app.port));
    let (load, piece) = (Load::start(entry, &["/ledger/wal"], secs(30)), vec![7; 1 << 20]);

    let sending = spawn_blocking({
        let piece = piece.clone();
        move || {
            let mut upload = Upload::start(entry, "upload");
            (0..MEBIBYTES).for_each(|_| upload.send(&piece));
            upload.finish();
        }
    });
    let path = old.data("upload");
    while !sending.is_finished() {
        let written = fs::metadata(&path).map_or(0, |it| it.len()) as f64;
        let ahead = written - old.metric("files_shipped_bytes_total").await.unwrap();
        assert!(ahead < f64::from(16 << 20), "the upload is {ahead} bytes ahead");
        sleep(millis(20)).await;
    }
    sending.await.unwrap();
    assert_eq!(load.stop().await.failures, []);
    Fault::Isolation.during(&site, "app", old, site.successor("app", old)).await;
    let new = site.healthy("app", 2).await.remove(0);
    assert!(fs::read(new.data("upload")).unwrap() == piece.repeat(MEBIBYTES));

    let load = Load::start(new.address(app.port), &["/ledger/wal"], secs(30));
    new.write("torrent", "");
    let mut torrent = File::options().append(true).open(new.data("torrent")).unwrap();
    for _ in 0..2 * MEBIBYTES {
        torrent.write_all(&piece).unwrap();
        sleep(millis(10)).await;
    }
    until("the status to name the file", async || {
        let status = site.status("app").await?;
        status.condition(FILES_CURRENT)?.message.contains("/data/torrent").then_some(())
    })
    .await;
    load.stop().await;
}
