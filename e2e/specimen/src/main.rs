//! An app for tests. Every copy appends to one shared record, which shows who ran when.
//!
//! `specimen` serves on port 8080. `specimen hook NAME` is a hook or a probe: it notes itself in
//! the record, and fails or hangs if the shared directory holds `fail-NAME` or `hang-NAME`, alone
//! or followed by `-POD`. The server's `/health` and its start obey `fail-health` and `fail-start`.

mod ledger;
mod pool;

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::ensure;
use axum::Router;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::routing::{get, post};
use understudy_core::Instant;

const SHARED: &str = "/shared";

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn is_told(to: &str, what: &str) -> bool {
    let paths =
        [format!("{SHARED}/{to}-{what}"), format!("{SHARED}/{to}-{what}-{}", variable("HOSTNAME"))];
    paths.iter().any(|path| std::path::Path::new(path).exists())
}

fn note(event: &str) {
    let micros = (Instant::now() - Instant::ZERO).as_micros();
    let line =
        format!("{micros} {} {} {event}\n", variable("HOSTNAME"), variable("UNDERSTUDY_TERM"));
    let record = File::options().append(true).open(format!("{SHARED}/record"));
    record
        .and_then(|mut record| record.write_all(line.as_bytes()))
        .expect("the record is writable");
}

#[derive(serde::Deserialize)]
struct Work {
    #[serde(default)]
    milliseconds: u64,
}

async fn write(Query(work): Query<Work>, id: String) -> String {
    note(&format!("write {id}"));
    if work.milliseconds > 0 {
        tokio::time::sleep(Duration::from_millis(work.milliseconds)).await;
    }
    variable("HOSTNAME")
}

async fn health() -> StatusCode {
    if is_told("fail", "health") { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    if let Some(hook) = std::env::args().nth(2) {
        note(&format!("{hook} {}", variable("UNDERSTUDY_PRIMARY")));
        if is_told("hang", &hook) {
            tokio::time::sleep(Duration::from_secs(3600)).await;
        }
        ensure!(!is_told("fail", &hook), "told to fail {hook}");
        return Ok(());
    }
    note("start");
    ensure!(!is_told("fail", "start"), "told to fail at the start");
    if variable("UNDERSTUDY_ROLE") == "primary" {
        std::thread::spawn(|| {
            loop {
                note("tick");
                std::thread::sleep(Duration::from_millis(5));
            }
        });
    }
    let routes = Router::new()
        .route("/", get(async || variable("HOSTNAME")))
        .route("/work", post(async || variable("HOSTNAME")))
        .route("/health", get(health))
        .route("/write", post(write))
        .merge(ledger::routes())
        .merge(pool::routes());
    let either_family: [std::net::SocketAddr; 2] = ["[::]:8080".parse()?, "0.0.0.0:8080".parse()?];
    Ok(axum::serve(tokio::net::TcpListener::bind(&either_family[..]).await?, routes).await?)
}
