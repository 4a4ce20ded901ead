//! The routes of the sidecar's local API.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{
    ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, ETAG, IF_NONE_MATCH, IF_RANGE,
    RANGE, RETRY_AFTER,
};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures::{StreamExt, stream};
use percent_encoding::percent_decode_str;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::io::{ReaderStream, SyncIoBridge};
use understudy_core::Instant;

use crate::blocks::SPAN_BYTES;
use crate::directory::Status;
use crate::objects::{Availability, Opened};
use crate::path::FilePath;
use crate::report::Report;
use crate::shared::{Shared, lock};
use crate::survey::Hint;
use crate::transfer::ask_primary;
use crate::{Error, aside, gate};

const OBJECTS: &str = "/v1/objects";
/// A replica that cannot reach its primary in this time answers from what it has.
const ASK_PATIENCE: Duration = Duration::from_secs(1);
/// A busy engine's last report is used after this long.
const REPORT_PATIENCE: Duration = Duration::from_millis(200);
/// How long a replica waits for a publication that the primary has announced.
const CATCH_UP: Duration = Duration::from_millis(10);

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    Router::new()
        .route("/v1/objects/{*path}", get(object))
        .route("/v1/flush", post(flush))
        .route("/v1/files", get(report))
        .route("/v1/files/aside", get(fetch_aside).delete(clear_aside))
        .with_state(shared)
}

struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = (self.0 == StatusCode::SERVICE_UNAVAILABLE).then_some([(RETRY_AFTER, "1")]);
        (self.0, retry, Json(serde_json::json!({ "error": self.1 }))).into_response()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

type Answer<T = Response> = Result<T, Refusal>;

fn decode(encoded: &str) -> FilePath {
    FilePath::new(&percent_decode_str(encoded).collect::<Vec<_>>())
}

fn not_replicated(path: &FilePath) -> Refusal {
    Refusal(StatusCode::NOT_FOUND, format!("{path} is not a file in the group's replicated paths"))
}

async fn object(State(shared): State<Arc<Shared>>, uri: Uri, headers: HeaderMap) -> Answer {
    let path = decode(&uri.path()[OBJECTS.len()..]);
    let delays = shared.tree.load().owner(&path).ok_or_else(|| not_replicated(&path))?.delays;
    let deadline = Instant::now() + delays.max + delays.retrieval;
    loop {
        let primary = timeout(ASK_PATIENCE, ask_primary(&shared, path.clone())).await;
        let theirs = primary.ok().and_then(|answer| answer.ok().flatten());
        let asked = path.clone();
        let (availability, opened) = shared
            .call(move |engine| {
                let availability = match (theirs, engine.availability(&asked)?) {
                    (Some(Availability::Ready(tag)), ours) if ours != Availability::Ready(tag) => {
                        Availability::Waiting(CATCH_UP)
                    }
                    (theirs, ours) => theirs.unwrap_or(ours),
                };
                let ready = matches!(availability, Availability::Ready(_));
                Ok((availability, if ready { engine.open_object(&asked) } else { Ok(None) }))
            })
            .await?;
        let wait = match (availability, opened?) {
            (Availability::Absent, _) => return Err(not_replicated(&path)),
            (_, Some(opened)) => return Ok(serve(opened, &headers)),
            (Availability::Waiting(wait), None) => wait.max(Duration::from_millis(1)),
            (Availability::Ready(_), None) => CATCH_UP,
        };
        if Instant::now() + wait > deadline {
            let message =
                format!("{path} is still being written; ask again once it has been left alone");
            return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, message));
        }
        sleep(wait).await;
    }
}

fn serve(opened: Opened, request: &HeaderMap) -> Response {
    let (size, etag) = (opened.status.size, format!("\"{:016x}\"", opened.tag));
    let header = |name| request.get(name).and_then(|value| value.to_str().ok());
    let mut known = header(IF_NONE_MATCH).into_iter().flat_map(|tags| tags.split(','));
    if known.any(|tag| [&*etag, "*"].contains(&tag.trim().trim_start_matches("W/"))) {
        return (StatusCode::NOT_MODIFIED, [(ETAG, etag)]).into_response();
    }
    // A range that is malformed, is one of several, or is of another version gets the whole file.
    let range = header(RANGE).filter(|_| header(IF_RANGE).is_none_or(|tag| tag == etag));
    let range = range.and_then(|range| http_range_header::parse_range_header(range).ok());
    let (status, bytes) = match range.filter(|it| it.len() == 1).map(|it| it.validate(size)) {
        None => (StatusCode::OK, 0..size),
        Some(Ok(ranges)) if size > 0 => {
            (StatusCode::PARTIAL_CONTENT, *ranges[0].start()..ranges[0].end() + 1)
        }
        Some(_) => {
            return (
                StatusCode::RANGE_NOT_SATISFIABLE,
                [(CONTENT_RANGE, format!("bytes */{size}"))],
            )
                .into_response();
        }
    };
    let partial = status == StatusCode::PARTIAL_CONTENT;
    let content_range = partial
        .then(|| [(CONTENT_RANGE, format!("bytes {}-{}/{size}", bytes.start, bytes.end - 1))]);
    let headers = [(ETAG, etag), (CONTENT_LENGTH, (bytes.end - bytes.start).to_string())];
    let fixed = [(ACCEPT_RANGES, "bytes"), (CONTENT_TYPE, "application/octet-stream")];
    (status, headers, fixed, content_range, body(opened, bytes)).into_response()
}

