//! Serves sessions, keys and locks from the group's log.
//!
//! Any member takes any request. A write goes to the primary and is answered when this member has
//! applied it. A heartbeat goes to the primary's memory and no further.

mod courier;
mod exposure;
pub mod http;
mod listener;
mod lock;
mod machine;
mod metrics;
mod pulse;
mod sessions;
#[cfg(feature = "testkit")]
pub mod testkit;
mod timekeeper;

pub use courier::Pending;
pub use exposure::{Exposure, accept};
pub use listener::{CutOff, Listener};
pub use sessions::{Config, Sessions, Ticket, Trouble};
