use std::path::PathBuf;
use std::time::Duration;

use futures::future::BoxFuture;

/// What a member replicates. It may change while the member runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub paths: Vec<Replicated>,
    /// The app runs on replicas too, and may have their databases open.
    pub hot: bool,
}

/// One replicated directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replicated {
    /// What the app calls it. This is the same on every member.
    pub path: PathBuf,
    /// Where this process finds the root of its volume.
    pub volume: PathBuf,
    /// Where it lies in that volume.
    pub inside: PathBuf,
    pub delays: Delays,
    /// Patterns in gitignore syntax.
    pub exclude: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delays {
    /// How long a file must be left alone before replicas show it.
    pub retrieval: Duration,
    /// How long a change may stay on the primary alone.
    pub max: Duration,
}

/// Lets the app run again when it is dropped.
pub type Frozen = Box<dyn Send>;

/// What replication asks of the app beside it.
pub trait App: Send + Sync + 'static {
    /// Tells a Hot replica's app that files have arrived. Calls do not overlap.
    fn files_changed(&self) -> BoxFuture<'_, ()>;

    /// Stops the app for a moment, to read a file that never holds still. `None` if it cannot.
    fn freeze(&self) -> BoxFuture<'_, Option<Frozen>>;
}
