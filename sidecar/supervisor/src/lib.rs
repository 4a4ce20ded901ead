//! What the supervisor is told and what it decides.
//!
//! The supervisor is PID 1 of the app's container. Injection gives it a [`Plan`], the sidecar gives
//! it [`Orders`], and a [`Lifecycle`] works out each next [`Step`]. The program is in `bin/`.

mod lifecycle;
mod plan;
mod protocol;

pub use lifecycle::{Lifecycle, Step};
pub use plan::{Action, Plan, Probe};
pub use protocol::{
    Duty, Hook, Hooks, Link, MAX_MESSAGE, Orders, Report, ToSidecar, ToSupervisor, link,
};

/// The volume that the sidecar shares with the app's container.
pub const DIRECTORY: &str = "/.understudy";
/// The sidecar copies the program here, so that the app's image needs nothing of ours.
pub const PROGRAM: &str = "/.understudy/supervisor";
pub const SOCKET: &str = "/.understudy/sidecar.sock";
/// The variable that holds the [`Plan`], as JSON.
pub const PLAN_VARIABLE: &str = "UNDERSTUDY_SUPERVISOR";
pub const POD_IP_VARIABLE: &str = "UNDERSTUDY_POD_IP";
