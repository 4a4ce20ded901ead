//! The app's probes and lifecycle hooks, which the supervisor runs in the kubelet's place.

use understudy_e2e::{Site, Specimen, http, until};

#[tokio::test]
async fn they_run_on_the_primary_alone_and_an_app_that_fails_them_gives_up_the_role() {
    let site = Site::shared("probes").await;
    let app = Specimen::stateful_set(&site, 2)
        .container(
            "{startupProbe: {tcpSocket: {port: web}},
              readinessProbe: {httpGet: {port: web, path: /health}, periodSeconds: 1},
              livenessProbe: {exec: {command: [/specimen, hook, live]}, periodSeconds: 1},
              lifecycle: {postStart: {exec: {command: [/specimen, hook, postStart]}},
                          preStop: {exec: {command: [/specimen, hook, preStop]}}}}",
        )
        .apply(&site)
        .await;
    let old = site.healthy("app", 2).await.remove(0);
    until("a liveness probe", async || app.events("live").pop()).await;
    assert!(app.record().iter().all(|entry| entry.pod == old.name));

    app.tell(&format!("fail-health-{}", old.name), true);
    let new = site.successor("app", &old).await;
    assert_eq!(http::get(old.address(app.port), "/").await.unwrap(), new.name);
    let mut hooks = app.events("p").into_iter().map(|entry| (entry.pod, entry.event));
    for (pod, hook) in [(&old, "postStart"), (&old, "preStop"), (&new, "postStart")] {
        assert!(
            hooks.next().is_some_and(|it| it.0 == pod.name && it.1.starts_with(hook)),
            "{hook}"
        );
    }
    let restarts = site.kubectl("get pods -o jsonpath={..restartCount}").await;
    assert_eq!(restarts, "0 0 0 0", "the kubelet leaves a standby alone");
}

#[tokio::test]
async fn a_frozen_grpc_server_is_restarted_and_then_replaced() {
    let site = Site::shared("grpc").await;
    Specimen::stateful_set(&site, 2)
        .group("ports: [{name: grpc, port: 2379, protocol: GRPC}]")
        .container(
            "{image: 'local.test/etcd:1', ports: null,
              command: [etcd, --data-dir=/tmp/etcd, '--listen-client-urls=http://0.0.0.0:2379',
                        '--advertise-client-urls=http://127.0.0.1:2379'],
              startupProbe: {grpc: {port: 2379}},
              livenessProbe: {grpc: {port: 2379}, periodSeconds: 1, failureThreshold: 2}}",
        )
        .apply(&site)
        .await;
    let old = site.healthy("app", 2).await.remove(0);
    let mut frozen = None;
    for _ in 0..2 {
        let running = until("a server that passes its probe", async || {
            let process = old.app().filter(|process| Some(*process) != frozen)?;
            (old.api("/v1/member").await["app"] == "Running").then_some(process)
        });
        let running = running.await;
        running.freeze();
        frozen = Some(running);
    }
    site.successor("app", &old).await;
    assert!(site.kubectl(&format!("logs {}", old.name)).await.contains("the liveness probe"));
}

#[tokio::test]
async fn a_pre_stop_hook_that_hangs_is_cut_short_before_the_successor_starts() {
    let site = Site::shared("pre-stop").await;
    let app = Specimen::stateful_set(&site, 2)
        .container("lifecycle: {preStop: {exec: {command: [/specimen, hook, preStop]}}}")
        .workload("spec: {template: {spec: {terminationGracePeriodSeconds: 6}}}")
        .apply(&site)
        .await;
    let [old, new] = &site.healthy("app", 2).await[..] else { unreachable!() };
    http::get(old.address(app.port), "/").await.unwrap();
    app.tell("hang-preStop", true);
    site.plugin("switchover app", "").await.unwrap();
    assert_eq!(http::get(old.address(app.port), "/").await.unwrap(), new.name);
    assert_eq!((app.events("preStop").len(), old.app()), (1, None));
    app.assert_never_ran_twice();
}
