//! The custom resources, and the objects by which the operator and the sidecars talk.
//!
//! - Users write a [`ReplicationGroup`] and read its [`status`], and may add a [`policy`].
//! - Injection fixes a [`PodSettings`] in each pod.
//! - The operator compiles everything that can change into the group's [`Roster`].
//! - The members keep their [`lease`], which the operator mirrors into the status.

mod duration;
pub mod files;
mod group;
pub mod lease;
pub mod logging;
pub mod names;
mod pod_settings;
pub mod policy;
mod roster;
pub mod sessions;
pub mod status;
mod validation;
pub mod watching;

pub use duration::GoDuration;
pub use group::{
    Election, Hooks, Notify, Port, Protocol, Quorum, ReplicationGroup, ReplicationGroupSpec,
    Standby,
};
pub use pod_settings::PodSettings;
pub use roster::{Claim, Roster, RosterMember};
