use std::time::Duration;

use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryFutureExt};
use http::{HeaderValue, Response};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{debug, info};
use understudy_core::{Instant, Member};
use understudy_peer::{Network, Service};

use super::watchdog::{PING_AFTER, PING_TIMEOUT, Watchdog};
use super::{FAILURE, JOB, LOAD, MAX_FRAME_BYTES, MAX_LINK_HEAD_BYTES, parse_failure};
use crate::balance::{REPORT_LIFE, Report, Tally, work_of};
use crate::message::{Body, BoxError, Duty, Failure, Reply, Request, counted, headers};
use crate::port::PortState;
use crate::transport::{Reads, SHARED_WINDOW, STREAM_WINDOW, Scope, Upstream, http2_failure};

/// A challenge sleeps in this many steps, so that a pause of our own is not taken for silence.
const CHALLENGE_STEPS: u32 = 5;

type Sender = http2::SendRequest<Body>;

/// The way to one other member, which connects when first used.
pub(crate) struct Link {
    pub member: Member,
    /// The work that this entry point has in flight there.
    pub sent: Tally,
    network: Network,
    watchdog: Watchdog,
    connection: Mutex<Option<Connection>>,
    heard: Mutex<Option<(Report, Instant)>>,
}

#[derive(Clone)]
struct Connection {
    /// `None` if it could not be made.
    sender: Shared<BoxFuture<'static, Option<Sender>>>,
    reads: Reads,
    scope: Scope,
}

impl Link {
    pub(super) fn new(member: Member, network: Network, watchdog: Watchdog) -> Self {
        Self {
            member,
            sent: Tally::default(),
            network,
            watchdog,
            connection: Mutex::default(),
            heard: Mutex::default(),
        }
    }

    /// The member's last report, unless it is too old to go by.
    pub(crate) fn report(&self, now: Instant) -> Option<Report> {
        self.heard.lock().filter(|(_, at)| now - *at < REPORT_LIFE).map(|(report, _)| report)
    }

    /// `give_up` ends only the wait for a connection, when nothing has been sent yet.
    pub(crate) async fn send(
        &self,
        port: &PortState,
        duty: Duty,
        mut request: Request,
        give_up: impl Future<Output = ()>,
    ) -> Result<Reply, Failure> {
        let work = self.sent.add(work_of(headers::content_length(request.headers())));
        let sender = tokio::select! {
            biased;
            sender = self.connection().sender => sender,
            () = give_up => return Err(Failure::Refused),
        };
        request.headers_mut().insert(JOB, port.jobs.of(duty));
        Ok(self.exchange(sender, request).await?.map(|body| counted(body, work)))
    }

    /// Whether the member would take a request as primary. It also brings a fresh report.
    pub(crate) async fn serves_as_primary(&self, port: &PortState) -> bool {
        self.probe(self.connection(), port.jobs.probe.clone()).await.is_ok()
    }

    pub(super) async fn refresh(&self) {
        let _ = self.probe(self.connection(), HeaderValue::from_static("probe")).await;
    }

    /// Fails every exchange with the member, unless it shows a sign of life within `grace`.
    ///
    /// A member that has handed over in good order may still have replies on their way.
    pub(super) async fn challenge(&self, grace: Duration) {
        let Some(connection) = self.connection.lock().clone() else { return };
        let before = connection.reads.get();
        let silence = async {
            for _ in 0..CHALLENGE_STEPS {
                sleep(grace / CHALLENGE_STEPS).await;
            }
        };
        tokio::select! {
            _ = self.probe(connection.clone(), HeaderValue::from_static("probe")) => {}
            () = silence => if connection.reads.get() == before {
                info!(member = %self.member.name, "ending the exchanges with a silent member");
                connection.scope.0.cancel();
            },
        }
    }

    pub(super) fn close(&self) {
        if let Some(connection) = self.connection.lock().take() {
            connection.scope.0.cancel();
        }
    }

    async fn probe(&self, connection: Connection, job: HeaderValue) -> Result<(), Failure> {
        let mut request = Request::default();
        request.headers_mut().insert(JOB, job);
        self.exchange(connection.sender.await, request).await.map(drop)
    }

    async fn exchange(
        &self,
        mut sender: Option<Sender>,
        request: Request,
    ) -> Result<Response<Incoming>, Failure> {
        let reply = match &mut sender {
            Some(it) => it.try_send_request(request).await.map_err(|it| http2_failure(&it)),
            None => Err(Failure::Unreachable),
        };
        // One client's broken upload says nothing of the member.
        if reply.is_err() && sender.is_none_or(|sender| sender.is_closed()) {
            *self.heard.lock() = None;
        }
        let mut reply = reply?;
        let report = reply.headers_mut().remove(LOAD);
        if let Some(report) = report.and_then(|report| Report::parse(report.to_str().ok()?)) {
            *self.heard.lock() = Some((report, Instant::now()));
        }
        if let Some(failure) = reply.headers().get(FAILURE) {
            return Err(parse_failure(failure));
        }
        *reply.version_mut() = http::Version::HTTP_11;
        Ok(reply)
    }

    fn connection(&self) -> Connection {
        let mut current = self.connection.lock();
        current.take_if(|connection| match connection.sender.clone().now_or_never() {
            Some(sender) => sender.is_none_or(|sender| sender.is_closed()),
            None => false,
        });
        current.get_or_insert_with(|| self.connect()).clone()
    }

    fn connect(&self) -> Connection {
        let (reads, scope) = (Reads::default(), Scope::default());
        let mut builder = http2::Builder::new(scope.clone());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(SHARED_WINDOW)
            .max_send_buf_size(STREAM_WINDOW as usize)
            .max_frame_size(MAX_FRAME_BYTES)
            .max_header_list_size(MAX_LINK_HEAD_BYTES)
            .max_local_error_reset_streams(None);
        let (network, ip) = (self.network.clone(), self.member.ip);
        let (heard, owner, watchdog) = (reads.clone(), scope.clone(), self.watchdog.clone());
        let connecting = async move {
            let stream = network.connect(ip, Service::TRAFFIC).await?;
            let io = TokioIo::new(Upstream::new(stream, heard.clone(), None));
            let (sender, driver) = builder.handshake(io).await?;
            owner.spawn(driver);
            // This outlives the driver, which ends at a GOAWAY while streams may go on.
            owner.clone().spawn(watchdog.silence(heard).map(move |()| owner.0.cancel()));
            Ok::<_, BoxError>(sender)
        };
        let connecting = connecting.inspect_err(move |error| debug!(%ip, %error, "no link"));
        let task = tokio::spawn(scope.0.clone().run_until_cancelled_owned(connecting));
        let sender = task.map(|joined| joined.ok()??.ok()).boxed().shared();
        Connection { sender, reads, scope }
    }
}
