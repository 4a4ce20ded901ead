//! A connection that speaks for a session.
//!
//! It takes all the requests that have arrived, answers them in order, and only then reads more.
//! So the writes of a pipeline share a commit, and a client that reads no replies stalls only itself.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use understudy_core::Instant;
use understudy_sessions::{Listener, Pending, Sessions};
use understudy_store::{Caller, Command, Error, Outcome, Reply, Revision, SessionId};

use crate::auth::Credentials;
use crate::jute::Writer;
use crate::reads::Reading;
use crate::reply::{Fault, Replies, put_written};
use crate::request::{MAX_FRAME_BYTES, Request};
use crate::socket::{BUSY_BYTES, Socket};

pub(crate) struct Connection {
    socket: Socket,
    sessions: Sessions,
    credentials: Credentials,
    listener: Listener,
    session: SessionId,
    /// The revision at which this connection took up the session.
    attached: Revision,
    timeout: Duration,
    /// When the last heartbeat was sent that the primary confirmed.
    heard: Instant,
    writes: Vec<Write>,
}

struct Write {
    xid: i32,
    codes: Vec<i32>,
    multi: bool,
    pending: Pending,
}

impl Connection {
    pub(crate) fn new(
        socket: Socket,
        sessions: Sessions,
        credentials: Credentials,
        (session, attached): (SessionId, Revision),
        timeout: Duration,
    ) -> Self {
        let listener = sessions.listen(Some(session));
        listener.identify(&credentials.identities);
        let (heard, writes) = (Instant::ZERO, Vec::new());
        Self { socket, sessions, credentials, listener, session, attached, timeout, heard, writes }
    }

    pub(crate) async fn run(mut self) -> io::Result<()> {
        // The reply to the handshake is waiting, and it too vouches for the session.
        self.vouch().await?;
        loop {
            if self.serve_arrivals().await?.is_break() {
                return self.socket.finish(self.timeout).await;
            }
            if self.sessions.store().session(self.session).map(|it| it.attached)
                != Ok(self.attached)
            {
                return self.socket.finish(self.timeout).await;
            }
            relay_events(&self.listener, &mut self.socket.replies)?;
            self.socket.flush(self.timeout).await?;
            tokio::select! {
                biased;
                () = self.listener.rung() => {}
                filled = self.socket.fill() => filled?,
            }
        }
    }

    async fn serve_arrivals(&mut self) -> io::Result<ControlFlow<()>> {
        let mut any = false;
        while let Some(frame) = self.socket.frame(MAX_FRAME_BYTES)? {
            if !std::mem::replace(&mut any, true) {
                self.vouch().await?;
                self.sessions.note_activity(self.session);
            }
            let (xid, request) = Request::decode(&frame, self.session)?;
            if self.serve(xid, request).await?.is_break() {
                return Ok(Break(()));
            }
            if self.socket.replies.0.len() >= BUSY_BYTES {
                self.socket.flush(self.timeout).await?;
            }
        }
        if !self.writes.is_empty() {
            self.finish_writes().await?;
            self.vouch().await?;
        }
        Ok(Continue(()))
    }

    /// A client trusts its session for two thirds of the timeout after any reply. So none may be
    /// sent later than a third of it after a heartbeat that the primary counted.
    async fn vouch(&mut self) -> io::Result<()> {
        let now = Instant::now();
        if self.heard == Instant::ZERO
            || now - self.heard > self.timeout / 4
            || !self.sessions.has_primary()
        {
            self.sessions.heartbeat(self.session).await.map_err(io::Error::other)?;
            self.heard = now;
        }
        Ok(())
    }

    async fn serve(&mut self, xid: i32, request: Request<'_>) -> io::Result<ControlFlow<()>> {
        if !matches!(request, Request::Write { .. }) {
            self.finish_writes().await?;
        }
        let (result, flow) = match request {
            Request::Write { ops, codes, multi } => {
                let connection = Some((self.session, self.attached));
                let caller = Caller { connection, identities: self.credentials.identities.clone() };
                let pending = self.sessions.submit(&Command::Write(caller, ops));
                self.writes.push(Write { xid, codes, multi, pending });
                return Ok(Continue(()));
            }
            Request::Read(read) => {
                let (store, listener) = (&*self.sessions.store(), &self.listener);
                relay_events(listener, &mut self.socket.replies)?;
                let (session, identities) = (self.session, &self.credentials.identities[..]);
                Reading { store, listener, session, identities }.answer(
                    xid,
                    read,
                    &mut self.socket.replies,
                );
                return Ok(Continue(()));
            }
            Request::Sync(path) => {
                self.sessions.sync().await.map_err(io::Error::other)?;
                (Ok(Some(path)), Continue(()))
            }
            Request::Auth { scheme, credential } => {
                let result = self.credentials.present(scheme, credential);
                self.listener.identify(&self.credentials.identities);
                (result.map(|()| None), if result.is_ok() { Continue(()) } else { Break(()) })
            }
            Request::Close => {
                let closed = self.sessions.submit(&Command::Close(self.session));
                let revision = closed.await.map_err(io::Error::other)?.revision;
                self.socket.replies.reply(xid, revision, |_| Ok(()));
                return Ok(Break(()));
            }
            Request::Reconfig => (Err(Fault::ReconfigDisabled), Continue(())),
            Request::Sasl => (Err(Fault::AuthFailed), Break(())),
            Request::Unknown => (Err(Fault::Unimplemented), Break(())),
        };
        let revision = self.sessions.store().revision();
        relay_events(&self.listener, &mut self.socket.replies)?;
        self.socket.replies.reply(xid, revision, |out| {
            result.map(|path| path.into_iter().for_each(|path| out.put_text(path)))
        });
        Ok(flow)
    }

    /// A write whose fate is unknown ends the connection, which is how ZooKeeper says so.
    async fn finish_writes(&mut self) -> io::Result<()> {
        for Write { xid, codes, multi, pending } in self.writes.drain(..) {
            let Outcome { revision, result } = pending.await.map_err(io::Error::other)?;
            let result = result.map(Reply::into_written);
            if let Err(failure) = result
                && failure.error == Error::Moved
            {
                return Err(io::Error::other(failure));
            }
            relay_events(&self.listener, &mut self.socket.replies)?;
            self.socket.replies.reply(xid, revision, |out| put_written(out, &codes, multi, result));
        }
        Ok(())
    }
}

/// A client must hear of a change before any reply that shows it. One that was cut off reconnects
/// and restores its watches.
fn relay_events(listener: &Listener, replies: &mut Replies) -> io::Result<()> {
    let events = listener.take().map_err(io::Error::other)?;
    events.iter().for_each(|event| replies.event(event.kind, &event.path));
    Ok(())
}
