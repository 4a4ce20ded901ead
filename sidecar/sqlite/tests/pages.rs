//! Real SQLite writes; a snapshot reads; a transaction keeps a copy.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::Connection;
use tempfile::TempDir;
use understudy_sqlite::{Continuity, Header, JOURNAL, Snapshot, Transaction, WAL};

const PAGE: usize = 4096;

struct Database {
    connection: Connection,
    path: PathBuf,
    dir: TempDir,
}

impl Database {
    fn new(pragmas: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let path = dir.path().join("app.db");
        let connection = Connection::open(&path).unwrap();
        connection.execute_batch(pragmas).unwrap();
        let database = Self { connection, path, dir };
        database.run("CREATE TABLE t(id INTEGER PRIMARY KEY, body); CREATE INDEX i ON t(body)");
        database
    }

    fn run(&self, sql: &str) {
        self.connection.execute_batch(sql).unwrap();
    }

    /// The keys are scattered, but the same in every run: they decide which pages of the index split.
    fn insert(&self, rows: usize) {
        self.run(&format!(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
             INSERT INTO t(body)
             SELECT printf('%08x%.692c', (i + (SELECT count(*) FROM t)) * 2654435761 % (1 << 32), 'x')
             FROM n"
        ));
    }

    fn companion(&self, suffix: &str) -> Option<File> {
        File::open(format!("{}{suffix}", self.path.display())).ok()
    }

    fn snapshot(&self) -> Snapshot {
        let main = File::open(&self.path).unwrap();
        let page_size = Header::read(&main).unwrap().unwrap().page_size;
        Snapshot::open(main, page_size, self.companion(WAL), self.companion(JOURNAL)).unwrap()
    }

    fn copy(&self, snapshot: &mut Snapshot) -> PathBuf {
        let mut bytes = vec![0; snapshot.size() as usize];
        snapshot.read(0, &mut bytes).unwrap();
        let path = self.dir.path().join("copy.db");
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Brings `copy` up to date, and returns how many pages that took.
    fn follow(&self, snapshot: &mut Snapshot, copy: &Path) -> Option<usize> {
        let mut changed = BTreeSet::new();
        if snapshot.refresh(self.companion(WAL), &mut changed).unwrap() == Continuity::Broken {
            return None;
        }
        let mut transaction = Transaction::begin(copy, Duration::ZERO).unwrap();
        for &page in &changed {
            let mut data = [0; PAGE];
            if snapshot.read(page, &mut data).unwrap() > 0 {
                transaction.write(page, &data).unwrap();
            }
        }
        transaction.commit(snapshot.size()).unwrap();
        Some(changed.len())
    }
}

fn contents(connection: &Connection) -> (i64, String) {
    let verdict: String =
        connection.query_row("PRAGMA integrity_check", [], |row| row.get(0)).unwrap();
    assert_eq!(verdict, "ok");
    let sql = "SELECT count(*), coalesce(group_concat(hex(substr(body, 1, 2))), '') FROM t";
    connection.query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?))).unwrap()
}

#[test]
fn the_linked_sqlite_is_free_of_the_wal_reset_bug() {
    assert!(rusqlite::version_number() >= 3_051_003);
}

#[test]
fn an_open_reader_of_the_copy_follows_commits_resets_and_vacuums() {
    for vacuum in ["NONE", "FULL"] {
        let app =
            Database::new(&format!("PRAGMA auto_vacuum = {vacuum}; PRAGMA journal_mode = WAL"));
        app.insert(500);
        let mut snapshot = app.snapshot();
        let copy = app.copy(&mut snapshot);
        let reader = Connection::open(&copy).unwrap();
        assert_eq!(contents(&reader), contents(&app.connection));

        // The first commit is in a generation that ends before it is read.
        app.insert(1);
        app.run("PRAGMA wal_checkpoint(RESTART)");
        app.insert(1);
        assert!(app.follow(&mut snapshot, &copy).unwrap() < 20);
        assert_eq!(contents(&reader), contents(&app.connection));

        for change in ["DELETE FROM t WHERE id % 3", "VACUUM", "ALTER TABLE t ADD extra"] {
            app.run(change);
            app.follow(&mut snapshot, &copy).unwrap();
            assert_eq!(contents(&reader), contents(&app.connection));
            assert_eq!(fs::metadata(&copy).unwrap().len(), snapshot.size());
        }
    }
}

#[test]
fn commits_that_were_checkpointed_unseen_break_continuity() {
    let reset = "PRAGMA wal_checkpoint(RESTART); INSERT INTO t(body) VALUES (1);";
    let ways = [
        "PRAGMA wal_checkpoint(TRUNCATE); INSERT INTO t(body) VALUES (1)".to_owned(),
        reset.repeat(2),
        format!("{reset} UPDATE t SET body = randomblob(700); UPDATE t SET body = randomblob(700)"),
        format!("PRAGMA journal_size_limit = 400000; {reset}"),
    ];
    for way in ways {
        let app = Database::new("PRAGMA journal_mode = WAL");
        app.insert(50);
        let mut snapshot = app.snapshot();
        let copy = app.copy(&mut snapshot);
        app.insert(500);
        app.run(&way);
        assert_eq!(app.follow(&mut snapshot, &copy), None, "{way}");
    }
}

#[test]
fn a_transaction_that_has_spilled_to_disk_is_left_out() {
    for mode in ["WAL", "DELETE", "TRUNCATE", "PERSIST", "DELETE; PRAGMA synchronous = OFF"] {
        let app = Database::new(&format!("PRAGMA cache_size = 5; PRAGMA journal_mode = {mode}"));
        app.insert(200);
        let committed = contents(&app.connection);
        app.run("BEGIN; UPDATE t SET body = randomblob(900)");
        app.insert(200);
        let copy = app.copy(&mut app.snapshot());
        assert_eq!(contents(&Connection::open(copy).unwrap()), committed, "{mode}");
    }
}

#[test]
fn half_a_copy_is_not_whole_and_other_files_are_not_databases() {
    let app = Database::new("");
    app.insert(100);
    assert!(app.snapshot().is_whole().unwrap());
    File::options().write(true).open(&app.path).unwrap().set_len(8 * PAGE as u64).unwrap();
    assert!(!app.snapshot().is_whole().unwrap());
    fs::write(&app.path, [7; PAGE]).unwrap();
    assert_eq!(Header::read(&File::open(&app.path).unwrap()).unwrap(), None);
}
