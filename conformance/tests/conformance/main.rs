//! Other people's clients and test suites, against a group of three in this process.
//!
//! They need Java and Debian's `zookeeper` and `libcurator-recipes-java`. Python's packages are
//! fetched from PyPI on the first run.

mod java;
mod python;
mod stage;
mod wire;
