//! rsync and Syncthing, between the same two pods' networks as Understudy.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tokio::process::{Child, Command};
use understudy_e2e::cluster::run;
use understudy_e2e::{Member, until};

use crate::{output, spawn};

pub(crate) struct Rsync {
    _daemon: Child,
    directory: TempDir,
}

impl Rsync {
    pub(crate) async fn start(members: &[Member]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (config, copy) = (directory.path().join("rsyncd.conf"), directory.path().join("copy"));
        let module = "reverse lookup = no\n[copy]\nread only = no\nuid = 0\ngid = 0\npath = ";
        fs::create_dir(&copy).unwrap();
        fs::write(&config, format!("{module}{}\n", copy.display())).unwrap();
        let mut daemon = members[1].command("rsync");
        daemon.args(["--daemon", "--no-detach"]).arg(format!("--config={}", config.display()));
        let rsync = Self { _daemon: spawn(&mut daemon), directory };
        until("rsync", async || tokio::net::TcpStream::connect(members[1].address(873)).await.ok())
            .await;
        rsync
    }

    pub(crate) fn copy(&self, name: &str) -> PathBuf {
        self.directory.path().join("copy").join(name)
    }

    pub(crate) async fn send(&self, members: &[Member], source: &Path) {
        let module = format!("rsync://{}/copy/", members[1].address(873));
        output(members[0].command("rsync").args(["--archive", "--fsync"]).arg(source).arg(module))
            .await;
    }
}

/// It shares one folder, and scans it only when told to.
pub(crate) struct Syncthing {
    _ends: [Child; 2],
    directory: TempDir,
}

impl Syncthing {
    pub(crate) async fn start(members: &[Member]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = |end: usize| directory.path().join(format!("home-{end}"));
        let (mut devices, mut shared) = (String::new(), String::new());
        for (end, member) in members.iter().enumerate() {
            output(
                Command::new("syncthing")
                    .args(["generate", "--no-default-folder", "--home"])
                    .arg(home(end)),
            )
            .await;
            let id =
                output(Command::new("syncthing").args(["--device-id", "--home"]).arg(home(end)))
                    .await;
            let (id, address) = (id.trim(), member.address(22000));
            devices += &format!(r#"<device id="{id}"><address>tcp://{address}</address></device>"#);
            shared += &format!(r#"<device id="{id}"/>"#);
        }
        let off = "globalAnnounceEnabled localAnnounceEnabled relaysEnabled natEnabled startBrowser \
                   crashReportingEnabled setLowPriority";
        let off = String::from_iter(off.split(' ').map(|name| format!("<{name}>false</{name}>")));
        let ends = [0, 1].map(|end| {
            let folder = directory.path().join(end.to_string());
            fs::create_dir_all(folder.join(".stfolder")).unwrap();
            let config = format!(
                r#"<configuration version="36">{devices}
                <folder id="bench" path="{}" rescanIntervalS="0" fsWatcherEnabled="false">{shared}</folder>
                <gui enabled="true"><address>127.0.0.1:8384</address><apikey>bench</apikey></gui>
                <options>{off}<listenAddress>tcp://{}</listenAddress><urAccepted>-1</urAccepted>
                <autoUpgradeIntervalH>0</autoUpgradeIntervalH></options></configuration>"#,
                folder.display(),
                members[end].address(22000),
            );
            fs::write(home(end).join("config.xml"), config).unwrap();
            // In a PID namespace of its own, so that its second process ends with it.
            let mut syncthing = members[end].command("unshare");
            syncthing.args(["--pid", "--kill-child", "syncthing", "serve", "--no-upgrade", "--home"]);
            spawn(syncthing.arg(home(end)))
        });
        until("Syncthing to connect", async || {
            let connections = call(&members[0], "GET", "system/connections").await.ok()?;
            connections.contains(r#""connected": true"#).then_some(())
        })
        .await;
        Self { _ends: ends, directory }
    }

    pub(crate) fn folder(&self, end: usize, name: &str) -> PathBuf {
        self.directory.path().join(end.to_string()).join(name)
    }

    pub(crate) async fn scan(&self, members: &[Member], name: &str) {
        call(&members[0], "POST", &format!("db/scan?folder=bench&sub={name}")).await.unwrap();
    }
}

async fn call(member: &Member, method: &str, path: &str) -> Result<String, String> {
    let mut curl = member.command("curl");
    curl.args(["-fsS", "--noproxy", "*", "-H", "X-API-Key: bench", "-X", method]);
    run(curl.arg(format!("http://127.0.0.1:8384/rest/{path}")), "").await
}
