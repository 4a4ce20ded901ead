//! Whole groups on loopback, with real files and the real log.

mod api;
mod cluster;
mod databases;
mod delays;
mod failures;
mod membership;
mod open_files;
mod power;
mod random;
mod replies;
mod trees;
