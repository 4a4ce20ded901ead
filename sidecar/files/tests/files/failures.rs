//! Disks that refuse. These tests mount small filesystems of their own, which takes root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::cluster::{BRIEF, Cluster, eventually, noise};

pub(crate) struct Volume(pub(crate) PathBuf);

impl Volume {
    pub(crate) fn mount(path: PathBuf) -> Self {
        run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=2m", "test"]).arg(&path));
        Self(path)
    }

    pub(crate) fn remount(&self, options: &str) {
        run(Command::new("mount").args(["-o", &format!("remount,{options}")]).arg(&self.0));
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        run(Command::new("umount").arg("--lazy").arg(&self.0));
    }
}

pub(crate) fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}

#[tokio::test]
async fn a_full_or_read_only_replica_is_reported_harms_nothing_and_heals() {
    let cluster = Cluster::new(2, BRIEF);
    let volume = Volume::mount(cluster.path(1, ""));
    let cluster = cluster.start(2).await;
    cluster.write(0, "file", "small");
    cluster.converge(1).await;

    cluster.write(0, "../file", noise(1, 3 << 20));
    fs::rename(cluster.path(0, "../file"), cluster.path(0, "file")).unwrap();
    cluster.reply().await;
    assert!(cluster.problem(1, "FilesNotStored").await.contains("No space left"));
    cluster.group.in_sync(1).await;
    assert_eq!(cluster.read(1, "file").unwrap(), "small");
    volume.remount("size=20m");
    cluster.converge(1).await;
    cluster.group.in_sync(2).await;

    volume.remount("ro");
    cluster.write(0, "other", "later");
    cluster.reply().await;
    let problems = cluster.files(1).problems();
    eventually("it is reported", || {
        problems.borrow().iter().any(|it| it.message.contains("Read-only"))
    })
    .await;
    cluster.group.in_sync(1).await;
    volume.remount("rw");
    cluster.converge(1).await;
    cluster.group.in_sync(2).await;
    assert_eq!(cluster.set_aside(1), []);
}

#[tokio::test]
async fn a_replica_whose_index_is_corrupt_rebuilds_it_from_its_files() {
    let mut cluster = Cluster::running(2, BRIEF).await;
    cluster.write(0, "file", noise(1, 100_000));
    cluster.converge(1).await;
    cluster.crash(1).await;
    for file in fs::read_dir(cluster.group.dir(1).join("files")).unwrap() {
        fs::write(file.unwrap().path(), noise(2, 50_000)).unwrap();
    }
    cluster.write(0, "later", "x");
    cluster.boot(1).await;
    cluster.converge(1).await;
    assert!(cluster.metric(1, "fetched_bytes") < 100);
}

#[tokio::test]
async fn what_the_primary_cannot_read_is_named_and_not_taken_for_a_delete() {
    // The members' threads inherit this, so that modes bind them even as root.
    let mut own = capabilities(None).unwrap();
    own.effective -= CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
    set_capabilities(None, own).unwrap();
    let mut cluster = Cluster::running(2, BRIEF).await;
    let chmod = |name, mode| {
        fs::set_permissions(cluster.path(0, name), Permissions::from_mode(mode)).unwrap()
    };
    cluster.write(0, "file", "readable");
    cluster.write(0, "locked/inside", "readable");
    chmod("locked", 0o555);
    cluster.converge(1).await;
    cluster.write(0, "locked/inside", "changed in a read-only directory");
    cluster.converge(1).await;

    chmod("file", 0);
    chmod("locked", 0);
    assert!(cluster.problem(0, "FileUnreadable").await.contains("/data/file (Permission denied"));
    cluster.write(0, "later", "x");
    eventually("later files arrive", || cluster.read(1, "later").is_some()).await;
    assert_eq!(cluster.read(1, "file").unwrap(), "readable");

    chmod("file", 0o600);
    chmod("locked", 0o755);
    cluster.converge(1).await;
    eventually("the problem ends", || cluster.files(0).problems().borrow().is_empty()).await;
    assert_eq!(cluster.set_aside(1), []);

    // A removal that had been shipped but not shown would take effect at a promotion.
    chmod("file", 0);
    chmod("locked", 0);
    cluster.reply().await;
    cluster.crash(0).await;
    cluster.elect(1).await;
    assert!(cluster.read(1, "file").is_some() && cluster.read(1, "locked/inside").is_some());
}
