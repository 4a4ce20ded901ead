//! The vocabulary that every part of a member shares: time, identities, and who leads.
//!
//! The election publishes a [`View`] and a [`Mandate`]; the proxy and the log follow them, and the
//! log answers with its [`Progress`]. Nothing here does IO.

mod backoff;
mod barrier;
mod digest;
mod identity;
mod mandate;
mod progress;
mod time;
mod view;

pub use backoff::Backoff;
pub use barrier::{Barrier, Commit};
pub use digest::digest;
pub use identity::{Member, MemberId, Term};
pub use mandate::Mandate;
pub use progress::{Holdings, Problem, Progress, Standing};
pub use time::Instant;
pub use view::{Reliance, View};
