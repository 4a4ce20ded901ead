//! Takes a member's traffic to the primary or a worker, and fences the primary's replies.
//!
//! ```text
//! client -> entry ------------------------> app   (this member does the work)
//!             \--> link ~~ mutual TLS ~~> app   (another member does)
//! ```
//!
//! The *entry* accepts clients, routes, holds and retries. The *app* side either admits a request
//! or refuses it untouched, and never holds, forwards or retries one. So a request waits only where
//! it came in, which is why it survives the exit of an old primary and why retries cannot multiply.
//!
//! Between the two, everything is a request and a reply. A TCP connection or a WebSocket is one
//! whose bodies are the two directions of the stream.
//!
//! [`Proxy`] is the whole interface.

mod api;
mod app;
mod balance;
mod config;
mod entry;
mod link;
mod message;
mod metrics;
mod policy;
mod port;
mod proxy;
mod seldom;
mod sockets;
mod transport;

pub use balance::{AppLoad, LoadStatus};
pub use config::{Config, Limits, Port, Protocol, StartError};
pub use policy::{Affinity, Balancing, Cause, Destination, Policy, Retry, Route, Timeouts};
pub use proxy::Proxy;