/// Breaks off if the app writes to the file, rather than deliver a mixture of two versions.
fn body(opened: Opened, bytes: Range<u64>) -> Body {
    let opened = Arc::new(opened);
    let chunks = bytes.clone().step_by(SPAN_BYTES).map(move |offset| (opened.clone(), offset));
    Body::from_stream(stream::iter(chunks).then(move |(opened, offset)| async move {
        spawn_blocking(move || {
            let mut chunk = vec![0; (bytes.end - offset).min(SPAN_BYTES as u64) as usize];
            opened.file.read_exact_at(&mut chunk, offset)?;
            let now = Status::of(&opened.file)?;
            let same =
                (now.size, now.meta.modified) == (opened.status.size, opened.status.meta.modified);
            if same { Ok(chunk) } else { Err(io::Error::other("the file has changed")) }
        })
        .await?
    }))
}

async fn flush(State(shared): State<Arc<Shared>>, uri: Uri) -> Answer<StatusCode> {
    let mut parameters = uri.query().into_iter().flat_map(|query| query.split('&'));
    let path =
        parameters.find_map(|it| it.strip_prefix("path=")).map(|it| decode(&it.replace('+', " ")));
    if let Some(path) = &path
        && shared.tree.load().containing(path).is_none_or(|root| root.excludes(path, false))
    {
        return Err(not_replicated(path));
    }
    let flushed = shared.call(move |engine| {
        let (primary, store) = engine.as_primary()?;
        // Stores through mmap have made no event.
        match &path {
            Some(path) => {
                store
                    .survey
                    .note(path.clone(), Hint { written: true, thorough: true, ..Hint::default() });
                store.survey.rescan(path.clone());
            }
            None => store.survey.rescan_all(&store.tree),
        }
        primary.recheck_open_files(store)?;
        Ok((primary.term(), primary.flush(store, &path.unwrap_or_default())?))
    });
    let (term, entry) = flushed.await.map_err(|error| match error {
        Error::Deposed => {
            Refusal(StatusCode::CONFLICT, "only the primary has changes to flush".into())
        }
        other => other.into(),
    })?;
    gate::confirm(&shared, term, entry).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn refresh_report(shared: &Shared) {
    let refresh = shared.call(|engine| {
        if let Ok((primary, store)) = engine.as_primary() {
            primary.absorb(store)?;
        }
        engine.report();
        Ok(())
    });
    let _ = timeout(REPORT_PATIENCE, refresh).await;
}

async fn report(State(shared): State<Arc<Shared>>) -> Answer<Json<Report>> {
    refresh_report(&shared).await;
    let (report, tree) = (lock(&shared.report).clone(), shared.tree.load_full());
    let set_aside = spawn_blocking(move || aside::list(&tree)).await.map_err(io::Error::from)??;
    Ok(Json(Report { set_aside, ..report }))
}

async fn fetch_aside(State(shared): State<Arc<Shared>>) -> Response {
    let (reader, writer) = tokio::io::duplex(SPAN_BYTES);
    let (tree, writer) = (shared.tree.load_full(), SyncIoBridge::new(writer));
    let archived = spawn_blocking(move || aside::archive(&tree, writer));
    // An archive that could not be finished must not end as if it had been.
    let end = stream::once(async { archived.await?.map(|()| bytes::Bytes::new()) });
    let body = Body::from_stream(ReaderStream::with_capacity(reader, SPAN_BYTES).chain(end));
    ([(CONTENT_TYPE, "application/x-tar")], body).into_response()
}

async fn clear_aside(State(shared): State<Arc<Shared>>) -> Answer<StatusCode> {
    let tree = shared.tree.load_full();
    spawn_blocking(move || aside::clear(&tree)).await.map_err(io::Error::from)??;
    refresh_report(&shared).await;
    Ok(StatusCode::NO_CONTENT)
}
