use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::select;
use http::HeaderValue;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tracing::debug;
use understudy_peer::{Listener, Stream};

use super::watchdog::{PING_AFTER, PING_TIMEOUT};
use super::{FAILURE, JOB, LOAD, MAX_FRAME_BYTES, MAX_LINK_HEAD_BYTES};
use super::{failure_name, parse_job};
use crate::balance::Tally;
use crate::message::{Failure, REPLAY_BYTES, Reply, boxed};
use crate::proxy::Shared;
use crate::seldom::seldom;
use crate::transport::{Reads, SHARED_WINDOW, STREAM_WINDOW, Scope, Upstream};

/// Serves the other members' entry points.
pub(crate) async fn accept(shared: Arc<Shared>, mut listener: Listener) {
    while let Some((stream, _)) = shared.stopping.run_until_cancelled(listener.accept()).await {
        let reads = Reads::default();
        let silence = seldom(shared.links.watchdog.clone().silence(reads.clone()));
        let serving = Box::pin(serve(shared.clone(), Upstream::new(stream, reads, None)));
        let serving = select(serving, silence).map(drop);
        shared.connections.spawn(shared.stopped.clone().run_until_cancelled_owned(serving));
    }
}

async fn serve(shared: Arc<Shared>, stream: Upstream<Stream>) {
    // Work for a member that is gone must end at once, even where nothing is being read or written.
    let scope = Scope::default();
    let _abandon = scope.0.clone().drop_guard();
    let origin = Arc::new(Tally::default());
    let service = service_fn(|request| answer(shared.clone(), origin.clone(), request));
    let connection = http2::Builder::new(scope)
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(REPLAY_BYTES)
        .initial_connection_window_size(SHARED_WINDOW)
        .max_send_buf_size(STREAM_WINDOW as usize)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_header_list_size(MAX_LINK_HEAD_BYTES)
        // The entry point limits its clients, and their cancellations are no attack on this link.
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(usize::MAX)
        .max_local_error_reset_streams(None)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = pin!(connection);
    if shared.stopping.run_until_cancelled(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        if let Err(error) = connection.await {
            debug!(%error, "a member's link did not close in good order");
        }
    }
}

async fn answer(
    shared: Arc<Shared>,
    origin: Arc<Tally>,
    mut request: http::Request<Incoming>,
) -> Result<Reply, Infallible> {
    let job = request.headers_mut().remove(JOB);
    let (duty, port) = job.as_ref().and_then(parse_job).unzip();
    let (duty, port) = (duty.flatten(), port.and_then(|name| shared.port(name)));
    let outcome = match (duty, port) {
        (Some(duty), Some(port)) => {
            shared.app.serve(port, duty, request.map(boxed), Some(&origin)).await
        }
        (None, Some(port)) if shared.app.serves_as_primary(port) => Ok(Reply::default()),
        _ => Err(Failure::Refused),
    };
    let mut reply = outcome.unwrap_or_else(|failure| {
        let mut reply = Reply::default();
        reply.headers_mut().insert(FAILURE, failure_name(failure));
        reply
    });
    if duty.is_none() || port.is_some_and(|port| port.policy.load().balances()) {
        let report = shared.app.report(origin.get(), &shared.view.borrow()).to_string();
        reply.headers_mut().extend(HeaderValue::try_from(report).map(|report| (LOAD, report)));
    }
    Ok(reply)
}
