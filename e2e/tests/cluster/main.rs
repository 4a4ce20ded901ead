//! The product on a real cluster. Tests whose modules start with `outage` have it to themselves.

mod outage_of_nodes;
