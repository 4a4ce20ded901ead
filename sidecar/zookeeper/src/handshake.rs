//! From a new connection to one that speaks for a session.
//!
//! Closing without a reply tells a client to try again, so that is what every trouble but the end
//! of its session comes to.

use std::io;
use std::net::SocketAddr;

use tokio::time::timeout;
use understudy_sessions::{Exposure, Sessions, Ticket, Trouble};
use understudy_store::{Error, Failure, SessionId};

use crate::auth::Credentials;
use crate::connection::Connection;
use crate::reply::Fault;
use crate::request::{Connect, Read, Request};
use crate::socket::{Io, Socket};
use crate::{GREETING, four_letter};

/// The longest frame of a client that has yet to be let in.
const MAX_GREETING_BYTES: usize = 8 << 10;

pub(crate) async fn greet(
    io: impl Io + 'static,
    peer: SocketAddr,
    sessions: Sessions,
    exposure: Option<Exposure>,
) -> io::Result<()> {
    let (mut socket, mut credentials) = (Socket::new(io), Credentials::new(peer.ip(), exposure));
    let first = first_frame(&mut socket, &sessions, credentials.is_admitted());
    let Some(connect) = timeout(GREETING, first).await?? else {
        return socket.finish(GREETING).await;
    };
    let granted = sessions.negotiate(connect.timeout);
    let ticket = connect.ticket.unwrap_or_else(Ticket::random);
    let attach = async || match connect.ticket {
        Some(_) => sessions.resume(ticket, granted).await,
        None => sessions.open(ticket, granted, format!("zookeeper {peer}")).await,
    };

    // A client sends its credential only after our reply, and a stranger must get no session. So it
    // is promised an id, which comes to life once it has proved itself.
    let early = match connect.ticket {
        Some(_) => match sessions.authenticate(ticket).await {
            Ok(_) => attach().await.map(Some),
            Err(trouble) => Err(trouble),
        },
        None if credentials.is_admitted() => attach().await.map(Some),
        None => Ok(None),
    };
    let early = match early {
        Err(Trouble::Refused(Failure { error: Error::Expired, .. })) => {
            socket.replies.connected(None, connect.knows_read_only);
            return socket.finish(GREETING).await;
        }
        early => early.map_err(io::Error::other)?,
    };
    socket.replies.connected(Some((ticket, granted)), connect.knows_read_only);
    if !timeout(GREETING, admit(&mut socket, &mut credentials)).await?? {
        return socket.finish(GREETING).await;
    }
    let attached = match early {
        Some(attached) => attached,
        None => attach().await.map_err(io::Error::other)?,
    };
    Connection::new(socket, sessions, credentials, (ticket.session, attached), granted).run().await
}

/// `None` if a four-letter command came instead, whose answer is now among the replies.
async fn first_frame(
    socket: &mut Socket,
    sessions: &Sessions,
    is_trusted: bool,
) -> io::Result<Option<Connect>> {
    let word = loop {
        match socket.input.first_chunk() {
            Some(word) => break word,
            None => socket.fill().await?,
        }
    };
    if let Some(answer) = four_letter::answer(word, sessions, is_trusted) {
        socket.replies.0 = answer.into();
        return Ok(None);
    }
    Ok(Some(Connect::decode(&socket.next_frame(MAX_GREETING_BYTES).await?)?))
}

/// Refuses every request until the client has given the group's token. False if it never will.
async fn admit(socket: &mut Socket, credentials: &mut Credentials) -> io::Result<bool> {
    while !credentials.is_admitted() {
        socket.flush(GREETING).await?;
        let frame = socket.next_frame(MAX_GREETING_BYTES).await?;
        let (xid, request) = Request::decode(&frame, SessionId(0))?;
        let result = match request {
            Request::Auth { scheme, credential } => credentials.present(scheme, credential),
            Request::Read(Read::Ping) | Request::Close => Ok(()),
            _ => Err(Fault::NoAuth),
        };
        socket.replies.reply(xid, 0, |_| result);
        if result == Err(Fault::AuthFailed) || matches!(request, Request::Close) {
            return Ok(false);
        }
    }
    Ok(true)
}
