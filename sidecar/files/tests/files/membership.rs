//! Members that are new, stale, emptied or deposed.

use std::fs;
use std::time::Duration;

use crate::cluster::{BRIEF, Cluster, NEVER, eventually, noise, pairs, tree};

#[tokio::test]
async fn existing_data_is_adopted_and_what_differs_elsewhere_is_set_aside() {
    let mut cluster = Cluster::new(4, BRIEF);
    for member in [0, 1, 2] {
        cluster.write(member, "dir/same", noise(1, 200_000));
        cluster.write(member, "differs", if member == 2 { "theirs" } else { "ours" });
    }
    cluster.write(2, "extra", "only here");
    fs::create_dir(cluster.path(3, "empty")).unwrap();
    for member in 0..4 {
        cluster.boot(member).await;
    }
    let digests = [0, 1, 2, 3].map(|it| cluster.group.log(it).progress().borrow().holdings.files);
    assert!(
        digests[0] == digests[1]
            && digests[1] != digests[2]
            && digests[2].is_some()
            && digests[3].is_none()
    );

    cluster.elect(0).await;
    cluster.group.in_sync(4).await;
    for member in 1..4 {
        cluster.converge(member).await;
    }
    assert_eq!((cluster.set_aside(1), cluster.metric(1, "fetched_bytes")), (vec![], 0));
    assert_eq!(cluster.set_aside(2), pairs([("differs", "theirs"), ("extra", "only here")]));
    assert!(cluster.metric(2, "fetched_bytes") < 100);
}

#[tokio::test]
async fn a_new_member_is_in_sync_only_once_it_has_everything() {
    let mut cluster = Cluster::new(2, NEVER).start(1).await;
    for number in 0..300 {
        cluster.write(0, format!("{}/{number}", number % 7), noise(number, number as usize * 50));
    }
    cluster.write(0, "large", noise(0, 5 << 20));
    cluster.reply().await;
    cluster.boot(1).await;
    cluster.group.in_sync(2).await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    assert_eq!(tree(&cluster.path(1, "")), tree(&cluster.path(0, "")));
}

#[tokio::test]
async fn a_member_that_was_away_fetches_only_what_changed_and_sets_nothing_aside() {
    let mut cluster = Cluster::running(2, BRIEF).await;
    let mut content = noise(1, 6 << 20);
    cluster.write(0, "large", &content);
    cluster.write(0, "doomed", "x");
    cluster.converge(1).await;
    cluster.crash(1).await;
    content[..2 << 20].copy_from_slice(&noise(2, 2 << 20));
    cluster.write(0, "../large", &content);
    fs::rename(cluster.path(0, "../large"), cluster.path(0, "large")).unwrap();
    fs::remove_file(cluster.path(0, "doomed")).unwrap();
    // Enough for the log to drop the entries that the member has missed.
    for round in 0..24 {
        cluster.write(0, "churn", noise(round, 900_000));
        cluster.reply().await;
    }
    cluster.boot(1).await;
    cluster.converge(1).await;
    assert!((2 << 20..3 << 20).contains(&cluster.metric(1, "fetched_bytes")));
    assert_eq!(cluster.set_aside(1), []);
}

#[tokio::test]
async fn a_deposed_primary_sets_its_unshipped_changes_aside() {
    let mut cluster = Cluster::running(2, BRIEF).await;
    for name in ["edited", "deleted", "untouched"] {
        cluster.write(0, name, "confirmed");
    }
    cluster.reply().await;
    cluster.crash(0).await;
    cluster.write(0, "edited", "unconfirmed");
    cluster.write(0, "new/file", "unconfirmed");
    fs::remove_file(cluster.path(0, "deleted")).unwrap();
    cluster.elect(1).await;
    cluster.boot(0).await;
    cluster.converge(0).await;
    assert_eq!(cluster.read(0, "edited").unwrap(), "confirmed");
    assert_eq!(
        cluster.set_aside(0),
        pairs([("edited", "unconfirmed"), ("new/file", "unconfirmed")])
    );
    cluster.problem(0, "FilesSetAside").await;
}

#[tokio::test]
async fn local_edits_on_a_replica_are_set_aside_and_undone() {
    let cluster = Cluster::running(2, BRIEF).await;
    cluster.write(0, "dir/file", "the group's");
    cluster.write(0, "other", "the group's");
    cluster.converge(1).await;
    cluster.write(1, "dir/file", "local");
    cluster.write(1, "stray", "local");
    fs::remove_file(cluster.path(1, "other")).unwrap();
    cluster.converge(1).await;
    assert_eq!(cluster.set_aside(1), pairs([("dir/file", "local"), ("stray", "local")]));
}

