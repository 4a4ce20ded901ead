//! SQLite databases, under a writer that moves amounts between rows and never waits for a lock.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use rusqlite::Connection;

use crate::cluster::{BRIEF, Cluster, NEVER, eventually};

const WAL: &str = "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 30";

fn connect(path: &Path, pragmas: &str) -> Connection {
    let connection = Connection::open(path).unwrap();
    connection.busy_timeout(Duration::ZERO).unwrap();
    connection.execute_batch(&format!("PRAGMA synchronous = OFF; {pragmas}")).unwrap();
    connection
}

fn create(path: &Path, pragmas: &str, accounts: u32) -> Connection {
    let connection = connect(path, pragmas);
    let sql = format!(
        "BEGIN; CREATE TABLE accounts(id INTEGER PRIMARY KEY, amount, padding);
         CREATE INDEX by_amount ON accounts(amount); CREATE TABLE transfers(id INTEGER PRIMARY KEY);
         WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {accounts})
         INSERT INTO accounts SELECT i, 0, randomblob(1000) FROM n; COMMIT"
    );
    connection.execute_batch(&sql).unwrap();
    connection
}

fn transfer(connection: &Connection, number: u32) {
    let (from, to) = (number * 7 % 50 + 1, number * 13 % 50 + 1);
    let sql = format!(
        "BEGIN; UPDATE accounts SET amount = amount - {number} WHERE id = {from};
         UPDATE accounts SET amount = amount + {number} WHERE id = {to};
         INSERT INTO transfers VALUES (NULL); COMMIT"
    );
    connection.execute_batch(&sql).unwrap();
}

/// Checks that the state is one that was committed, and returns how many transfers it has.
fn audit(connection: &Connection) -> u32 {
    let sql = "SELECT (SELECT * FROM pragma_integrity_check), sum(amount), (SELECT count(*) FROM transfers) FROM accounts";
    let (verdict, sum, count): (String, i64, u32) =
        connection.query_row(sql, [], |row| row.try_into()).unwrap();
    assert_eq!((&*verdict, sum), ("ok", 0));
    count
}

/// Opens a replica's copy, once it has its tables.
async fn reader(path: &Path) -> Connection {
    eventually("the database arrives", || fs::metadata(path).is_ok_and(|it| it.len() > 20_000))
        .await;
    let connection = Connection::open(path).unwrap();
    connection.busy_timeout(Duration::from_secs(60)).unwrap();
    connection
}

#[tokio::test]
async fn acknowledged_commits_survive_in_every_journal_mode_however_the_app_connects() {
    let modes = [
        WAL,
        "PRAGMA page_size = 512; PRAGMA journal_mode = DELETE",
        "PRAGMA page_size = 65536; PRAGMA journal_mode = PERSIST",
        "PRAGMA journal_mode = MEMORY",
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL",
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = TRUNCATE",
    ];
    let mut cluster = Cluster::running(2, NEVER).await;
    let path =
        |cluster: &Cluster, member, kind, mode| cluster.path(member, format!("{kind}-{mode}"));
    let mut lasting = Vec::new();
    for (mode, pragmas) in modes.iter().enumerate() {
        create(&path(&cluster, 0, "brief", mode), pragmas, 50);
        lasting.push(create(&path(&cluster, 0, "lasting", mode), pragmas, 50));
    }
    for number in 1..=24 {
        for (mode, pragmas) in modes.iter().enumerate() {
            transfer(&connect(&path(&cluster, 0, "brief", mode), pragmas), number);
            transfer(&lasting[mode], number);
            let chore = match number {
                6 => "PRAGMA wal_checkpoint(TRUNCATE)",
                12 => "UPDATE accounts SET padding = NULL WHERE id > 20; VACUUM",
                _ => "",
            };
            lasting[mode].execute_batch(chore).unwrap();
        }
        cluster.reply().await;
    }
    cluster.crash(0).await;
    cluster.elect(1).await;
    for (kind, mode) in
        ["brief", "lasting"].into_iter().flat_map(|it| (0..modes.len()).map(move |mode| (it, mode)))
    {
        assert_eq!(
            audit(&connect(&path(&cluster, 1, kind, mode), "")),
            24,
            "{kind} {}",
            modes[mode]
        );
    }
    assert_eq!(cluster.metric(1, "fetched_bytes"), 0);
}

#[tokio::test]
async fn under_nonstop_writes_a_hot_reader_sees_new_commits_and_never_a_broken_one() {
    for pragmas in [WAL, "PRAGMA journal_mode = DELETE"] {
        let mut cluster = Cluster::new(2, NEVER);
        cluster.hot = true;
        let mut cluster = cluster.start(1).await;
        let app = create(&cluster.path(0, "app.db"), pragmas, 200);
        let (running, done) = (cluster.app.running.clone(), Arc::new(AtomicBool::new(false)));
        let stop = done.clone();
        let writer = std::thread::spawn(move || {
            for number in (1..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                let _running = futures::executor::block_on(running.lock());
                transfer(&app, number);
            }
            app
        });
        // It is filled while the writer runs, and crashes now and then.
        cluster.boot(1).await;
        let replica = reader(&cluster.path(1, "app.db")).await;
        for round in 0..4 {
            let seen = audit(&replica);
            eventually("a later commit shows", || audit(&replica) > seen).await;
            if round == 1 {
                cluster.boot(1).await;
            }
        }
        done.store(true, Ordering::Relaxed);
        let committed = audit(&writer.join().unwrap());
        eventually("the last commit shows", || audit(&replica) == committed).await;
        assert_eq!(cluster.set_aside(1), []);
    }
}

