//! Warns of a volume that is nearly full, while there is still time to enlarge it.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::watch;
use understudy_core::Problem;
use understudy_crds::names::VOLUMES_DIRECTORY;
use understudy_crds::status::REDUNDANT;

use crate::reporter::Problems;

/// Holds the volumes that this member writes to, each under its name.
const INTERVAL: Duration = Duration::from_secs(5);
/// However large the volume, this much is plenty.
const PLENTY_OF_BYTES: u64 = 10 << 30;
const PLENTY_OF_INODES: u64 = 100_000;

pub(crate) fn watch() -> Problems {
    let (sender, receiver) = watch::channel(Vec::new());
    // A thread of its own, since a network volume may never answer.
    std::thread::spawn(move || {
        let mut full = BTreeSet::new();
        loop {
            let now = nearly_full(&full);
            if now != full {
                sender.send_replace(now.iter().map(|volume| problem(volume)).collect());
                full = now;
            }
            std::thread::sleep(INTERVAL);
        }
    });
    (REDUNDANT, receiver)
}

fn nearly_full(before: &BTreeSet<String>) -> BTreeSet<String> {
    let volumes = std::fs::read_dir(VOLUMES_DIRECTORY).into_iter().flatten().flatten();
    let full = volumes.filter_map(|volume| {
        let (name, it) =
            (volume.file_name().into_string().ok()?, rustix::fs::statvfs(volume.path()).ok()?);
        let warned = before.contains(&name);
        let bytes = |blocks: u64| blocks.saturating_mul(it.f_frsize);
        let scarce = is_scarce(bytes(it.f_bavail), bytes(it.f_blocks), PLENTY_OF_BYTES, warned)
            || is_scarce(it.f_favail, it.f_files, PLENTY_OF_INODES, warned);
        scarce.then_some(name)
    });
    full.collect()
}

/// It takes more to end a warning than to begin one, so that a volume at the limit does not flap.
fn is_scarce(free: u64, total: u64, plenty: u64, warned: bool) -> bool {
    let least = (total / 10).min(plenty);
    free < if warned { least + least / 4 } else { least }
}

/// It names no figure, since each new wording would be another Event.
fn problem(volume: &str) -> Problem {
    let message = format!(
        "volume {volume} has under a tenth of its space or inodes left: enlarge it, or free some"
    );
    Problem { reason: "VolumeNearlyFull".into(), message }
}

#[cfg(test)]
mod tests {
    use super::is_scarce;

    #[test]
    fn a_warning_begins_under_a_tenth_and_ends_well_over_it() {
        assert!(!is_scarce(100, 1000, 500, false));
        assert!(is_scarce(99, 1000, 500, false));
        assert!(is_scarce(120, 1000, 500, true));
        assert!(!is_scarce(125, 1000, 500, true));
        assert!(!is_scarce(500, 1_000_000, 500, false), "plenty is left");
        assert!(!is_scarce(0, 0, 500, false), "some file systems count no inodes");
    }
}
