//! The product on a real cluster. Tests whose modules start with `outage` have it to themselves.

mod acknowledged;
mod admission;
mod elections;
mod examples;
mod exposed_sessions;
mod faults;
mod files;
mod hooks;
mod moves;
mod outage_of_anything;
mod outage_of_control_plane;
mod outage_of_files;
mod outage_of_nodes;
mod outage_of_the_readme;
mod probes;
mod serving;
mod sessions;
mod traffic;
mod troubled_api;
mod zookeeper;