#[tokio::test]
async fn in_wal_mode_the_cost_follows_the_change_even_after_a_failover() {
    let mut cluster = Cluster::running(2, NEVER).await;
    let first = create(&cluster.path(0, "app.db"), WAL, 5000);
    transfer(&first, 1);
    cluster.reply().await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    // A change within one tick of the publication could not be told from it by its timestamp.
    tokio::time::sleep(BRIEF).await;
    let app = connect(&cluster.path(1, "app.db"), WAL);
    for number in 2..60 {
        transfer(&app, number);
        cluster.reply().await;
    }
    assert!(cluster.metric(1, "read_bytes") < 3 << 20, "{}", cluster.metric(1, "read_bytes"));
    assert!(fs::metadata(cluster.path(1, "app.db-wal")).unwrap().len() < 40 * 4120);
}

#[tokio::test]
async fn a_database_can_be_replaced_renamed_and_deleted_under_a_hot_reader() {
    let mut cluster = Cluster::new(2, BRIEF);
    cluster.hot = true;
    let cluster = cluster.start(2).await;
    transfer(&create(&cluster.path(0, "app.db"), WAL, 100), 1);
    let replica = reader(&cluster.path(1, "app.db")).await;
    eventually("the first shows", || audit(&replica) == 1).await;

    // The replacement comes from outside, and then from a name that the replica already shows.
    for (name, transfers) in [("../restored", 2), ("restored", 3)] {
        let restored = create(&cluster.path(0, name), WAL, 50);
        (1..=transfers).for_each(|number| transfer(&restored, number));
        drop(restored);
        if name == "restored" {
            let shown = reader(&cluster.path(1, name)).await;
            eventually("it shows by its own name", || audit(&shown) == transfers).await;
        }
        fs::rename(cluster.path(0, name), cluster.path(0, "app.db")).unwrap();
        eventually("the replacement shows", || audit(&replica) == transfers).await;
    }
    drop(replica);

    fs::rename(cluster.path(0, "app.db"), cluster.path(0, "moved.db")).unwrap();
    assert_eq!(audit(&reader(&cluster.path(1, "moved.db")).await), 3);
    fs::remove_file(cluster.path(0, "moved.db")).unwrap();
    cluster.converge(1).await;
}

#[tokio::test]
async fn replies_fail_while_a_database_cannot_be_read_in_a_committed_state() {
    let cluster = Cluster::running(2, NEVER).await;
    create(&cluster.path(0, "app.db"), "", 50);
    // A transaction with no journal, which never ends. The members share this process, so SQLite's
    // own kind of lock would not last.
    let file = fs::File::options().write(true).open(cluster.path(0, "app.db")).unwrap();
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    let lock = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(&file, FcntlArg::F_OFD_SETLK(&lock)).unwrap();
    let (stop, stopped) = std::sync::mpsc::channel();
    let writer = std::thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
            file.write_all_at(b"SQLite", 0).unwrap();
        }
    });
    // A busy machine may hold the writer still for so long that it seems to have finished.
    let (barrier, started) = (cluster.files(0).barrier(), std::time::Instant::now());
    let refusal = loop {
        assert!(started.elapsed().as_secs() < 60, "every reply was let through");
        if let Some(commit) = barrier.pending(cluster.term)
            && let Err(refusal) = commit.await
        {
            break refusal;
        }
        tokio::time::sleep(BRIEF).await;
    };
    assert!(refusal.to_string().contains("/data/app.db"));
    stop.send(()).unwrap();
    writer.join().unwrap();
    cluster.reply().await;
}

#[tokio::test]
async fn a_commit_counts_though_its_pages_were_written_long_before_its_journal_went() {
    let mut cluster = Cluster::running(2, NEVER).await;
    let path = |name| cluster.path(0, name);
    let app = create(&path("../app.db"), "PRAGMA cache_size = 1", 200);
    app.execute_batch("BEGIN; UPDATE accounts SET padding = zeroblob(1000)").unwrap();
    // This is how the files stand while the app waits for its last sync.
    fs::copy(path("../app.db-journal"), path("app.db-journal")).unwrap();
    app.execute_batch("COMMIT").unwrap();
    fs::rename(path("../app.db"), path("app.db")).unwrap();
    tokio::time::sleep(BRIEF * 2).await;
    cluster.reply().await;
    fs::remove_file(path("app.db-journal")).unwrap();
    cluster.reply().await;

    cluster.crash(0).await;
    cluster.elect(1).await;
    let sql = "SELECT count(*) FROM accounts WHERE padding = zeroblob(1000)";
    assert_eq!(
        connect(&cluster.path(1, "app.db"), "").query_row(sql, [], |row| row.get(0)),
        Ok(200)
    );
}

/// Or the transaction would wait for more, and so come to look committed.
#[tokio::test]
async fn an_upload_is_not_paced_while_a_transaction_without_a_journal_has_spilled() {
    let cluster = Cluster::running(2, NEVER).await;
    let pragmas = "PRAGMA journal_mode = MEMORY; PRAGMA cache_size = 5";
    let app = create(&cluster.path(0, "db"), pragmas, 50);
    cluster.reply().await;
    app.execute_batch("BEGIN; INSERT INTO accounts VALUES (NULL, 0, randomblob(500000))").unwrap();
    let barrier = cluster.files(0).barrier();
    let pace = || barrier.pace(cluster.term, 4 << 20);
    assert!(pace().is_none());
    if let Some(turn) = pace() {
        turn.await.unwrap();
    }
    assert!((0..3).all(|_| pace().is_none()));
}
