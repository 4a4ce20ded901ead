//! client-go's election, in two kube-schedulers that have no pods to schedule.

use std::process::Stdio;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use serde_json::json;
use tokio::process::Command;
use tokio::time::sleep;
use understudy_core::Instant;
use understudy_e2e::{cluster, millis, secs, until};

use crate::Times;

pub(crate) async fn fail_over(rounds: usize) -> Times {
    let config = cluster::state().join("idle-scheduler.json");
    let settings = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": cluster::state().join("kubeconfig")},
        "leaderElection": {"resourceName": "idle"}, "profiles": [{"schedulerName": "idle"}],
    });
    std::fs::write(&config, settings.to_string()).unwrap();
    let start = || {
        let mut scheduler = Command::new("kube-scheduler");
        scheduler.args(["--secure-port=0", "--config"]).arg(&config);
        scheduler.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
    };
    let leases = Api::<Lease>::namespaced(cluster::client().await, "kube-system");
    let holder = async || leases.get("idle").await.ok()?.spec?.holder_identity;

    let (mut leader, mut times) = (start(), Times::default());
    for _ in 0..rounds {
        let old = until("a leading scheduler", holder).await;
        let standby = start();
        sleep(secs(5) + millis(rand::random_range(0..2000))).await;
        let killed = Instant::now();
        std::mem::replace(&mut leader, standby).kill().await.unwrap();
        until("the other to lead", async || holder().await.filter(|new| *new != old)).await;
        times.0.push(Instant::now() - killed);
    }
    times
}
