//! Files follow the primary: their delay, their adoption, and what is set aside.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::process::Command;
use tokio::time::sleep_until;
use understudy_crds::names::GROUP_LABEL;
use understudy_e2e::cluster::{self, run};
use understudy_e2e::{Member, Site, Specimen, http, secs, until};

const DELAYS: &str = "
standby: Hot
hooks: {filesChanged: [/specimen, hook, filesChanged]}
files:
  - {path: /data/two, objectRetrievalDelay: 2s}
  - {path: /data/three, objectRetrievalDelay: 3s}
  - {path: /data/four, objectRetrievalDelay: 4s}
";

async fn call(member: &Member, method: &str, path: &str) -> Result<String, String> {
    let url = format!("http://127.0.0.1:7300{path}");
    run(member.command("curl").args(["-fsS", "--noproxy", "*", "-X", method, &url]), "").await
}

/// Changes a file at each of `changes` and asks the replica for it at `asked`, in seconds. Returns
/// when the answer came, and when the file was on the replica's disk.
async fn retrieval(members: &[Member], path: &str, changes: &[u64], asked: u64) -> [Duration; 2] {
    let (start, last) = (Instant::now(), changes.last().unwrap().to_string());
    let at = |second| sleep_until((start + secs(second)).into());
    let change = async {
        for &second in changes {
            at(second).await;
            members[0].write(path, second.to_string());
        }
    };
    let ask = async {
        at(asked).await;
        assert_eq!(
            call(&members[1], "GET", &format!("/v1/objects/data/{path}")).await.unwrap(),
            last
        );
        start.elapsed()
    };
    let look = async {
        assert_eq!(until("the file to be shown", async || members[1].read(path)).await, last);
        start.elapsed()
    };
    let ((), answered, shown) = tokio::join!(change, ask, look);
    [answered, shown]
}

/// For a delay that has passed, one that has not, and one that a second change starts again: the
/// second at which each is due, and what was measured.
async fn retrievals(site: &Site) -> (Specimen, Vec<Member>, Vec<(u64, Duration)>) {
    let app = Specimen::stateful_set(site, 2).with_files().await.group(DELAYS).apply(site).await;
    let members = site.healthy("app", 2).await;
    let (passed, waited, restarted) = tokio::join!(
        retrieval(&members, "three/a", &[0], 4),
        retrieval(&members, "two/a", &[0], 1),
        retrieval(&members, "four/a", &[0, 2], 1),
    );
    let measured = [4, 3, 2, 2, 6, 6].into_iter().zip([passed, waited, restarted].concat());
    (app, members, measured.collect())
}

#[tokio::test]
async fn a_file_is_retrieved_once_it_has_been_left_alone_for_its_paths_delay() {
    let site = Site::shared("delays").await;
    let (app, members, measured) = retrievals(&site).await;
    assert!(measured.iter().all(|(due, at)| at.as_secs() >= *due), "{measured:?}");
    until("the replica's app to be told", async || app.events("filesChanged").pop()).await;
    assert!(app.events("filesChanged").iter().all(|it| it.pod == members[1].name));

    members[0].write("private", "not replicated");
    assert!(
        call(&members[0], "GET", "/v1/objects/data/private").await.unwrap_err().contains("404")
    );
    call(&members[0], "POST", "/v1/flush").await.unwrap();
    site.condition("app", "FilesCurrent", "Current").await;
}

#[tokio::test]
#[ignore = "needs an idle machine"]
async fn long_a_file_is_retrieved_in_the_very_second_in_which_it_is_due() {
    let site = Site::exclusive("seconds").await;
    let (_, _, measured) = retrievals(&site).await;
    println!("{measured:?}");
    assert!(measured.iter().all(|(due, at)| at.as_secs() == *due));
}

#[tokio::test]
async fn a_path_that_running_pods_cannot_reach_is_not_called_replicated() {
    let site = Site::shared("unreached").await;
    Specimen::stateful_set(&site, 1).with_files().await.group("files: null").apply(&site).await;
    site.healthy("app", 1).await;
    site.kubectl(r#"patch rg app --type=merge -p {"spec":{"files":[{"path":"/data"}]}}"#).await;
    assert!(site.condition("app", "FilesCurrent", "RestartNeeded").await.contains("/data"));
    site.kubectl("delete pod app-0").await;
    site.condition("app", "FilesCurrent", "Current").await;
}

/// Two pods that run without Understudy and have these files, and are then labelled.
async fn adopt(site: &Site, contents: [Option<&str>; 2]) -> Specimen {
    let template = |group: Option<&str>, grace: u32| {
        let spec = json!({"terminationGracePeriodSeconds": grace});
        json!({"spec": {"template": {"metadata": {"labels": {GROUP_LABEL: group}}, "spec": spec}}})
    };
    let app = Specimen::stateful_set(site, 2).with_files().await;
    let app = app.workload(&template(None, 1).to_string()).apply(site).await;
    for (pod, content) in ["app-0", "app-1"].into_iter().zip(contents) {
        let pod = until("the pod", async || site.member(pod).await.filter(|it| it.ready)).await;
        content.inspect(|content| pod.write("log", content));
    }
    site.kubectl(&format!("patch statefulset app --patch {}", template(Some("app"), 30))).await;
    app
}

#[tokio::test]
async fn data_is_adopted_from_whichever_pod_has_it_and_an_emptied_member_is_filled() {
    let site = Site::shared("adoption").await;
    let app = adopt(&site, [None, Some("precious")]).await;
    let members = site.healthy("app", 2).await;
    assert_eq!(members[0].name, "app-1");

    site.kubectl("delete --wait=false pvc/state-app-1 pod/app-1").await;
    let primary = site.successor("app", &members[0]).await;
    assert_eq!(http::get(primary.address(app.port), "/ledger/append").await.unwrap(), "precious");
    until("the new volume to be filled", async || {
        let member =
            site.member("app-1").await.filter(|it| it.ready && it.uid != members[0].uid)?;
        member.read("log").filter(|log| log == "precious")
    })
    .await;
}

#[tokio::test]
async fn with_different_data_the_group_waits_for_a_choice_and_sets_the_other_aside() {
    let site = Site::shared("choice").await;
    let app = adopt(&site, [Some("passed over"), Some("chosen")]).await;
    assert!(site.condition("app", "Ready", "DifferentData").await.contains("--force"));
    site.plugin("promote app app-1 --force", "y\n").await.unwrap();
    let members = site.healthy("app", 2).await;
    assert_eq!(http::get(members[1].address(app.port), "/ledger/append").await.unwrap(), "chosen");

    assert!(site.condition("app", "FilesCurrent", "FilesSetAside").await.contains("app-0"));
    until("an Event", async || {
        site.kubectl("events --for rg/app").await.contains("FilesSetAside").then_some(())
    })
    .await;
    let shown = site.plugin("files app", "").await.unwrap();
    println!("{shown}");
    assert!(shown.contains("SET-ASIDE") && shown.contains("/data/log"));

    let archive = cluster::state().join(format!("{}.tar", site.namespace));
    let fetch = format!("files app --fetch app-0 --archive {}", archive.display());
    site.plugin(&fetch, "").await.unwrap();
    assert_eq!(run(Command::new("tar").arg("-xOf").arg(archive), "").await.unwrap(), "passed over");
    site.plugin("files app --clear app-0", "n\n").await.unwrap_err();
    site.plugin("files app --clear app-0", "y\n").await.unwrap();
    site.condition("app", "FilesCurrent", "Current").await;
}
