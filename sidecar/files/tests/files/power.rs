//! Members on block devices of their own, so that a power cut loses all that was not synced.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::cluster::{BRIEF, Cluster, NEVER, noise, tree};
use crate::failures::{Volume, run};
use crate::random::{change, seeds};

/// An ext4 image, mounted where a member keeps its log, its index and its files.
struct Disk {
    image: PathBuf,
    mounted: Volume,
}

impl Disk {
    fn new(cluster: &Cluster, member: usize, image: PathBuf) -> Self {
        File::create(&image).unwrap().set_len(256 << 20).unwrap();
        run(Command::new("/sbin/mkfs.ext4").args(["-q", "-b4096", "-N2000"]).arg(&image));
        let disk = Self::mount(image, cluster.group.dir(member));
        fs::create_dir(cluster.path(member, "")).unwrap();
        run(Command::new("sync").arg("--file-system").arg(&disk.mounted.0));
        disk
    }

    fn mount(image: PathBuf, at: PathBuf) -> Self {
        run(Command::new("mount")
            .args(["-o", "loop,commit=600,noinit_itable"])
            .args([&image, &at]));
        Self { image, mounted: Volume(at) }
    }

    /// Goes on from a copy of the device, which lacks what is only in the page cache.
    fn lose_power(self) -> Self {
        let Self { image, mounted } = self;
        let (copy, at) = (image.with_extension("copy"), mounted.0.clone());
        run(Command::new("cp").args([&image, &copy]));
        drop(mounted);
        fs::rename(copy, &image).unwrap();
        Self::mount(image, at)
    }
}

fn disks(cluster: &Cluster) -> [Disk; 2] {
    [0, 1].map(|member| Disk::new(cluster, member, cluster.group.dir(member).with_extension("img")))
}

#[tokio::test]
async fn what_was_acknowledged_survives_a_power_cut_to_every_member() {
    let mut unsynced_data_was_lost = false;
    for seed in seeds(0..2) {
        let mut random = SmallRng::seed_from_u64(seed);
        let cluster = Cluster::new(2, if seed % 2 == 0 { BRIEF } else { NEVER });
        let mut disks = disks(&cluster);
        let mut cluster = cluster.start(2).await;
        for (primary, replica) in [(0, 1), (1, 0), (0, 1)] {
            let top = cluster.path(primary, "");
            for _ in 0..random.random_range(1..8) {
                (0..8).for_each(|_| _ = change(&top, &mut random));
                cluster.reply().await;
            }
            // One change that travels in the log, and one that travels beside it.
            cluster.write(primary, "small", noise(random.random(), 5000));
            cluster.write(primary, "large", noise(random.random(), 4 << 20));
            cluster.reply().await;
            let acknowledged = tree(&top);
            assert_eq!(cluster.group.in_sync_members().len(), 2);

            cluster.crash(primary).await;
            cluster.crash(replica).await;
            disks = disks.map(Disk::lose_power);
            cluster.boots += 1;
            unsynced_data_was_lost |= tree(&top) != acknowledged;
            cluster.boot(primary).await;
            cluster.boot(replica).await;
            assert!(cluster.group.log(primary).progress().borrow().impaired, "so it must not lead");
            cluster.elect(replica).await;
            assert_eq!(tree(&cluster.path(replica, "")), acknowledged);
            cluster.group.in_sync(2).await;
        }
    }
    assert!(unsynced_data_was_lost, "these were no power cuts");
}

#[tokio::test]
async fn a_replica_whose_device_fails_is_reported_and_has_everything_once_that_is_mended() {
    let cluster = Cluster::new(2, BRIEF);
    fs::create_dir(cluster.group.dir(2)).unwrap();
    // The image is sparse, so its writes fail as I/O errors when this is full.
    let backing = Volume::mount(cluster.group.dir(2));
    backing.remount("size=16m");
    let disk = Disk::new(&cluster, 1, backing.0.join("image"));
    let mut cluster = cluster.start(2).await;
    cluster.write(0, "file", noise(1, 20 << 20));
    cluster.reply().await;
    cluster.problem(1, "FilesNotStored").await;
    cluster.group.in_sync(1).await;

    backing.remount("size=400m");
    cluster.crash(1).await;
    let disk = disk.lose_power();
    cluster.boot(1).await;
    cluster.group.in_sync(2).await;
    cluster.crash(1).await;
    let _disk = disk.lose_power();
    cluster.boot(1).await;
    cluster.converge(1).await;
}
