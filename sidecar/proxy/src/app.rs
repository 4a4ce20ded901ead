//! The side that faces this member's app: it admits a request or refuses it untouched.

mod dial;
mod fence;
mod http1;
mod opening;
mod pool;
mod tunnel;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fence::Fence;
use futures::future::join_all;
use http1::Answer;
use hyper::body::Body as _;
use opening::{Office, Opening};
use parking_lot::Mutex;
use tokio::sync::watch;
use understudy_core::{Barrier, Instant, Mandate, Term, View};

use crate::balance::{Load, Report, Tally, work_of};
use crate::message::{Duty, Failure, Reply, Request, Stream, headers};
use crate::port::PortState;
use crate::sockets::Sockets;
use crate::{Port, Protocol};

pub(crate) struct App {
    pub load: Load,
    ports: Vec<Port>,
    pod_ip: IpAddr,
    view: watch::Receiver<View>,
    mandate: Mandate,
    barrier: Option<Arc<dyn Barrier>>,
    sockets: Arc<Sockets>,
    openings: Mutex<Openings>,
}

#[derive(Default)]
struct Openings {
    primary: Option<Arc<Opening>>,
    worker: Option<Arc<Opening>>,
    /// These admit nothing, but may have requests in flight.
    retired: Vec<Arc<Opening>>,
}

impl Openings {
    fn retire(&mut self, duty: Duty) {
        let current = if duty == Duty::Primary { &mut self.primary } else { &mut self.worker };
        self.retired.extend(current.take().inspect(|opening| opening.retire()));
        self.retired.retain(|opening| !opening.close_if_idle());
    }
}

impl App {
    pub(crate) fn new(
        ports: Vec<Port>,
        view: watch::Receiver<View>,
        mandate: Mandate,
        barrier: Option<Arc<dyn Barrier>>,
        sockets: Arc<Sockets>,
    ) -> Self {
        let pod_ip = view.borrow().me.ip;
        Self {
            load: Load::default(),
            ports,
            pod_ip,
            view,
            mandate,
            barrier,
            sockets,
            openings: Mutex::default(),
        }
    }

    pub(crate) fn open(&self, term: Term) {
        self.end_terms_before(term);
        let office = Office { term, mandate: self.mandate.clone(), barrier: self.barrier.clone() };
        self.retire_as_worker();
        let mut openings = self.openings.lock();
        openings.retired.iter().for_each(|opening| opening.promote(&office));
        openings.primary.get_or_insert_with(|| self.opening(Some(office)));
    }

    /// Ends the streams that were opened to a worker, since its app is about to take writes.
    pub(crate) fn retire_as_worker(&self) {
        let mut openings = self.openings.lock();
        let next = openings.worker.as_ref().map(|_| self.opening(None));
        openings.retire(Duty::Worker);
        openings.worker = next;
    }

    pub(crate) fn set_worker_ready(&self, ready: bool) {
        let mut openings = self.openings.lock();
        if ready {
            openings.worker.get_or_insert_with(|| self.opening(None));
        } else {
            openings.retire(Duty::Worker);
        }
    }

    pub(crate) async fn drain(&self, limit: Duration) -> bool {
        let retired = {
            let mut openings = self.openings.lock();
            openings.retire(Duty::Primary);
            openings.retire(Duty::Worker);
            openings.retired.clone()
        };
        join_all(retired.iter().map(|opening| opening.drain(limit))).await.iter().all(|done| *done)
    }

    pub(crate) fn close(&self) {
        let Openings { primary, worker, retired } = std::mem::take(&mut *self.openings.lock());
        primary.iter().chain(&worker).chain(&retired).for_each(|opening| opening.close());
    }

    /// Fails what is left of the terms in which this member has been deposed.
    pub(crate) fn end_terms_before(&self, term: Term) {
        let is_over = |opening: &Arc<Opening>| opening.term().is_some_and(|own| own < term);
        let mut openings = self.openings.lock();
        let deposed = openings.primary.take_if(|opening| is_over(opening));
        let all = deposed.iter().chain(&openings.retired);
        all.filter(|opening| is_over(opening)).for_each(|opening| opening.close());
    }

