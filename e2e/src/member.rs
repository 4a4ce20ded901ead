//! One running pod, and the faults that can be done to it alone.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use understudy_crds::names::ADMIN_PORT;

use crate::cluster::run;
use crate::http;

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub uid: String,
    pub node: String,
    pub ip: IpAddr,
    pub ready: bool,
}

/// A process in one of the cluster's pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub i32);

impl Member {
    pub const SIDECAR: &str = "/understudy-sidecar";

    pub fn new(pod: &Pod) -> Option<Self> {
        let status = pod.status.as_ref()?;
        let mut conditions = status.conditions.iter().flatten();
        Some(Self {
            name: pod.name_any(),
            uid: pod.uid()?,
            node: pod.spec.as_ref()?.node_name.clone()?,
            ip: status.pod_ip.as_ref()?.parse().ok()?,
            ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
        })
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        (self.ip, port).into()
    }

    /// The oldest of the pod's processes whose command line starts with `program`.
    pub fn process(&self, program: &str) -> Option<Process> {
        // The kubelet mounts the pod's own `hosts` file, whose path holds the UID, in each container.
        let hosts = format!("{}/etc-hosts /etc/hosts", self.uid);
        Process::all().find(|it| {
            it.read("cmdline").starts_with(program) && it.read("mountinfo").contains(&hosts)
        })
    }

    pub fn sidecar(&self) -> Process {
        self.process(Self::SIDECAR).expect("the sidecar runs")
    }

    pub fn supervisor(&self) -> Option<Process> {
        self.process("/.understudy/supervisor")
    }

    /// The oldest process that the supervisor has started.
    pub fn app(&self) -> Option<Process> {
        let parent = format!("\nPPid:\t{}\n", self.supervisor()?.0);
        Process::all().find(|it| it.read("status").contains(&parent))
    }

    /// A command on the pod's own network, where the sidecar's loopback API is.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.sidecar().0)).arg(program);
        command
    }

    /// `GET` on the sidecar's loopback API.
    pub async fn api(&self, path: &str) -> serde_json::Value {
        let url = format!("http://127.0.0.1:7300{path}");
        let text =
            run(self.command("curl").args(["-fsS", "--noproxy", "*", &url]), "").await.unwrap();
        serde_json::from_str(&text).unwrap()
    }

    /// The sum of the sidecar's metric `understudy_NAME`, over all its labels, if it has any yet.
    pub async fn metric(&self, name: &str) -> Option<f64> {
        let metrics = http::get(self.address(ADMIN_PORT), "/metrics").await.unwrap();
        let name = format!("understudy_{name}");
        let samples = metrics.lines().filter(|line| line.split([' ', '{']).next() == Some(&name));
        samples
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|a, b| a + b)
    }

    /// Silently drops the packets that match an nftables expression, in the `input` or `output` hook.
    pub async fn drop_packets(&self, hook: &str, matching: &str) {
        let rules = format!(
            "table inet faults {{ chain {hook} {{ type filter hook {hook} priority 0; {matching} drop; }}; }}"
        );
        run(self.command("nft").args(["-f", "-"]), &rules).await.unwrap();
    }

    pub async fn cut_from_peers(&self) {
        self.cut_from_peers_in("input").await;
        self.cut_from_peers_in("output").await;
    }

    pub async fn cut_from_peers_in(&self, hook: &str) {
        self.drop_packets(hook, "tcp dport 7302-7305").await;
        self.drop_packets(hook, "tcp sport 7302-7305").await;
    }

    pub async fn cut_from_api_server(&self) {
        self.drop_packets("output", "tcp dport 443").await;
    }

    pub async fn heal(&self) {
        run(self.command("nft").args(["flush", "ruleset"]), "").await.unwrap();
    }
}

impl Process {
    fn all() -> impl Iterator<Item = Self> {
        let entries = std::fs::read_dir("/proc").expect("Linux");
        entries.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok().map(Self))
    }

    pub fn is_stopped(self) -> bool {
        self.read("status").contains("State:\tT")
    }

    /// One of its files in `/proc`, or nothing once it has ended.
    pub fn read(self, file: &str) -> String {
        let bytes = std::fs::read(format!("/proc/{}/{file}", self.0)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into()
    }

    /// A figure from `/proc/PID/status`, such as `VmRSS`, in MiB.
    pub fn mebibytes(self, field: &str) -> f64 {
        let status = self.read("status");
        let line = status.lines().find(|line| line.starts_with(field)).expect(field);
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    /// User and system time so far, over the threads that it now has.
    pub fn cpu(self) -> Duration {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0)).expect("it runs");
        let spent = |thread: std::fs::DirEntry| {
            let times = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
            times.split(' ').next()?.parse().ok().map(Duration::from_nanos)
        };
        threads.flatten().filter_map(spent).sum()
    }

    pub fn freeze(self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(self) {
        self.signal(Signal::KILL);
    }

    fn signal(self, signal: Signal) {
        _ = kill_process(Pid::from_raw(self.0).expect("a process id"), signal);
    }
}
