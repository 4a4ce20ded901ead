//! The group's Secret, which the kubelet keeps up to date in a volume.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use tracing::{info, warn};
use understudy_crds::names::{CREDENTIALS_DIRECTORY, secret};
use understudy_peer::{Credentials, Network};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) fn path(key: &str) -> PathBuf {
    Path::new(CREDENTIALS_DIRECTORY).join(key)
}

pub(crate) fn read() -> io::Result<Credentials> {
    read_under("")
}

/// The certificate whose keys in the Secret start with `prefix`.
pub(crate) fn read_under(prefix: &str) -> io::Result<Credentials> {
    // The kubelet swaps this link, so following it once gives files that belong together.
    let version = path("..data").canonicalize()?;
    let read = |key| std::fs::read_to_string(version.join(format!("{prefix}{key}")));
    Ok(Credentials {
        authorities: read(secret::AUTHORITIES)?,
        certificate: read(secret::CERTIFICATE)?,
        key: read(secret::KEY)?,
    })
}

/// This member's end of the group's network, whose credentials follow the Secret from now on.
pub(crate) fn network(ip: IpAddr) -> anyhow::Result<Network> {
    let mut current = read().context("cannot read the group's Secret")?;
    let network = Network::new(ip, &current)?;
    let rotating = network.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if let Some(new) = read().ok().filter(|new| *new != current) {
                match rotating.rotate(&new) {
                    Ok(()) => info!("took up a new certificate"),
                    Err(error) => warn!(%error, "keeping the old certificate"),
                }
                current = new;
            }
        }
    });
    Ok(network)
}
