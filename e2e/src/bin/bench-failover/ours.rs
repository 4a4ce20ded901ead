//! Six groups, whose primaries are gathered on one node so that one power cut tries them all.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::join_all;
use tokio::net::TcpSocket;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use understudy_core::Instant;
use understudy_e2e::cluster::{self, OPERATOR_NAMESPACE};
use understudy_e2e::{Load, Member, Process, Site, Specimen, millis, secs};

use crate::Times;

pub(crate) struct Shape {
    pub(crate) size: usize,
    pub(crate) lease: &'static str,
    pub(crate) goal: f64,
}

pub(crate) const GROUPS: [Shape; 6] = [
    Shape { size: 2, lease: "2s", goal: 2.5 },
    Shape { size: 3, lease: "2s", goal: 2.5 },
    Shape { size: 5, lease: "2s", goal: 2.5 },
    Shape { size: 2, lease: "500ms", goal: 0.7 },
    Shape { size: 3, lease: "500ms", goal: 0.7 },
    Shape { size: 5, lease: "500ms", goal: 0.7 },
];

/// Longer than any goal, so that a miss shows as a figure.
const WATCH: std::time::Duration = secs(14);

struct Group {
    site: Site,
    app: Specimen,
    size: usize,
}

pub(crate) struct Groups(Vec<Group>);

#[derive(Default)]
pub(crate) struct Cuts {
    pub(crate) failovers: [Times; GROUPS.len()],
    /// With the active operator alive, and dead.
    pub(crate) endpoints: [Times; 2],
}

impl Groups {
    /// Every group, and the operator, has one pod on each of `n1` and `n2`.
    pub(crate) async fn start() -> Self {
        let site = Site::shared("setup").await;
        for node in ["n1", "n2"] {
            site.kubectl(&format!("label node {node} operator=here")).await;
        }
        cluster::upgrade_chart(&["operator.nodeSelector.operator=here"]).await;
        while let [one, other] = &cluster::operator_is_whole().await[..]
            && one.node == other.node
        {
            site.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete pod {}", one.name)).await;
        }

        let mut groups = Vec::new();
        for Shape { size, lease, .. } in GROUPS {
            let site = Site::shared("bench").await;
            let nodes = &["n1", "n2", "n3", "n4", "n5"][..size];
            let app = Specimen::stateful_set(&site, size)
                .group(&format!("election: {{leaseDuration: {lease}}}"))
                .workload(&format!(
                    "spec: {{template: {{spec: {{affinity: {{nodeAffinity: {{
                       requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [
                         {{matchExpressions: [{{key: kubernetes.io/hostname, operator: In, values: {nodes:?}}}]}}
                       ]}}}}}}}}}}}}"
                ));
            let app = app.apply(&site).await;
            site.healthy("app", size).await;
            groups.push(Group { site, app, size });
        }
        Self(groups)
    }

    /// Of the largest sidecar and the largest supervisor.
    pub(crate) async fn idle_memory(&self) -> (f64, f64) {
        sleep(secs(30)).await;
        let members = join_all(self.0.iter().map(Group::members)).await.concat();
        let largest = |process: fn(&Member) -> Process| {
            members.iter().map(|member| process(member).mebibytes("VmRSS")).fold(0.0, f64::max)
        };
        (largest(Member::sidecar), largest(|member| member.supervisor().unwrap()))
    }

    pub(crate) async fn cut_power(&self, rounds: usize) -> Cuts {
        let mut cuts = Cuts::default();
        for round in 0..rounds {
            cluster::operator_is_whole().await;
            let on_n1 = cluster::active_operator().await.node == "n1";
            let with_operator = round % 2;
            let node = if on_n1 == (with_operator == 1) { "n1" } else { "n2" };
            let loads = join_all(self.0.iter().map(|group| group.load_with_primary_on(node))).await;
            let service = self.0[1].site.service("own").await;
            sleep(secs(3) + millis(rand::random_range(0..1000))).await;

            let before = Instant::now();
            let cut = async { cluster::control(&["crash", node]).await };
            let (last_loss, ()) = tokio::join!(last_lost_connection(service), cut);
            cuts.endpoints[with_operator].0.push(last_loss - before);
            for ((group, (old, load)), times) in self.0.iter().zip(loads).zip(&mut cuts.failovers) {
                let ticks = group.app.events("tick");
                let died = ticks.iter().rfind(|tick| tick.pod == old.name).unwrap().at;
                assert!(died > before, "the primary had moved before the cut");
                let confirmed = load.stop().await.confirmed;
                let first = confirmed.iter().find(|(at, _, pod)| *at > died && *pod != old.name);
                times.0.push(first.expect("a failover").0 - died);
                group.app.assert_never_ran_twice();
            }
            let failovers = cuts.failovers.each_ref().map(|it| it.0[round]);
            eprintln!("power cut {round}: {failovers:.2?}; the Service {:.2?}", last_loss - before);
            cluster::control(&["boot", node]).await;
        }
        cuts
    }

    /// The pauses, and how many writes failed.
    pub(crate) async fn switch_over(&self, rounds: usize) -> (Times, usize) {
        let (group, mut pauses, mut failed) = (&self.0[1], Times::default(), 0);
        for _ in 0..rounds {
            group.members().await;
            let load = Load::start(group.site.service("own").await, &["/write"], secs(10));
            sleep(millis(500)).await;
            group.site.plugin("switchover app", "").await.unwrap();
            sleep(secs(1)).await;
            let outcome = load.stop().await;
            let gaps = outcome.confirmed.array_windows().map(|[before, after]| after.0 - before.0);
            pauses.0.extend(gaps.max());
            failed += outcome.failures.len();
        }
        (pauses, failed)
    }
}

impl Group {
    async fn members(&self) -> Vec<Member> {
        self.site.healthy("app", self.size).await
    }

    /// The primary, and a client that writes through another member.
    async fn load_with_primary_on(&self, node: &str) -> (Member, Load) {
        let (mut here, elsewhere): (Vec<_>, Vec<_>) =
            self.members().await.into_iter().partition(|member| member.node == node);
        let (primary, entry) = (here.remove(0), elsewhere.last().unwrap());
        self.site.plugin(&format!("switchover app --to {}", primary.name), "").await.unwrap();
        (primary, Load::start(entry.address(self.app.port), &["/write"], secs(10)))
    }
}

/// When the last connection was begun that nobody answered.
async fn last_lost_connection(service: SocketAddr) -> Instant {
    // A port that was used before would follow its old conntrack entry, and not the Service's rules.
    static NEXT_PORT: AtomicU16 = AtomicU16::new(16_000);
    let (start, mut attempts) = (Instant::now(), JoinSet::new());
    while Instant::now() < start + WATCH {
        let began = Instant::now();
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::UNSPECIFIED, NEXT_PORT.fetch_add(1, Relaxed)).into()).unwrap();
        attempts.spawn(async move {
            let connected = timeout(millis(900), socket.connect(service)).await;
            (!matches!(connected, Ok(Ok(_)))).then_some(began)
        });
        sleep(millis(25)).await;
    }
    attempts.join_all().await.into_iter().flatten().max().expect("the dead pod was in the Service")
}
