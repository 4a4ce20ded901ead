//! What a group holds at most. Every member must agree on these, or their stores would differ.

pub const VALUE_BYTES: usize = 1 << 20;
pub const PATH_BYTES: usize = 4096;
pub const KEYS: usize = 1_000_000;
/// Of all paths, values and ACLs together.
pub const TOTAL_BYTES: usize = 256 << 20;
/// In one transaction.
pub const OPERATIONS: usize = 1000;
/// In one key's ACL.
pub const GRANTS: usize = 64;
pub const SESSIONS: usize = 50_000;
/// Of one session or connection.
pub const WATCHES_EACH: usize = 100_000;
/// Of all sessions together, and again of all connections to one member.
pub const WATCHES: usize = 500_000;
/// Of the paths of those watches.
pub const WATCHED_BYTES: usize = 64 << 20;
/// Events of sessions' watches that are kept for clients which reconnect.
pub const NOTICES: usize = 32_768;
/// Of the writes that one member has waiting for their commit.
pub const PENDING_BYTES: usize = 8 << 20;
