//! How the members of a group talk: mutual TLS by pod IP, one port for each [`Service`].
//!
//! Each service has its own connections, so that a large transfer delays no heartbeat.

mod credentials;
mod frame;
mod listener;
mod network;

pub use credentials::{Credentials, CredentialsError, crypto};
pub use frame::{Codec, Framed, framed};
pub use listener::{Listener, listen_on_all};
pub use network::{Network, Service, Stream, conversation, detect_dead_peer};
