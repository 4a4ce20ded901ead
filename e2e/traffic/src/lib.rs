//! Runs the proxy, its peers and real servers as processes on one machine, without a cluster.

pub mod member;
pub mod peers;
pub mod process;