    /// The load, as told to an entry point that has the work `its_own` in flight here.
    pub(crate) fn report(&self, its_own: u64, view: &View) -> Report {
        self.load.report(self.worker(view).is_some(), its_own, Instant::now())
    }

    /// Whether a request for the primary would get through now.
    pub(crate) fn serves_as_primary(&self, port: &PortState) -> bool {
        self.admit(Duty::Primary).is_ok_and(|opening| !opening.pools[port.index].is_down())
    }

    /// Passes `request` to the app. Its work is also counted in `origin`, if another member sent it.
    pub(crate) async fn serve(
        &self,
        port: &PortState,
        duty: Duty,
        mut request: Request,
        origin: Option<&Tally>,
    ) -> Result<Reply, Failure> {
        let opening = self.admit(duty)?;
        let work = work_of(headers::content_length(request.headers()));
        let mut ticket =
            opening.ticket(self.load.in_flight.add(work), origin.map(|it| it.add(work)));
        let patience = port.policy.load().timeouts.hold;
        let unanswered = (!request.body().is_end_stream()).then(|| Arc::new(()));
        if let Some(unanswered) = &unanswered {
            let fence = Fence::inbound(&opening, Arc::downgrade(unanswered), patience);
            request = request.map(|body| fence.around(body, None));
        }

        let pool = &opening.pools[port.index];
        let is_tcp = port.config.protocol == Protocol::Tcp;
        let (mut head, body, mut fence) = if is_tcp {
            let socket = Box::pin(pool.connect()).await?;
            let reads = socket.reads.clone();
            let body = tunnel::open(socket, Bytes::new(), request.into_body(), &opening);
            (Reply::default().into_parts().0, body, Fence::outbound(&opening, reads, patience))
        } else {
            let upgrading = headers::restore_upgrade(request.headers_mut());
            let inbound = upgrading.then(|| std::mem::take(request.body_mut()));
            let (answer, reads) = pool.send(request, &opening).await?;
            let reply = match answer {
                Answer::Reply(mut reply) => {
                    headers::strip_hop_by_hop(reply.headers_mut());
                    reply
                }
                Answer::Switch(switch) => {
                    let (reply, socket, first) = *switch;
                    let body =
                        tunnel::open(socket, first, inbound.ok_or(Failure::Reset)?, &opening);
                    tunnel::switched(reply, body)?
                }
            };
            let (head, body) = reply.into_parts();
            (head, body, Fence::outbound(&opening, reads, patience))
        };
        if !is_tcp && let Some(wait) = fence.check(0)? {
            wait.await?;
        }

        head.version = http::Version::HTTP_11;
        let stream = if is_tcp { Some(Stream::Plain) } else { Stream::of(&head.headers) };
        let body = match stream {
            Some(stream) => {
                opening.count_as_stream(&mut ticket);
                stream.end_on(&opening.retiring, fence.around(body, Some(ticket)))
            }
            None => fence.around(body, Some(ticket)),
        };
        Ok(Reply::from_parts(head, body))
    }

    fn admit(&self, duty: Duty) -> Result<Arc<Opening>, Failure> {
        let opening = match duty {
            Duty::Primary => self.openings.lock().primary.clone().filter(|it| it.may_act()),
            Duty::Worker => self.worker(&self.view.borrow()),
        };
        opening.ok_or(Failure::Refused)
    }

    fn worker(&self, view: &View) -> Option<Arc<Opening>> {
        let fit = !view.is_primary() && view.in_sync.contains(&view.me.id);
        self.openings.lock().worker.clone().filter(|_| fit)
    }

    fn opening(&self, office: Option<Office>) -> Arc<Opening> {
        Arc::new(Opening::new(office, &self.ports, self.pod_ip, &self.sockets))
    }
}
