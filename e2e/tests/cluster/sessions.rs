//! Sessions, keys and locks over HTTP, as the pod's own containers use them.

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use tokio::time::sleep;
use understudy_crds::names::API_PORT;
use understudy_e2e::{Fault, Member, Relay, Site, Specimen, millis, secs, sized, until};
use understudy_sessions::testkit::{Client, Workload};

/// The three pods of a StatefulSet, each behind a relay to its API.
struct Group {
    site: Site,
    relays: Vec<Relay>,
}

impl Group {
    async fn start(site: Site) -> Self {
        Self::of(Specimen::stateful_set(&site, 3).with_state_volume().await, site).await
    }

    async fn of(specimen: Specimen, site: Site) -> Self {
        specimen.apply(&site).await;
        let mut relays = Vec::new();
        for number in 0..3 {
            relays.push(Relay::start(&site, &format!("app-{number}"), API_PORT).await);
        }
        Self { site, relays }
    }

    fn client(&self, member: &Member) -> Client {
        Client::new(self.relays[member.name["app-".len()..].parse::<usize>().unwrap()].address)
    }

    async fn healthy(&self) -> Vec<Member> {
        self.site.healthy("app", 3).await
    }

    /// Checks the history of a workload that runs through each fault. Member 0 is the primary.
    async fn endure(&self, faults: impl IntoIterator<Item = (Fault, usize)>) {
        let clients = self.healthy().await.iter().map(|it| self.client(it)).collect();
        let workload = Workload::start(clients).await;
        for (fault, victim) in faults {
            let members = self.healthy().await;
            println!("{fault:?} strikes {}; {} leads", members[victim].name, members[0].name);
            let meanwhile = async {
                // Longer than the lease, so that the others go on while the victim may not know.
                sleep(secs(3)).await;
                workload.advances().await;
            };
            fault.during(&self.site, "app", &members[victim], meanwhile).await;
            workload.advances().await;
        }
        self.healthy().await;
        println!("{} confirmed steps are linearizable", workload.finish().await);
    }
}

#[tokio::test]
async fn histories_are_linearizable_while_the_primary_is_moved_frozen_cut_off_and_killed() {
    use Fault::*;
    let faults = [Switchover, FrozenSidecar, Isolation, KilledSidecar].map(|fault| (fault, 0));
    Group::start(Site::shared("histories").await).await.endure(faults).await;
}

/// Each fault strikes the primary, and in the next round a replica.
#[tokio::test]
#[ignore = "minutes"]
async fn long_histories_are_linearizable_under_every_fault() {
    let rounds = 0..sized("HISTORY_ROUNDS", 2) as usize;
    let faults = rounds.flat_map(|round| Fault::ALL.iter().map(move |fault| (*fault, round % 3)));
    Group::start(Site::exclusive("histories").await).await.endure(faults).await;
}

