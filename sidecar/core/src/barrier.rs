use std::error::Error;
use std::pin::Pin;

use crate::Term;

/// Resolves once the changes that a reply may speak of are committed, or cannot be.
///
/// It may be dropped at any point.
pub type Commit = Pin<Box<dyn Future<Output = Result<(), Box<dyn Error + Send + Sync>>> + Send>>;

/// Keeps the primary's replies back until the changes made before them are safe.
pub trait Barrier: Send + Sync {
    /// The commit of all that the app has changed up to this call, or `None` if nothing is pending.
    ///
    /// The proxy asks after it has read from the app (a reply's head, a piece of its body, a
    /// WebSocket frame, TCP bytes, or the end of any of these) and before it passes that on. One
    /// answer covers all that it had read by then. On an error the client gets an error.
    fn pending(&self, term: Term) -> Option<Commit>;

    /// What to wait for before `bytes` more of an upload go to the app, so that it never gets far
    /// ahead of the commits that other replies need.
    fn pace(&self, term: Term, bytes: usize) -> Option<Commit>;
}
