//! Serves the group's sessions and keys in ZooKeeper's client protocol.
//!
//! This is a codec and a connection handler. The rules for keys are the store's.

mod auth;
mod connection;
mod four_letter;
mod handshake;
mod jute;
mod reads;
mod reply;
pub mod request;
mod socket;

use std::convert::Infallible;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use understudy_sessions::{Exposure, Sessions, accept};

pub use auth::USER;
pub use jute::Malformed;

/// How long a client may take over each of its first steps.
const GREETING: Duration = Duration::from_secs(10);
/// TLS starts with this byte, and no frame is long enough to.
const TLS_HANDSHAKE: u8 = 0x16;

/// Serves the pod's own containers.
pub async fn serve(listener: TcpListener, sessions: Sessions) -> Infallible {
    accept(listener, |stream, peer| handshake::greet(stream, peer, sessions.clone(), None)).await
}

/// Serves other pods, with or without TLS, once they have given the group's token as digest auth.
pub async fn serve_exposed(
    listener: TcpListener,
    sessions: Sessions,
    exposure: watch::Receiver<Exposure>,
) -> Infallible {
    accept(listener, |stream, peer| {
        let (sessions, exposure) = (sessions.clone(), exposure.borrow().clone());
        async move {
            let mut first = [0];
            timeout(GREETING, stream.peek(&mut first)).await??;
            if first == [TLS_HANDSHAKE] {
                handshake::greet(exposure.secure(stream).await?, peer, sessions, Some(exposure))
                    .await
            } else {
                handshake::greet(stream, peer, sessions, Some(exposure)).await
            }
        }
    })
    .await
}
