use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, path::PathBuf};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::timeout;
use understudy_core::{Instant, Term};
use understudy_log::testkit::{Group, eventually};
use understudy_log::{Condition, Deposed, Entry, Index, Lane, Machine, Refused, Source};

/// Long enough for something to happen that must not.
const A_WHILE: Duration = Duration::from_millis(150);

/// Remembers the first byte of every entry.
#[derive(Default)]
struct Tape {
    bytes: Mutex<Vec<u8>>,
    took_snapshot: AtomicBool,
    disk_full: AtomicBool,
}

impl Machine for Tape {
    fn apply(&self, entries: Vec<Entry>) -> BoxFuture<'_, ()> {
        self.bytes.lock().unwrap().extend(entries.iter().map(|entry| entry.data[0]));
        async {}.boxed()
    }

    fn save(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.disk_full.load(Relaxed) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        out.write_all(&self.bytes.lock().unwrap())
    }

    fn restore(&self, state: Option<&mut dyn Read>, _: Index, source: Source) -> io::Result<()> {
        self.took_snapshot.store(source == Source::Primary, Relaxed);
        let mut bytes = self.bytes.lock().unwrap();
        bytes.clear();
        state.map_or(Ok(0), |state| state.read_to_end(&mut bytes)).map(drop)
    }
}

impl Tape {
    async fn reads(&self, expected: &[u8]) {
        eventually("the tape is as expected", || *self.bytes.lock().unwrap() == expected).await;
    }
}

async fn boot(group: &mut Group, number: usize) -> Arc<Tape> {
    let tape = Arc::new(Tape::default());
    let machine: Arc<dyn Machine> = tape.clone();
    group.boot(number, async |_| vec![(Lane::Files, machine)]).await;
    tape
}

/// A group in sync under member 0.
async fn group(size: usize) -> (Group, Vec<Arc<Tape>>, Term) {
    let mut group = Group::new(size);
    let mut tapes = Vec::new();
    for number in 0..size {
        tapes.push(boot(&mut group, number).await);
    }
    let term = elect(&group, 0).await;
    group.in_sync(size).await;
    (group, tapes, term)
}

async fn elect(group: &Group, number: usize) -> Term {
    let term = group.elect(number);
    group.log(number).take_office(term).await.unwrap();
    term
}

async fn write(group: &Group, term: Term, bytes: &[u8], size: usize) -> Result<(), Deposed> {
    let log = group.log(group.primary().unwrap());
    for byte in bytes {
        log.append(term, Lane::Files, vec![*byte; size].into()).await.unwrap();
    }
    log.committed(term, log.last()).await
}

