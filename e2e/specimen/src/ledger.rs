//! Keeps ids under `/data`, in each of the ways in which ordinary apps keep what they are told.
//!
//! `POST /ledger/KIND` stores its body, and `GET` checks that store and lists it. `PUT` makes a
//! database larger by some MiB. No connection waits for a lock, so anything that took one would
//! make a write fail. `PUT /upload/NAME` streams its body to that file.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{bail, ensure};
use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, put};
use futures::TryStreamExt;
use rusqlite::Connection;

use crate::variable;

const DATA: &str = "/data";
/// Ends each file of the kind `rename`, to show that it is whole.
const END: &str = "end\n";

enum Store {
    Database(Connection),
    /// A database that is opened for each request.
    Reopened,
    Appended(File),
    /// Files that are each replaced by a new copy.
    Renamed,
}

type Stores = Arc<Mutex<HashMap<String, Store>>>;
type Reply = Result<String, (StatusCode, String)>;

pub(crate) fn routes() -> Router {
    Router::new()
        .route("/ledger/{kind}", get(list).post(add).put(grow))
        .route("/upload/{name}", put(upload))
        .with_state(Stores::default())
}

async fn add(State(stores): State<Stores>, Path(kind): Path<String>, id: String) -> Reply {
    with(&stores, kind, |store| store.add(&id).map(|()| variable("HOSTNAME")))
}

async fn grow(State(stores): State<Stores>, Path(kind): Path<String>, mebibytes: String) -> Reply {
    with(&stores, kind, |store| {
        let Store::Database(connection) = store else { bail!("it is not an open database") };
        connection.execute("CREATE TABLE IF NOT EXISTS padding(bytes)", [])?;
        let sql = "INSERT INTO padding VALUES (randomblob(? << 20))";
        Ok(connection.execute(sql, [mebibytes.parse::<u8>()?])?.to_string())
    })
}

async fn upload(Path(name): Path<String>, body: Body) -> Reply {
    let storing = async {
        let (mut file, mut pieces) = (File::create(path(&name))?, body.into_data_stream());
        while let Some(piece) = pieces.try_next().await? {
            file.write_all(&piece)?;
            tokio::task::yield_now().await;
        }
        anyhow::Ok(variable("HOSTNAME"))
    };
    storing.await.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))
}

async fn list(State(stores): State<Stores>, Path(kind): Path<String>) -> Reply {
    with(&stores, kind, Store::list)
}

fn with(
    stores: &Stores,
    kind: String,
    work: impl FnOnce(&mut Store) -> anyhow::Result<String>,
) -> Reply {
    let mut stores = stores.lock().expect("no request panics");
    let outcome = (|| {
        if !stores.contains_key(&kind) {
            stores.insert(kind.clone(), Store::open(&kind)?);
        }
        work(stores.get_mut(&kind).expect("it was just opened"))
    })();
    outcome.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{kind}: {error:#}")))
}

fn path(name: &str) -> PathBuf {
    PathBuf::from(DATA).join(name)
}

fn connect(name: &str, journal_mode: &str) -> rusqlite::Result<Connection> {
    let connection = Connection::open(path(name))?;
    connection.busy_timeout(Duration::ZERO)?;
    connection.execute_batch(&format!(
        "PRAGMA journal_mode = {journal_mode}; PRAGMA synchronous = FULL;
         CREATE TABLE IF NOT EXISTS entries(id TEXT UNIQUE)"
    ))?;
    Ok(connection)
}

impl Store {
    fn open(kind: &str) -> anyhow::Result<Self> {
        Ok(match kind {
            "wal" => Self::Database(connect("wal.db", "WAL")?),
            "rollback" => Self::Database(connect("rollback.db", "DELETE")?),
            "reopened" => Self::Reopened,
            "append" => {
                Self::Appended(File::options().append(true).create(true).open(path("log"))?)
            }
            "rename" => fs::create_dir_all(path("lists")).map(|()| Self::Renamed)?,
            _ => bail!("there is no such kind"),
        })
    }

    fn reopen() -> rusqlite::Result<Self> {
        connect("reopened.db", "WAL").map(Self::Database)
    }

    fn add(&mut self, id: &str) -> anyhow::Result<()> {
        match self {
            Self::Database(connection) => {
                connection.prepare_cached("INSERT INTO entries VALUES (?)")?.execute([id])?;
            }
            Self::Reopened => Self::reopen()?.add(id)?,
            // The line break comes first, to end whatever a crash has cut short.
            Self::Appended(log) => log.write_all(format!("\n{id}").as_bytes())?,
            Self::Renamed => {
                let list = path(&format!("lists/{}", understudy_core::digest(id.as_bytes()) % 64));
                let earlier = if list.exists() { fs::read_to_string(&list)? } else { END.into() };
                fs::write(path("draft"), format!("{id}\n{earlier}"))?;
                fs::rename(path("draft"), list)?;
            }
        }
        Ok(())
    }

    fn list(&mut self) -> anyhow::Result<String> {
        match self {
            Self::Database(connection) => {
                let sql = "SELECT (SELECT * FROM pragma_integrity_check),
                                  coalesce(group_concat(id, char(10)), '') FROM entries";
                let (verdict, ids): (String, String) =
                    connection.query_row(sql, [], |row| row.try_into())?;
                ensure!(verdict == "ok", "{verdict}");
                Ok(ids)
            }
            Self::Reopened => Self::reopen()?.list(),
            Self::Appended(_) => Ok(fs::read_to_string(path("log"))?),
            Self::Renamed => fs::read_dir(path("lists"))?.try_fold(String::new(), |all, entry| {
                let list = fs::read_to_string(entry?.path())?;
                let Some(ids) = list.strip_suffix(END) else { bail!("a list is not whole") };
                Ok(all + ids)
            }),
        }
    }
}
