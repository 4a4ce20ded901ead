use futures::future::join_all;
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::stage::{PORT, Stage, run};

const ENVIRONMENT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/python");
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/python");
const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/kazoo-lock/lock.py");

/// kazoo's tests mostly sleep, so they are shared among this many groups.
const SHARES: usize = 4;

async fn tool(name: &str) -> Command {
    static INSTALLED: OnceCell<String> = OnceCell::const_new();
    let command = |name: &str| Command::new(format!("{ENVIRONMENT}/bin/{name}"));
    let install = async || {
        if !std::fs::exists(format!("{ENVIRONMENT}/bin/pip")).unwrap() {
            run(Command::new("python3").args(["-m", "venv", ENVIRONMENT])).await;
        }
        run(command("pip").args(["install", "-qr", "requirements.txt"]).current_dir(SOURCES)).await
    };
    INSTALLED.get_or_init(install).await;
    let mut command = command(name);
    command.env("PYTHONPATH", SOURCES).env("PYTHONPYCACHEPREFIX", format!("{ENVIRONMENT}/cache"));
    command
}

/// Returns how many of the tests in kazoo's suite that `filter` selects have passed.
async fn kazoo_suite(filter: &str) -> usize {
    let shares = (0..SHARES).map(async |share| {
        let mut pytest = tool("pytest").await;
        pytest.args([
            "-q",
            "-rsf",
            "--disable-warnings",
            "-p",
            "group_plugin",
            "-p",
            "no:cacheprovider",
            "-p",
            "no:schemathesis",
        ]);
        pytest
            .args(["--pyargs", "kazoo.tests", "-k", filter])
            .env("SHARE", format!("{share}/{SHARES}"));
        pytest.env("CI", "1").env("ZOOKEEPER_VERSION", "3.8.0");
        let output = Stage::new().await.play(&mut pytest).await;
        println!("{output}");
        let (before, _) = output.rsplit_once(" passed").unwrap();
        before.rsplit([' ', '\n']).next().unwrap().parse::<usize>().unwrap()
    });
    join_all(shares).await.into_iter().sum()
}

#[tokio::test]
async fn kazoos_own_suite_passes() {
    assert_eq!(kazoo_suite("not gevent and not eventlet").await, 230);
}

#[tokio::test]
#[ignore = "the same requests again, through kazoo's other two event loops"]
async fn kazoos_own_suite_passes_under_gevent_and_eventlet() {
    assert_eq!(kazoo_suite("gevent or eventlet").await, 159);
}

#[tokio::test]
async fn a_client_that_is_ahead_of_an_emptied_group_gets_a_new_session() {
    let mut python = tool("python").await;
    Stage::new().await.play(python.args(["-m", "lost_data"])).await;
}

#[tokio::test]
async fn the_examples_lock_contends_with_that_of_the_http_api() {
    let (mut python, stage) = (tool("python").await, Stage::new().await);
    let client = stage.0.client(0);
    let lock = format!("/v1/locks/report?session={}", client.open("60s").await);
    let ours = client.call(&format!("POST {lock}"), "").await.is(200).json()["token"].as_u64();
    python.args([EXAMPLE, "1"]).env("ZOOKEEPER", stage.0.address(1, PORT).to_string());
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
    let (mut schemathesis, mut stage) = (tool("schemathesis").await, Stage::new().await);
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

#[tokio::test]
async fn our_python_is_clean_and_typed() {
    run(tool("ruff").await.args(["check", "--no-cache", SOURCES, EXAMPLE])).await;
    let mut mypy = tool("mypy").await;
    mypy.args(["--disallow-untyped-defs", "--ignore-missing-imports", "--follow-imports=skip"]);
    run(mypy.args(["--cache-dir", &format!("{ENVIRONMENT}/mypy"), SOURCES, EXAMPLE])).await;
}
