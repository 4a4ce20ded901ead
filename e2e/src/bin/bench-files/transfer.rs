//! How long files take to appear on a replica, beside rsync and Syncthing.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use understudy_e2e::{Member, Site, Specimen, sized};

use crate::peers::{Rsync, Syncthing};
use crate::tree::{self, PAGE};
use crate::{median, output};

/// Files are made beside `/data/live`, and moved in all at once.
pub(crate) const GROUP: &str =
    "files: [{path: /data/live, objectRetrievalDelay: 50ms}, {path: /data/delayed}]";
const DEFAULT_DELAY: f64 = 2.0;

#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub(crate) seconds: f64,
    wire: u64,
}

/// All that the pod has sent and received.
fn wire(member: &Member) -> u64 {
    let devices = member.sidecar().read("net/dev");
    let line = devices.lines().find_map(|line| line.trim().strip_prefix("eth0:")).unwrap();
    let counts = Vec::from_iter(line.split_whitespace().map(|it| it.parse::<u64>().unwrap()));
    counts[0] + counts[8]
}

async fn measure(members: &[Member], work: impl Future<Output = ()>) -> Cost {
    tree::settle(&members[1].data("")).await;
    let (before, start) = (wire(&members[1]), Instant::now());
    work.await;
    Cost { seconds: start.elapsed().as_secs_f64(), wire: wire(&members[1]) - before }
}

/// Makes `change`. Returns when a failover would have kept it, and what it took to show it.
pub(crate) async fn ours(
    members: &[Member],
    name: &str,
    paths: &[PathBuf],
    change: impl FnOnce(),
) -> (f64, Cost) {
    let [source, copy] = [0, 1].map(|member| members[member].data(&format!("live/{name}")));
    let (mut flush, mut safe) = (members[0].command("curl"), 0.0);
    let url = format!("http://127.0.0.1:7300/v1/flush?path=/data/live/{name}");
    flush.args(["-fsS", "--noproxy", "*", "-X", "POST", &url]);
    let work = async {
        let start = Instant::now();
        change();
        output(&mut flush).await;
        safe = start.elapsed().as_secs_f64();
        tree::arrival(&source, &copy, paths).await;
    };
    let cost = measure(members, work).await;
    tree::assert_same(&source, &copy).await;
    (safe, cost)
}

pub(crate) fn move_in(member: &Member, name: &str) -> impl FnOnce() {
    let (from, to) = (member.data(name), member.data(&format!("live/{name}")));
    move || fs::rename(from, to).unwrap()
}

async fn lateness(members: &[Member]) -> Vec<f64> {
    let [source, copy] = [0, 1].map(|member| members[member].data("delayed"));
    let mut lateness = Vec::new();
    for name in ["a", "b", "c", "d", "e"] {
        members[0].write(&format!("delayed/{name}"), [1; PAGE as usize]);
        let start = Instant::now();
        tree::arrival(&source, &copy, &[name.into()]).await;
        lateness.push((start.elapsed().as_secs_f64() - DEFAULT_DELAY) * 1e3);
    }
    lateness
}

/// What [`ours`] returns, and the costs of rsync and Syncthing.
type Round = ((f64, Cost), (Cost, Cost));

fn medians(rounds: &[Round]) -> Round {
    let middle = |of: &dyn Fn(&Round) -> f64| median(rounds.iter().map(of).collect());
    let cost = |of: fn(&Round) -> Cost| Cost {
        seconds: middle(&|it| of(it).seconds),
        wire: middle(&|it| of(it).wire as f64) as u64,
    };
    ((middle(&|it| it.0.0), cost(|it| it.0.1)), (cost(|it| it.1.0), cost(|it| it.1.1)))
}