fn files(group: &Group, number: usize, extension: &str) -> Vec<PathBuf> {
    let list = |dir: PathBuf| fs::read_dir(dir).unwrap().map(|file| file.unwrap().path());
    let all = list(group.dir(number).join("log")).flat_map(list);
    all.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn problem(group: &Group, number: usize) -> Option<String> {
    group.log(number).problems().borrow().first().map(|problem| problem.reason.clone())
}

#[tokio::test]
async fn what_was_committed_outlives_a_failover_and_what_was_not_is_dropped() {
    let (group, tapes, term) = group(3).await;
    write(&group, term, b"ab", 1).await.unwrap();
    group.isolate(0);
    eventually("the followers have left", || group.seat(1).view.borrow().primary.is_none()).await;
    tokio::time::sleep(A_WHILE).await;
    let lost = group.log(0).append_now(term, Lane::Files, "x".into()).unwrap();

    let next = elect(&group, 2).await;
    write(&group, next, b"c", 1).await.unwrap();
    group.heal(0);
    assert_eq!(group.log(0).committed(term, lost).await, Err(Deposed));
    for tape in tapes {
        tape.reads(b"abc").await;
    }
    group.in_sync(3).await;
}

#[tokio::test]
async fn nothing_is_confirmed_without_the_mandate_or_with_too_few_in_sync() {
    let (mut group, _, term) = group(2).await;
    group.seat(0).mandate.set(term, Instant::ZERO);
    timeout(A_WHILE, write(&group, term, b"a", 1)).await.unwrap_err();
    group.seat(0).mandate.set(term, Instant::NEVER);
    write(&group, term, b"", 1).await.unwrap();

    group.settings.send_modify(|settings| settings.min_in_sync = 2);
    group.stop(1).await;
    timeout(A_WHILE, write(&group, term, b"b", 1)).await.unwrap_err();
    let term = elect(&group, 0).await;
    let tape = boot(&mut group, 1).await;
    write(&group, term, b"c", 1).await.unwrap();
    tape.reads(b"abc").await;
}

#[tokio::test]
async fn a_follower_that_lacks_content_holds_up_the_commit_until_it_is_dropped() {
    let (group, _, term) = group(2).await;
    group.settings.send_modify(|settings| settings.patience = Duration::from_secs(600));
    let lacks_from = Some(group.log(0).last() + 1);
    group.log(1).report(Lane::Files, Condition { lacks_from, ..Condition::default() });
    timeout(A_WHILE, write(&group, term, b"a", 1)).await.unwrap_err();

    group.settings.send_modify(|settings| settings.patience = A_WHILE);
    write(&group, term, b"b", 1).await.unwrap();
    assert_eq!(group.in_sync_members(), [0].into());
    group.log(1).report(Lane::Files, Condition::default());
    group.in_sync(2).await;
}

#[tokio::test]
async fn the_log_stays_bounded_and_a_member_far_behind_takes_a_snapshot() {
    let (mut group, _, term) = group(2).await;
    group.settings.send_modify(|settings| settings.compact_after_bytes = 1 << 20);
    group.stop(1).await;
    let bytes: Vec<u8> = (0..200).collect();
    write(&group, term, &bytes, 100_000).await.unwrap();
    eventually("the log is compacted", || files(&group, 0, "log").len() <= 2).await;

    let tape = boot(&mut group, 1).await;
    tape.reads(&bytes).await;
    assert!(tape.took_snapshot.load(Relaxed));
    group.in_sync(2).await;
    group.depose();
    boot(&mut group, 1).await;
    let tape = boot(&mut group, 0).await;
    elect(&group, 1).await;
    tape.reads(&bytes).await;
}

#[tokio::test]
async fn a_corrupt_member_is_impaired_until_it_has_recovered_from_the_primary() {
    for extension in ["log", "snapshot"] {
        let (mut group, tapes, term) = group(2).await;
        write(&group, term, b"ab", 1000).await.unwrap();
        tapes[1].reads(b"ab").await;
        group.settings.send_modify(|settings| settings.compact_after_bytes = 1000);
        eventually("it has a snapshot", || files(&group, 1, "snapshot").len() == 1).await;
        tokio::time::sleep(A_WHILE).await;
        write(&group, term, b"c", 1).await.unwrap();
        tapes[1].reads(b"abc").await;
        // Each batch carries the commit that preceded it to disk.
        write(&group, term, b"d", 1).await.unwrap();
        group.depose();
        group.stop(1).await;
        fs::write(&files(&group, 1, extension)[0], "rot").unwrap();

        let tape = boot(&mut group, 1).await;
        assert!(group.log(1).progress().borrow().impaired);
        assert_eq!(problem(&group, 1).as_deref(), Some("LogDamaged"));
        elect(&group, 0).await;
        tape.reads(b"abcd").await;
        group.in_sync(2).await;
        assert_eq!(problem(&group, 1), None);
        assert_eq!(files(&group, 1, "damaged").len(), 1);
    }
}

#[tokio::test]
async fn a_member_with_a_full_disk_leaves_the_in_sync_set_and_returns_when_mended() {
    let (group, tapes, term) = group(2).await;
    tapes[1].disk_full.store(true, Relaxed);
    group.settings.send_modify(|settings| settings.compact_after_bytes = 1000);
    write(&group, term, b"ab", 1000).await.unwrap();
    group.in_sync(1).await;
    assert_eq!(problem(&group, 1).as_deref(), Some("LogDiskFailing"));

    write(&group, term, b"c", 1).await.unwrap();
    tapes[1].disk_full.store(false, Relaxed);
    group.in_sync(2).await;
    tapes[1].reads(b"abc").await;
}

#[tokio::test]
async fn a_fuller_log_is_set_aside_after_a_promotion_by_force() {
    let (group, tapes, term) = group(2).await;
    write(&group, term, b"a", 1).await.unwrap();
    group.isolate(1);
    tokio::time::sleep(A_WHILE).await;
    write(&group, term, b"bc", 1).await.unwrap();
    group.isolate(0);
    group.heal(1);
    let term = elect(&group, 1).await;
    write(&group, term, b"z", 1).await.unwrap();

    group.heal(0);
    tapes[0].reads(b"az").await;
    assert_eq!(problem(&group, 0).as_deref(), Some("LogSetAside"));
    assert_eq!(files(&group, 0, "diverged").len(), 1);
}

#[tokio::test]
async fn handing_over_commits_everything_and_refuses_more_until_undone() {
    let (group, _, term) = group(2).await;
    let log = group.log(0);
    let append = || log.append_now(term, Lane::Files, "a".into());
    let index = append().unwrap();
    assert_eq!(log.hand_over(term).now_or_never(), None);
    append().unwrap();

    log.hand_over(term).await.unwrap();
    assert!(group.log(1).last() > index);
    assert_eq!(append(), Err(Refused::HandingOver));
    log.take_office(term).await.unwrap();
    write(&group, term, b"b", 1).await.unwrap();
}
