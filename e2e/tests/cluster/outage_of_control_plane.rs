//! Neither the API server nor the operator is on the data path.

use std::time::Duration;

use tokio::time::sleep;
use understudy_e2e::cluster::{self, OPERATOR_NAMESPACE};
use understudy_e2e::{Fault, Load, Site, Specimen, http, secs, until};

use crate::moves::{WRITES, assert_unnoticed};

async fn serve_without_the_api_server(site: &Site, lasting: Duration) -> Specimen {
    let app = Specimen::stateful_set(site, 3).apply(site).await;
    let primary = site.healthy("app", 3).await.remove(0);
    let restarts = format!("-n {OPERATOR_NAMESPACE} get pods -o jsonpath={{..restartCount}}");
    let before = site.kubectl(&restarts).await;
    let load = Load::start(site.service("own").await, &WRITES, secs(40));

    Fault::ApiRestart.strike(site, "app", &primary, lasting).await;
    sleep(secs(2)).await;
    assert_eq!(site.healthy("app", 3).await[0], primary);
    assert_unnoticed(&app, load).await;
    assert_eq!(app.events("start").len(), 1);
    assert_eq!(site.kubectl(&restarts).await, before, "the operator crashed");
    app
}

#[tokio::test]
async fn a_group_serves_without_the_api_server_and_fails_over_without_the_operator() {
    let site = Site::exclusive("control").await;
    let app = serve_without_the_api_server(&site, secs(6)).await;
    let members = site.healthy("app", 3).await;

    let scale = async |replicas: usize| {
        site.kubectl(&format!("-n {OPERATOR_NAMESPACE} scale deploy --all --replicas={replicas}"))
            .await
    };
    scale(0).await;
    site.kubectl(&format!("-n {OPERATOR_NAMESPACE} wait pods --all --for=delete")).await;
    let newcomer = "run newcomer --image=busybox --dry-run=server -l understudy.dev/group=app";
    let refusal = site.try_kubectl(newcomer, "").await.unwrap_err();
    assert!(refusal.contains("failed calling webhook"), "it must fail closed: {refusal}");

    let answer = until("another member to answer", async || {
        let pod =
            http::Client::new(secs(5)).send("GET", members[1].address(app.port), "/", "").await;
        pod.ok().filter(|pod| *pod != members[0].name)
    });
    let successor = Fault::Isolation.during(&site, "app", &members[0], answer).await;
    scale(2).await;
    cluster::operator_is_whole().await;
    assert_eq!(site.successor("app", &members[0]).await.name, successor);
    app.assert_never_ran_twice();
}

#[tokio::test]
#[ignore = "long"]
async fn long_five_minutes_without_the_api_server() {
    serve_without_the_api_server(&Site::exclusive("no-api").await, secs(300)).await;
}