pub(crate) async fn run() {
    let site = Site::exclusive("transfer").await;
    Specimen::stateful_set(&site, 2).with_files().await.group(GROUP).apply(&site).await;
    let members = &site.healthy("app", 2).await;
    let (count, mebibytes) = (sized("FILES", 50_000), sized("MEBIBYTES", 512));
    let lateness = lateness(members).await;
    let (rsync, syncthing) = (Rsync::start(members).await, Syncthing::start(members).await);

    // Syncthing's folder is rsync's source too.
    let peers = async |name: &str, paths: &[PathBuf]| {
        let [source, copy] = [0, 1].map(|end| syncthing.folder(end, name));
        let by_rsync = measure(members, rsync.send(members, &source)).await;
        tree::assert_same(&source, &rsync.copy(name)).await;
        let synchronise = async {
            syncthing.scan(members, name).await;
            tree::arrival(&source, &copy, paths).await;
        };
        let by_syncthing = measure(members, synchronise).await;
        tree::assert_same(&source, &copy).await;
        (by_rsync, by_syncthing)
    };
    let copy = async |name: &str, count, size| {
        let paths = tree::make(&members[0].data(name), count, size);
        let ours = ours(members, name, &paths, move_in(&members[0], name)).await;
        eprintln!("{name}: safe after {:.2} s, shown after {:.2} s", ours.0, ours.1.seconds);
        tree::make(&syncthing.folder(0, name), count, size);
        (ours, peers(name, &paths).await, paths)
    };
    let (mut larges, mut edits, mut changed) = (Vec::new(), Vec::new(), 0);
    for name in ["large-1", "large-2", "large-3"] {
        let (large, large_peers, paths) = copy(name, 1, mebibytes << 20).await;
        larges.push((large, large_peers));
        let file = members[0].data(&format!("live/{name}")).join(&paths[0]);
        let edit = ours(members, name, &paths, || _ = tree::edit(&file)).await;
        eprintln!("edit: safe after {:.2} s, shown after {:.2} s", edit.0, edit.1.seconds);
        changed = tree::edit(&syncthing.folder(0, name).join(&paths[0]));
        edits.push((edit, peers(name, &paths).await));
    }
    let ((large, large_peers), (edit, edit_peers)) = (medians(&larges), medians(&edits));
    let (small, small_peers, _) = copy("small", count, PAGE).await;

    println!(
        "## Copying files\n\n\
         Two members, with random content in the page cache and every copy compared afterwards. The \
         peers run between the same two pods. Understudy and Syncthing encrypt, and all three sync \
         to disk. \"Safe\" is when `POST /v1/flush` returns and a failover would keep the files. \
         \"Shown\" is when the replica's directory has them, and includes a delay of 50 ms. The \
         last two rows are medians of three rounds.\n\n\
         | | Safe | Shown | `rsync --fsync` | Syncthing | Shown, over the peer | Goal |\n\
         |---|---|---|---|---|---|---|"
    );
    let rows = [
        (format!("{count} files of 4 KiB"), small, small_peers, false, "0.5x"),
        (format!("One file of {mebibytes} MiB"), large, large_peers, true, "0.5x"),
        ("1% of its pages changed".into(), edit, edit_peers, false, "1x"),
    ];
    for (name, (safe, shown), (rsync, syncthing), against_syncthing, goal) in rows {
        let (shown, rsync, syncthing) = (shown.seconds, rsync.seconds, syncthing.seconds);
        let (peer, theirs) =
            if against_syncthing { ("Syncthing", syncthing) } else { ("rsync", rsync) };
        println!(
            "| {name} | {safe:.2} s | {shown:.2} s | {rsync:.2} s | {syncthing:.2} s | {:.2}x {peer} | {goal} |",
            shown / theirs
        );
    }
    let [ours, rsync, syncthing] =
        [edit.1, edit_peers.0, edit_peers.1].map(|cost| cost.wire as f64 / changed as f64);
    println!(
        "\nFor that change, Understudy put {ours:.2}x the changed bytes on the wire (goal: 1.5x), \
         rsync {rsync:.1}x and Syncthing {syncthing:.1}x.\n\n\
         A small file appeared {:.0} ms after its delay of 2 s, as the median of five, and \
         {:.0} ms after at worst (goal: 50 ms).",
        median(lateness.clone()),
        lateness.into_iter().fold(0.0, f64::max),
    );
}