#[tokio::test]
async fn a_forced_promotion_of_a_stale_member_sets_the_fuller_data_aside() {
    let mut cluster = Cluster::running(3, NEVER).await;
    cluster.write(0, "file", "old");
    cluster.reply().await;
    cluster.crash(2).await;
    cluster.write(0, "file", "acknowledged");
    cluster.reply().await;
    let last = cluster.group.log(0).last();
    cluster.group.log(1).applied(understudy_log::Lane::Files, last).await;
    cluster.files(1).checkpoint().await.unwrap();
    for member in [0, 1] {
        cluster.crash(member).await;
    }
    cluster.boot(2).await;
    cluster.elect(2).await;
    for member in [0, 1] {
        cluster.boot(member).await;
        eventually("it is set aside", || {
            cluster.set_aside(member) == pairs([("file", "acknowledged")])
        })
        .await;
    }
}

#[tokio::test]
async fn a_primary_whose_volume_was_emptied_cannot_lead_and_is_filled_again() {
    let mut cluster = Cluster::running(2, BRIEF).await;
    cluster.write(0, "file", "precious");
    cluster.converge(1).await;
    cluster.crash(0).await;
    fs::remove_dir_all(cluster.path(0, "")).unwrap();
    fs::create_dir(cluster.path(0, "")).unwrap();
    cluster.boot(0).await;
    cluster.try_elect(0).await.unwrap_err();
    cluster.elect(1).await;
    cluster.converge(0).await;
    assert_eq!(cluster.read(0, "file").unwrap(), "precious");
}

#[tokio::test]
async fn a_planned_move_ships_everything_and_leaves_both_in_sync() {
    let mut cluster = Cluster::running(2, NEVER).await;
    for (from, to) in [(0, 1), (1, 0)] {
        cluster.write(from, format!("last words of {from}"), noise(from as u64, 4 << 20));
        cluster.files(from).hand_over(cluster.term).await.unwrap();
        cluster.group.log(from).hand_over(cluster.term).await.unwrap();
        cluster.elect(to).await;
        assert_eq!(tree(&cluster.path(to, "")), tree(&cluster.path(from, "")));
        cluster.write(to, "probe", to.to_string());
        cluster.reply().await;
        assert_eq!(cluster.group.in_sync_members().len(), 2);
        assert_eq!((cluster.set_aside(from), cluster.metric(from, "fetched_bytes")), (vec![], 0));
    }
}

#[tokio::test]
async fn a_restart_reads_only_what_changed_while_the_sidecar_was_down() {
    let mut cluster = Cluster::running(2, Duration::from_millis(50)).await;
    cluster.write(0, "large", noise(1, 500_000));
    cluster.converge(1).await;
    for member in [0, 1] {
        cluster.files(member).checkpoint().await.unwrap();
        cluster.crash(member).await;
    }
    cluster.write(0, "meanwhile", "small");
    for member in [0, 1] {
        cluster.boot(member).await;
    }
    cluster.elect(0).await;
    cluster.converge(1).await;
    assert!(cluster.metric(0, "read_bytes") + cluster.metric(1, "read_bytes") < 100);
}

#[tokio::test]
async fn a_long_cut_counts_whole_or_not_at_all_wherever_its_primary_is_deposed() {
    let mut cluster = Cluster::running(2, NEVER).await;
    for (round, (from, to)) in [(0, 1), (1, 0)].into_iter().cycle().take(4).enumerate() {
        for number in 0..100 {
            cluster.write(from, format!("../new/{number}"), noise(number, 30_000));
        }
        let name = round.to_string();
        fs::rename(cluster.path(from, "../new"), cluster.path(from, &name)).unwrap();
        let (whole, first) = (tree(&cluster.path(from, &name)), cluster.group.log(to).last());
        let _reply = cluster.files(from).barrier().pending(cluster.term);
        eventually("some has arrived", || cluster.group.log(to).last() > first + 3 * round as u64)
            .await;
        cluster.elect(to).await;
        let found = tree(&cluster.path(to, &name));
        assert!(found.is_empty() || found == whole, "{} of 100 files", found.len());
        cluster.write(to, "probe", &name);
        cluster.reply().await;
        cluster.group.in_sync(2).await;
    }
}
