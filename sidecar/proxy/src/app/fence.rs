use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::time::{sleep, timeout};
use tracing::debug;
use understudy_core::Commit;

use super::opening::{Opening, Ticket};
use crate::message::{Body, BoxError, Failure, Piece};
use crate::transport::Reads;

/// A mandate announces nothing, so one that has lapsed is looked at this often.
const MANDATE_POLL: Duration = Duration::from_millis(5);

/// What a request's body has beyond this is an upload, and goes at the barrier's pace.
const UPLOAD_FROM: usize = 1 << 20;

type Wait = BoxFuture<'static, Result<(), Failure>>;

/// Lets bytes pass to or from the app only while this member may act, and lets the app's bytes
/// out only once the changes made before them are committed.
pub(super) struct Fence {
    opening: Arc<Opening>,
    flow: Flow,
    /// How long a lapsed mandate is waited for.
    patience: Duration,
}

enum Flow {
    /// A body that goes on after the reply's head is a conversation, not an upload.
    In { unanswered: Weak<()>, bytes: usize },
    /// The reads of the app's connection, and how many the barrier has been asked about.
    Out { reads: Reads, asked: u64 },
}

impl Fence {
    /// The body is paced for as long as `unanswered` lives.
    pub(super) fn inbound(
        opening: &Arc<Opening>,
        unanswered: Weak<()>,
        patience: Duration,
    ) -> Self {
        Self { opening: opening.clone(), flow: Flow::In { unanswered, bytes: 0 }, patience }
    }

    pub(super) fn outbound(opening: &Arc<Opening>, reads: Reads, patience: Duration) -> Self {
        Self { opening: opening.clone(), flow: Flow::Out { reads, asked: 0 }, patience }
    }

    /// What must be waited for before anything that has been read so far may pass, the last
    /// `length` bytes among it.
    pub(super) fn check(&mut self, length: usize) -> Result<Option<Wait>, Failure> {
        if self.opening.is_closed() {
            return Err(Failure::Reset);
        }
        let commit = match &mut self.flow {
            Flow::In { unanswered, bytes } => {
                *bytes = bytes.saturating_add(length);
                let uploading = length > 0 && *bytes > UPLOAD_FROM && unanswered.strong_count() > 0;
                if uploading { self.opening.pace(length) } else { None }
            }
            // A head and a body that came in one read wait for one commit, not for two in a row.
            Flow::Out { reads, asked } => {
                let count = reads.get();
                let unasked = std::mem::replace(asked, count) != count;
                if unasked { self.opening.pending_commit() } else { None }
            }
        };
        if commit.is_none() && self.opening.may_act() {
            return Ok(None);
        }
        Ok(Some(clear(self.opening.clone(), commit, self.patience).boxed()))
    }

    /// Checks every piece of `body` and its end, and keeps `ticket` for as long.
    pub(super) fn around(self, body: Body, ticket: Option<Ticket>) -> Body {
        Fenced { body, fence: self, waiting: None, _ticket: ticket }.boxed_unsync()
    }
}

async fn clear(
    opening: Arc<Opening>,
    commit: Option<Commit>,
    patience: Duration,
) -> Result<(), Failure> {
    let cleared = async {
        if let Some(commit) = commit {
            commit.await.inspect_err(|error| debug!(%error, "a reply was withheld")).ok()?;
        }
        let mandate = async {
            while !opening.may_act() {
                sleep(MANDATE_POLL).await;
            }
        };
        timeout(patience, mandate).await.ok()
    };
    opening.scope.0.run_until_cancelled(cleared).await.flatten().ok_or(Failure::Reset)
}

struct Fenced {
    body: Body,
    fence: Fence,
    waiting: Option<Box<(Wait, Piece)>>,
    _ticket: Option<Ticket>,
}

impl hyper::body::Body for Fenced {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Piece> {
        let this = self.get_mut();
        loop {
            if let Some((wait, piece)) = this.waiting.as_deref_mut() {
                let outcome = ready!(wait.poll_unpin(cx));
                let piece = outcome.map_or_else(|error| Some(Err(error.into())), |()| piece.take());
                this.waiting = None;
                return Poll::Ready(piece);
            }
            let piece = ready!(Pin::new(&mut this.body).poll_frame(cx)?);
            let length = piece.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
            let piece = piece.map(Ok);
            match this.fence.check(length)? {
                Some(wait) => this.waiting = Some(Box::new((wait, piece))),
                None => return Poll::Ready(piece),
            }
        }
    }

    /// The end of a body of unknown length can come in a read of its own, which must be checked.
    fn is_end_stream(&self) -> bool {
        let checked =
            !matches!(&self.fence.flow, Flow::Out { reads, asked } if reads.get() != *asked);
        let ended = self.waiting.is_none() && self.body.is_end_stream();
        ended && (checked || self.body.size_hint().exact().is_some())
    }

    fn size_hint(&self) -> SizeHint {
        if self.waiting.is_some() { SizeHint::default() } else { self.body.size_hint() }
    }
}
