//! Other people's clients and test suites, against a group of three in this process.
//!
//! `make tools` installs them.

mod java;
mod python;
mod stage;
mod wire;
