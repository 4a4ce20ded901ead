//! Who leads a group, as a pure state machine.
//!
//! Consensus is the API server's: every change of primary or of the in-sync set is a
//! compare-and-swap on one Lease. Failure detection is ours, by heartbeats that followers answer
//! with promises. `docs/election.md` lists the rules and why each is needed.
//!
//! The driver feeds an [`Election`] through its `on_*` and `set_*` methods and calls
//! [`Election::tick`] at [`Election::wake_at`]. After each input it must store
//! [`Election::memory`] durably *before* it acts on the outputs or the mandate.

mod ballot;
mod context;
mod election;
mod follower;
mod leader;
mod lease;
mod message;
mod profile;
mod settings;

pub use ballot::Impasse;
pub use context::Memory;
pub use election::{Election, Output};
pub use lease::{Call, Cause, Lease, Record, Reply, Revision};
pub use message::{Answer, Heartbeat, Message};
pub use profile::{Position, Profile};
pub use settings::{Census, Quorum, Settings};
