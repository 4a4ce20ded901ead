//! A worker with a fixed number of threads. `PUT /job` says how many, and for how long each
//! `GET /job` occupies one.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::{Query, State};
use axum::routing::get;
use tokio::sync::Semaphore;

#[derive(serde::Deserialize)]
struct Size {
    threads: usize,
    milliseconds: u64,
}

type Pool = Arc<OnceLock<(Semaphore, Duration)>>;

pub(crate) fn routes() -> Router {
    Router::new().route("/job", get(work).put(set_up)).with_state(Pool::default())
}

async fn set_up(State(pool): State<Pool>, Query(size): Query<Size>) {
    pool.get_or_init(|| (Semaphore::new(size.threads), Duration::from_millis(size.milliseconds)));
}

async fn work(State(pool): State<Pool>) {
    let (threads, job) = pool.get().expect("only a worker is given jobs");
    let _thread = threads.acquire().await;
    tokio::time::sleep(*job).await;
}
