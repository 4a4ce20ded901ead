//! The group's one replicated log.
//!
//! The election says who is primary and which followers it relies on. An entry is committed when
//! all of those have it on disk, and is then applied on every member by the [`Machine`] of its
//! [`Lane`]. [`Replica`] makes the decisions and does no IO; [`Log`] drives it.

mod bell;
mod checkpoint;
mod disk;
mod entry;
mod follower;
mod history;
mod lanes;
mod leadership;
mod ledger;
mod log;
mod machine;
mod primary;
mod replica;
mod shared;
#[cfg(feature = "testkit")]
pub mod testkit;
pub mod wire;
mod writer;

pub use entry::{Entry, Epoch, Index, Lane, MAX_ENTRY_BYTES};
pub use leadership::LinkId;
pub use log::{Deposed, Log, Running};
pub use machine::{Condition, Machine, Source};
pub use replica::{Admission, Refused, Replica, Role, Settings};
