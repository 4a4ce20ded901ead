use futures::future::join_all;
use understudy_e2e::clients::{self, KAZOO_DEFAULT_LOOP, KAZOO_TESTS, python, run};
use understudy_e2e::cluster::path;

use crate::stage::{PORT, Stage};

/// kazoo's tests mostly sleep, so they are shared among this many groups.
const SHARES: usize = 4;

/// Returns how many of the tests in kazoo's suite that `filter` selects have passed.
async fn kazoo_suite(filter: &str) -> usize {
    let shares = (0..SHARES).map(async |share| {
        let output =
            Stage::new().await.play(&mut clients::kazoo_suite(filter, share, SHARES)).await;
        println!("{output}");
        clients::passed(&output)
    });
    join_all(shares).await.into_iter().sum()
}

#[tokio::test]
async fn kazoos_own_suite_passes() {
    assert_eq!(kazoo_suite(KAZOO_DEFAULT_LOOP).await, KAZOO_TESTS);
}

#[tokio::test]
#[ignore = "the same requests again, through kazoo's other two event loops"]
async fn long_kazoos_own_suite_passes_under_gevent_and_eventlet() {
    assert_eq!(kazoo_suite("gevent or eventlet").await, 159);
}

#[tokio::test]
async fn a_client_that_is_ahead_of_an_emptied_group_gets_a_new_session() {
    let mut python = python("python");
    Stage::new().await.play(python.args(["-m", "lost_data"])).await;
}

#[tokio::test]
async fn the_examples_lock_contends_with_that_of_the_http_api() {
    let (mut python, stage) = (python("python"), Stage::new().await);
    let client = stage.0.client(0);
    let lock = format!("/v1/locks/report?session={}", client.open("60s").await);
    let ours = client.call(&format!("POST {lock}"), "").await.is(200).json()["token"].as_u64();
    python
        .arg(path("examples/kazoo-lock/lock.py"))
        .arg("1")
        .env("ZOOKEEPER", stage.0.address(1, PORT).to_string());
    let mut example = std::pin::pin!(run(&mut python));
    let queued = understudy_log::testkit::eventually("it queues", || {
        stage.0.sessions(0).store().key("/locks/report").unwrap().children.len() == 2
    });
    let waited = async {
        queued.await;
        tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    };
    tokio::select! {
        output = &mut example => panic!("it did not wait: {output}"),
        () = waited => client.call(&format!("DELETE {lock}"), "").await.is(204),
    };
    assert!(example.await.split_whitespace().find_map(|word| word.parse().ok()) > ours);
}

#[tokio::test]
async fn schemathesis_finds_no_5xx_and_nothing_undocumented() {
    let (mut schemathesis, mut stage) = (python("schemathesis"), Stage::new().await);
    stage.0.config.send_modify(|config| config.max_timeout = std::time::Duration::MAX);
    let url = format!("http://{}", stage.0.address(1, 7300));
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
    schemathesis.args([
        "run",
        &format!("{url}/v1/openapi.yaml"),
        "--url",
        &url,
        "--checks",
        checks,
    ]);
    schemathesis.args(["--seed=1", "--max-examples=20", "--phases=examples,coverage,fuzzing"]);
    schemathesis.args(["--exclude-path-regex=/events$", "--suppress-health-check=all"]);
    schemathesis.env("SESSION", stage.0.client(0).open("1h").await);
    println!("{}", stage.play(schemathesis.env("SCHEMATHESIS_HOOKS", "schemathesis_hooks")).await);
}
