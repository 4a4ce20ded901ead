//! ZooKeeper's clients against real sidecars.

use std::collections::BTreeMap;

use tokio::process::Command;
use understudy_crds::sessions::ZOOKEEPER_PORT;
use understudy_e2e::clients::{self, KAZOO_DEFAULT_LOOP, KAZOO_TESTS, java};
use understudy_e2e::cluster::{path, run};
use understudy_e2e::{Member, Relay, Site, Specimen, until};

/// Runs a program of `e2e/clients` against a new group of three, and does what it directs.
async fn play(command: &mut Command) -> String {
    let site = Site::shared("zookeeper").await;
    let spec = "{sessions: {zookeeper: true}, election: {startupQuorum: All}}";
    Specimen::stateful_set(&site, 3).group(spec).apply(&site).await;
    site.healthy("app", 3).await;
    let mut relays = Vec::new();
    for number in 0..3 {
        relays.push(Relay::start(&site, &format!("app-{number}"), ZOOKEEPER_PORT).await);
    }
    let member = async |number| site.member(&format!("app-{number}")).await.unwrap();
    let direct = async |verb: &str, number: usize| match verb {
        "isolate" => member(number).await.cut_from_peers().await,
        "heal" => member(number).await.heal().await,
        "stop" => {
            relays[number].open.send_replace(false);
            site.kubectl(&format!("delete pod app-{number}")).await;
        }
        "start" => {
            site.healthy("app", 3).await;
            relays[number].open.send_replace(true);
        }
        // The kubelet would restart a killed sidecar at once, so they are frozen until "up".
        "down" | "up" => {
            for (number, relay) in relays.iter().enumerate() {
                let sidecar = member(number).await.sidecar();
                if verb == "up" {
                    sidecar.kill()
                } else {
                    sidecar.freeze()
                }
                relay.open.send_replace(verb == "up");
            }
        }
        _ => panic!("cannot {verb}"),
    };
    clients::play(command, &Vec::from_iter(relays.iter().map(|it| it.address)), direct).await
}

#[tokio::test]
#[ignore = "minutes; the same runs in one process by default"]
async fn long_kazoos_own_suite_passes() {
    let output = play(&mut clients::kazoo_suite(KAZOO_DEFAULT_LOOP, 0, 1)).await;
    assert_eq!(clients::passed(&output), KAZOO_TESTS, "{output}");
}

#[tokio::test]
#[ignore = "minutes; the same runs in one process by default"]
async fn long_the_java_client_sees_what_it_sees_of_zookeeper() {
    play(java(&["Differential", "4"]).await.env("SWEPT", "1")).await;
    for scene in ["serversDown", "cableOut", "oneLeaderAfterOutage", "lockThroughFailover", "cache"]
    {
        play(&mut java(&["Scenes", scene]).await).await;
    }
}

/// The example's output so far: each token, and the pod that worked with it.
async fn turns(site: &Site, members: &[Member]) -> BTreeMap<u64, String> {
    let mut turns = BTreeMap::new();
    for member in members {
        let log = site.kubectl(&format!("logs {} -c worker", member.name)).await;
        for token in log.lines().filter_map(|it| it.strip_prefix("working with fencing token ")) {
            assert_eq!(turns.insert(token.parse().unwrap(), member.name.clone()), None);
        }
    }
    turns
}

#[tokio::test]
async fn the_pods_of_the_kazoo_example_take_turns_and_go_on_without_the_primary() {
    let site = Site::shared("kazoo").await;
    run(&mut Command::new(path("e2e/clients/load-kazoo-image")), "").await.unwrap();
    site.apply_example("kazoo-lock/workers.yaml").await;
    let members = site.healthy("workers", 3).await;
    let all_work_after = async |members: &[Member], token| {
        until("each pod to have a turn", async || {
            let turns = turns(&site, members).await.split_off(&(token + 1));
            let all = members.iter().all(|it| turns.values().any(|pod| *pod == it.name));
            turns.into_keys().max().filter(|_| all)
        })
        .await
    };
    let before = all_work_after(&members, 0).await;
    let relay = Relay::start(&site, &members[1].name, ZOOKEEPER_PORT).await;
    let server = relay.address.to_string();
    let mut zkcli = java(&["org.apache.zookeeper.ZooKeeperMain", "-server", &server]).await;
    assert!(clients::run(zkcli.args(["ls", "/locks"])).await.contains("[report]"));

    members[0].cut_from_api_server().await;
    members[0].cut_from_peers().await;
    site.successor("workers", &members[0]).await;
    // A token's upper half is the term in which its holder joined the queue.
    let new_term = site.term("workers").await << 32;
    assert!(new_term > before);
    let after = all_work_after(&members[1..], new_term).await;
    members[0].heal().await;
    all_work_after(&members, after).await;
}
