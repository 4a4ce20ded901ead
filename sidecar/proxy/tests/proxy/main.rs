//! Groups of real proxies on loopback, with the election played by the tests.

mod app;
mod balancing;
mod client;
mod fencing;
mod group;
mod limits;
mod moves;
mod protocols;
mod retries;
