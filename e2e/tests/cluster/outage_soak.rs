//! Half an hour with every feature on, and a random fault every 20 s.

use rand::prelude::*;
use tokio::process::Command;
use tokio::time::{MissedTickBehavior, interval};
use understudy_crds::names::API_PORT;
use understudy_e2e::cluster::run;
use understudy_e2e::ledger::{Confirmed, KINDS};
use understudy_e2e::{Fault, Load, Member, Relay, Site, Specimen, millis, secs, sized};
use understudy_sessions::testkit::{Client, Workload};

const GROUP: &str = "{standby: Hot, sessions: {zookeeper: true, expose: true},
    hooks: {promote: [/specimen, hook, promote], follow: [/specimen, hook, follow]}}";
const POLICY: &str = "{apiVersion: understudy.dev/v1alpha1, kind: LoadBalancingPolicy,
    metadata: {name: app},
    spec: {group: app, method: LoadFactor, routes: [{pathPrefix: /work, to: Workers}]}}";
/// No fault ends this member's sidecar, so that whatever it leaks adds up.
const VETERAN: &str = "app-0";
const MEASURES: [&str; 3] = ["MiB resident", "descriptors", "MiB of bookkeeping on disk"];

async fn measure(member: &Member) -> [f64; 3] {
    let sidecar = member.sidecar();
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", sidecar.0)).unwrap().count();
    // What is set aside is the user's, and stays until they clear it.
    let mut du = Command::new("du");
    let used = run(du.args(["-sk", "--exclude=*aside*"]).arg(member.data(".understudy")), "").await;
    let used = used.unwrap_or_else(|a_file_went_meanwhile| a_file_went_meanwhile);
    let kibibytes: f64 = used.split_whitespace().next().unwrap().parse().unwrap();
    [sidecar.mebibytes("VmRSS"), descriptors as f64, kibibytes / 1024.0]
}

#[tokio::test]
#[ignore = "half an hour"]
async fn long_soak() {
    let site = Site::exclusive("soak").await;
    let app = Specimen::stateful_set(&site, 3).with_files().await.group(GROUP).apply(&site).await;
    site.apply(POLICY).await;
    site.healthy("app", 3).await;
    let veteran = site.member(VETERAN).await.unwrap();
    let (process, service) = (veteran.sidecar(), site.service("own").await);

    let mut relays = Vec::new();
    for number in 0..3 {
        relays.push(Relay::start(&site, &format!("app-{number}"), API_PORT).await);
    }
    let keys = Workload::start(relays.iter().map(|it| Client::new(it.address)).collect()).await;
    let paths = KINDS.map(|kind| format!("/ledger/{kind}"));
    let files = Load::start(service, &paths.each_ref().map(String::as_str), secs(3));
    let writes = Load::start(service, &["/write"], secs(3));
    let jobs = Load::start(service, &["/work"], secs(3));

    let (mut rng, mut samples) = (StdRng::seed_from_u64(sized("SEED", 0)), Vec::new());
    let mut pace = interval(secs(20));
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for round in 0..sized("FAULTS", 90) {
        pace.tick().await;
        let members = site.healthy("app", 3).await;
        keys.advances().await;
        samples.push(measure(&veteran).await);
        let fault = *Fault::ALL.choose(&mut rng).unwrap();
        let fatal = matches!(fault, Fault::KilledSidecar | Fault::DeletedPod | Fault::PowerCut);
        let spared = |it: &&Member| fatal && it.node == veteran.node;
        let victims = [0, 0, 1, 2].map(|rank| &members[rank]).into_iter().filter(|it| !spared(it));
        let victim = victims.choose(&mut rng).unwrap();
        println!("{round}: {:.1?}; {fault:?} of {}", samples[round as usize], victim.name);
        fault.strike(&site, "app", victim, millis(rng.random_range(200..6000))).await;
    }

    site.healthy("app", 3).await;
    let mut confirmed = Confirmed::default();
    confirmed.add(&files.stop().await);
    for kind in KINDS {
        assert_eq!(confirmed.missing(service, kind).await, 0, "{kind}");
    }
    println!("none of {:?} confirmed writes is lost", KINDS.map(|kind| confirmed.count(kind)));
    assert!(!jobs.stop().await.confirmed.is_empty());
    app.assert_delivered_once(&writes.stop().await);
    app.assert_only_the_last_promoted_took_writes();

    assert_eq!(veteran.sidecar(), process);
    let (earlier, later) = samples.split_at(samples.len() / 2);
    for (index, name) in MEASURES.iter().enumerate() {
        let peak = |half: &[[f64; 3]]| half.iter().map(|it| it[index]).fold(0.0, f64::max);
        println!(
            "{name}: {:.1} in the first half, {:.1} in the second",
            peak(earlier),
            peak(later)
        );
        assert!(peak(later) <= peak(earlier) * 1.25, "{name} grew");
    }
    println!("{} confirmed steps on keys and locks are linearizable", keys.finish().await);
}
