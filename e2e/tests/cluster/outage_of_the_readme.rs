//! What the README tells a newcomer to do.

use tokio::process::Command;
use understudy_e2e::Site;
use understudy_e2e::cluster::{self, run};

/// The first code block that starts with these words.
fn block(start: &str) -> String {
    let readme = std::fs::read_to_string(cluster::path("README.md")).unwrap();
    let mut blocks = readme.split("```").filter_map(|block| block.split_once('\n'));
    blocks.find(|(_, code)| code.starts_with(start)).expect(start).1.into()
}

#[tokio::test]
async fn its_example_its_commands_and_its_demo_work() {
    let site = Site::exclusive("readme").await;
    site.try_kubectl("apply --dry-run=server -f -", &block("apiVersion")).await.unwrap();

    let script = format!(
        "PATH=$PWD/target/debug:$PATH\n{}kubectl delete -f examples/hello.yaml",
        block("helm")
    );
    let said = run(Command::new("bash").arg("-e").current_dir(cluster::path("")), &script).await;
    assert!(said.as_ref().unwrap().contains("Handover"), "{said:?}");

    run(&mut Command::new(env!("CARGO_BIN_EXE_demo")), "").await.unwrap();
}
