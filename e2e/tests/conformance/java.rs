use futures::future::join_all;
use understudy_e2e::clients::java;

use crate::stage::{PORT, Stage};

async fn scene(name: &str) {
    let mut scene = java(&["Scenes", name]).await;
    Stage::new().await.play(&mut scene).await;
}

/// `DIFFERENTIAL_SEEDS` sets how many runs of 500 operations there are.
#[tokio::test]
async fn random_operations_get_what_they_get_from_zookeeper() {
    let seeds = std::env::var("DIFFERENTIAL_SEEDS").unwrap_or("2".into());
    let mut differential = java(&["Differential", &seeds]).await;
    Stage::new().await.play(&mut differential).await;
}

/// They mostly wait, so they share their time.
#[tokio::test]
async fn outages_and_cut_cables_show_as_they_do_with_zookeeper() {
    join_all(["serversDown", "cableOut", "oneLeaderAfterOutage", "lockThroughFailover"].map(scene))
        .await;
}

#[tokio::test]
async fn curators_cache_sees_each_change_and_stays_connected() {
    scene("cache").await;
}

#[tokio::test]
async fn zkcli_and_http_share_their_keys() {
    let mut stage = Stage::new().await;
    stage.0.client(0).call("PUT /v1/keys/from/http", "greetings").await.is(201);
    let server = stage.0.address(1, PORT).to_string();
    let mut zkcli = async |words: &[&str]| {
        let mut command = java(&["org.apache.zookeeper.ZooKeeperMain", "-server", &server]).await;
        stage.play(command.args(words)).await
    };
    assert!(zkcli(&["get", "-s", "/from/http"]).await.contains("greetings"));
    zkcli(&["create", "/from/zkcli", "hello"]).await;
    assert!(zkcli(&["ls", "/from"]).await.contains("[http, zkcli]"));
    assert_eq!(stage.0.client(2).call("GET /v1/keys/from/zkcli", "").await.text, "hello");
}
