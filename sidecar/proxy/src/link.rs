//! Traffic between members: one HTTP/2 connection each way, which all ports share.
//!
//! A request names its job in one header, and a reply says in another why there is no answer from
//! the app. Any change to these needs a new version of `Service::TRAFFIC`.

mod client;
mod peers;
mod server;
mod watchdog;

pub(crate) use client::Link;
use http::{HeaderName, HeaderValue};
pub(crate) use peers::{Links, others};
pub(crate) use server::accept;

use crate::StartError;
use crate::message::{Duty, Failure};
use crate::transport::MAX_HEAD_BYTES;

/// `primary`, `worker` or `probe`, a space, and the name of the port. A bare `probe` is refused,
/// and serves to fetch the load that the refusal carries.
const JOB: HeaderName = HeaderName::from_static("understudy-job");
const FAILURE: HeaderName = HeaderName::from_static("understudy-failure");
/// A [`Report`](crate::balance::Report).
const LOAD: HeaderName = HeaderName::from_static("understudy-load");

/// Well above what a client or the app may send, so that neither can break the shared connection.
const MAX_LINK_HEAD_BYTES: u32 = 4 * MAX_HEAD_BYTES;
const MAX_FRAME_BYTES: u32 = 64 * 1024;

/// The values of [`JOB`] for one port.
pub(crate) struct JobNames {
    primary: HeaderValue,
    worker: HeaderValue,
    /// Asks for the load, and whether a request for the primary would get through.
    probe: HeaderValue,
}

impl JobNames {
    pub(crate) fn new(port: &str) -> Result<Self, StartError> {
        let job = |kind| {
            let value = HeaderValue::try_from(format!("{kind} {port}"));
            value.map_err(|_| StartError::Name(port.into()))
        };
        Ok(Self { primary: job("primary")?, worker: job("worker")?, probe: job("probe")? })
    }

    fn of(&self, duty: Duty) -> HeaderValue {
        if duty == Duty::Primary { self.primary.clone() } else { self.worker.clone() }
    }
}

/// The duty, which a probe has none of, and the name of the port.
fn parse_job(job: &HeaderValue) -> Option<(Option<Duty>, &str)> {
    match job.to_str().ok()?.split_once(' ')? {
        ("primary", port) => Some((Some(Duty::Primary), port)),
        ("worker", port) => Some((Some(Duty::Worker), port)),
        (_, port) => Some((None, port)),
    }
}

fn failure_name(failure: Failure) -> HeaderValue {
    HeaderValue::from_static(match failure {
        Failure::Refused => "refused",
        Failure::Unreachable => "unreachable",
        Failure::Reset | Failure::Timeout => "reset",
    })
}

fn parse_failure(name: &HeaderValue) -> Failure {
    let unseen = [Failure::Refused, Failure::Unreachable];
    unseen.into_iter().find(|failure| failure_name(*failure) == name).unwrap_or(Failure::Reset)
}
