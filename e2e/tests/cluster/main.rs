//! The product on a real cluster. Tests whose modules start with `outage` have it to themselves.

mod acknowledged;
mod admission;
mod chart;
mod elections;
mod examples;
mod exposed_sessions;
mod faults;
mod files;
mod findings;
mod hooks;
mod manifests;
mod moves;
mod operations;
mod outage_of_anything;
mod outage_of_control_plane;
mod outage_of_files;
mod outage_of_nodes;
mod outage_of_the_readme;
mod outage_of_the_release;
mod probes;
mod rotation;
mod serving;
mod sessions;
mod traffic;
mod troubled_api;
mod zookeeper;