/// Opens a session with an ephemeral key and a lock, both called `name`, and a watch on `/config`.
async fn settle_in(client: &Client, name: &str) -> String {
    let body = format!(r#"{{"timeout": "10s", "client": "{name}"}}"#);
    let session = client.call("POST /v1/sessions", &body).await.is(200).json();
    let id = session["id"].as_str().unwrap();
    client.call(&format!("PUT /v1/keys/{name}?session={id}"), "").await.is(201);
    client.call(&format!("POST /v1/locks/{name}?session={id}"), "").await.is(200);
    client.call(&format!("PUT /v1/sessions/{id}/watches/config"), "").await.is(204);
    id.into()
}

async fn keep_alive(client: &Client, id: &str) -> Infallible {
    loop {
        let status = client.call(&format!("PUT /v1/sessions/{id}"), "").await.status;
        assert_ne!(status, 410, "a session with heartbeats has expired");
        sleep(millis(500)).await;
    }
}

#[tokio::test]
async fn of_two_clients_of_a_member_that_is_cut_off_only_the_one_that_stays_expires() {
    let group = Group::start(Site::shared("cut-off").await).await;
    let (site, members) = (&group.site, group.healthy().await);
    let (cut, other) = (group.client(&members[1]), group.client(&members[2]));
    let (stayer, mover) = (settle_in(&cut, "stayer").await, settle_in(&cut, "mover").await);
    let mut events = cut.events(&format!("/v1/sessions/{stayer}/events")).await;
    events.expect("Connected").await;

    members[1].cut_from_peers().await;
    let story = async {
        events.expect("Disconnected").await;
        let read = cut.call("GET /v1/keys/stayer", "").await.is(200);
        assert_eq!(read.header("understudy-stale"), Some("true"));
        let write = cut.call("PUT /v1/keys/refused", "").await.is(503);
        assert_eq!(write.header("retry-after"), Some("1"));
        other.call(&format!("POST /v1/locks/stayer?session={mover}&wait=60s"), "").await.is(200);
        other.call("GET /v1/keys/stayer", "").await.is(404);
        other.call("PUT /v1/keys/config", "").await.is(201);
        members[1].heal().await;
        assert_eq!(events.next().await.as_deref(), Some("Expired"));
        cut.call(&format!("PUT /v1/sessions/{stayer}"), "").await.is(410);

        other.call("GET /v1/keys/mover", "").await.is(200);
        other.events(&format!("/v1/sessions/{mover}/events")).await.expect("Created /config").await;
        let listing = site.plugin("sessions app", "").await.unwrap();
        assert!(listing.contains("/locks/mover,/locks/stayer"), "{listing}");
        assert_eq!(listing.lines().count(), 2, "{listing}");
        site.plugin(&format!("sessions app --end {}", &mover[..16]), "n\n").await.unwrap_err();
    };
    tokio::select! {
        () = story => {}
        never = keep_alive(&other, &mover) => match never {},
    }
    site.plugin(&format!("sessions app --end {}", &mover[..16]), "y\n").await.unwrap();
    other.call("GET /v1/keys/mover", "").await.is(404);

    let writes_get = async |status| {
        until(&format!("a write to get {status}"), async || {
            (other.call("PUT /v1/keys/config", "").await.status == status).then_some(())
        })
        .await
    };
    site.kubectl(r#"patch rg app --type=merge -p {"spec":{"minInSync":4}}"#).await;
    writes_get(503).await;
    site.kubectl(r#"patch rg app --type=merge -p {"spec":{"minInSync":3}}"#).await;
    writes_get(200).await;
}

#[tokio::test]
async fn a_primary_whose_log_rots_or_whose_disk_fills_gives_way_and_recovers_from_its_peers() {
    let site = Site::shared("bad-disk").await;
    let volumes = "[{name: shared, persistentVolumeClaim: {claimName: shared}}, \
                   {name: state, emptyDir: {medium: Memory, sizeLimit: 16Mi}}]";
    let specimen = Specimen::stateful_set(&site, 3).group("stateVolume: state");
    // A primary that tried to ship its last changes for this long would fail the test.
    let pod = format!("{{volumes: {volumes}, terminationGracePeriodSeconds: 120}}");
    let pod = format!("spec: {{template: {{spec: {pod}}}}}");
    let group = Group::of(specimen.workload(&pod), site).await;
    let volume = |member: &Member| format!("/proc/{}/root/volumes/state", member.sidecar().0);
    let log = |member: &Member| format!("{}/.understudy/state/log", volume(member));

    let rotten = group.healthy().await.remove(0);
    for key in 0..20 {
        group.client(&rotten).call(&format!("PUT /v1/keys/{key}"), "kept").await.is(201);
    }
    let files = fs::read_dir(format!("{}/0000000001", log(&rotten))).unwrap().flatten();
    let segment =
        files.map(|it| it.path()).find(|it| it.extension() == Some("log".as_ref())).unwrap();
    File::options().write(true).open(segment).unwrap().write_all_at(b"rot", 200).unwrap();
    rotten.sidecar().kill();
    group.site.successor("app", &rotten).await;
    let full = group.healthy().await.remove(0);
    assert_eq!(group.client(&rotten).call("GET /v1/keys/19?stale", "").await.text, "kept");
    assert_ne!(fs::read_dir(format!("{}/set-aside", log(&rotten))).unwrap().count(), 0);

    let (ballast, value) = (format!("{}/ballast", volume(&full)), "x".repeat(500_000));
    fs::write(&ballast, vec![1; 16 << 20]).unwrap_err();
    group.client(&full).call("PUT /v1/keys/doubtful", &value).await.is(503);
    let heir = group.client(&group.site.successor("app", &full).await);
    heir.call("PUT /v1/keys/large", &value).await.is(201);
    let refused = group.client(&full).call("PUT /v1/keys/refused", "").await.is(503);
    assert_eq!(refused.json()["error"], "Unavailable");
    let session = heir.open("60s").await;
    group.client(&full).call(&format!("PUT /v1/sessions/{session}"), "").await.is(503);
    until("the member to leave the in-sync set, and say why", async || {
        let status = group.site.status("app").await?;
        let is_out = status.members.iter().any(|it| it.name == full.name && !it.in_sync);
        let is_told = status.conditions.iter().any(|it| it.message.contains("write the log"));
        (is_out && is_told).then_some(())
    })
    .await;
    fs::remove_file(ballast).unwrap();
    group.healthy().await;
    assert!(group.client(&full).call("GET /v1/keys/large", "").await.text == value);
}
