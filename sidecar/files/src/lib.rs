//! Replicates the app's directories from the primary to every replica.
//!
//! The primary watches its files and captures their changes in cuts, which are entries of the
//! group's log. A replica stages what a cut brings under `.understudy/`, and publishes it by rename
//! once the primary says that its delay has passed. Large changes, and whatever a replica lacks,
//! travel on connections of their own.
//!
//! One thread, the engine, does all that touches the index, and a second serves those connections.
//! [`Files`] is the handle to both.

mod api;
mod aside;
mod blocks;
mod change;
mod config;
mod directory;
mod engine;
mod error;
mod files;
mod fitness;
mod gate;
mod index;
mod machine;
mod metrics;
mod objects;
mod office;
mod path;
mod primary;
mod records;
mod replica;
pub mod report;
mod schedule;
mod shared;
mod source;
mod store;
mod survey;
mod transfer;
mod tree;
mod watcher;

pub use config::{App, Config, Delays, Frozen, Replicated};
pub use error::Error;
pub use files::{Files, Setup};
pub use transfer::decodes;
