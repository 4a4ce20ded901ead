use std::collections::BTreeSet;
use std::time::Instant;

use http::{HeaderName, Method, Request};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use understudy_proxy::{Affinity, AppLoad, Balancing, Destination, Policy, Route};

use crate::app::Body;
use crate::client::{app_of, get, post, read_head};
use crate::group::{Group, Pod, far_off, ms, soon, until};

pub(crate) fn everything_to(to: Destination) -> Policy {
    let routes = vec![Route { methods: Vec::new(), path_prefix: "/".into(), to }];
    Policy { routes, ..Policy::default() }
}

fn by_load() -> Policy {
    Policy { balancing: Balancing::LoadFactor, ..everything_to(Destination::Workers) }
}

/// A primary and `workers` workers, which every member has heard from.
pub(crate) async fn pool(workers: u8, policy: &Policy) -> Group {
    let group = Group::start(workers + 1).await;
    group.pods.iter().for_each(|pod| pod.proxy.set_worker_ready(true));
    group.set_policy(&everything_to(Destination::Workers));
    for entry in &group.pods {
        entry.comes_to_use(&Vec::from_iter(1..=usize::from(workers))).await;
    }
    group.set_policy(policy);
    group.pods.iter().for_each(|pod| pod.app.forget());
    group
}

impl Pod {
    /// The apps that answer a dozen requests, one after the other.
    async fn uses(&self, request: impl Fn() -> Request<Body>) -> Vec<usize> {
        let mut apps = BTreeSet::new();
        for _ in 0..12 {
            apps.insert(app_of(&self.call(request()).await));
        }
        Vec::from_iter(apps)
    }

    async fn comes_to_use(&self, apps: &[usize]) {
        soon(async {
            while self.uses(|| get("/")).await != apps {
                tokio::time::sleep(ms(50)).await;
            }
        })
        .await;
    }
}

fn get_with(name: &'static str, value: &str) -> Request<Body> {
    let mut request = get("/");
    request.headers_mut().insert(name, value.parse().unwrap());
    request
}

#[tokio::test]
async fn routes_send_requests_to_the_primary_to_workers_in_turn_or_to_any() {
    let route =
        |prefix: &str, to| Route { methods: vec![Method::GET], path_prefix: prefix.into(), to };
    let routes = vec![route("/any", Destination::Any), route("/jobs", Destination::Workers)];
    let group = pool(2, &Policy { routes, ..Policy::default() }).await;
    for entry in &group.pods {
        assert_eq!(entry.uses(|| get("/jobs/1")).await, [1, 2]);
    }
    assert_eq!(group.deliveries(), [0, 18, 18]);
    assert_eq!(group[1].uses(|| get("/any")).await, [0, 1, 2]);
    assert_eq!(group[1].uses(|| post("/jobs", "x")).await, [0]);
    assert_eq!(group[1].uses(|| get("/jobs/../admin")).await, [0]);
    assert_eq!(group[1].uses(|| get_with("understudy-job", "worker http")).await, [0]);

    group.set_policy(&everything_to(Destination::Workers));
    assert_eq!(group[0].stream().await.1 + group[0].stream().await.1, 1 + 2);
}

#[tokio::test]
async fn of_two_equally_loaded_workers_the_one_without_a_factor_of_1_3_gets_the_next_job() {
    let group = pool(2, &everything_to(Destination::Workers)).await;
    group[1].proxy.set_performance_factor(1.3);
    let _busy = [(); 4].map(|()| group[0].send(get("/wait")));
    until(|| group.deliveries() == [0, 2, 2]).await;
    assert_eq!(group[0].uses(|| get("/")).await, [1, 2]);

    group.set_policy(&by_load());
    assert_eq!(group[0].uses(|| get("/")).await, [2]);
    assert_eq!([1, 2].map(|worker| group[worker].metric("proxy_load_factor")), [2.6, 2.0]);
}

#[tokio::test]
async fn a_far_slower_worker_is_spared_while_the_other_is_free_unless_that_one_only_refuses() {
    for (status, used) in [(200, &[1][..]), (404, &[1, 2])] {
        let group = Group::start(3).await;
        group.pods.iter().for_each(|pod| pod.proxy.set_worker_ready(true));
        group.set_policy(&everything_to(Destination::Workers));
        group[1].app.answer_with(status);
        soon(async {
            while group.deliveries()[1..].contains(&0) {
                group[0].call(get("/")).await;
            }
        })
        .await;
        group.pods.iter().for_each(|pod| pod.app.forget());

        let (start, mut jobs) = (Instant::now(), JoinSet::new());
        group[1].app.proceed(16);
        (0..32).for_each(|_| _ = jobs.spawn(group[0].send(get("/wait"))));
        for _ in 0..16 {
            jobs.join_next().await;
        }
        until(|| group.deliveries() == [0, 16, 16]).await;
        tokio::time::sleep(4 * start.elapsed() + ms(50)).await;
        group[2].app.proceed(16);
        jobs.join_all().await;

        group.set_policy(&by_load());
        group[1].app.answer_with(200);
        let first = [group[0].call(get("/")).await, group[0].call(get("/")).await];
        assert_eq!(Vec::from_iter(BTreeSet::from_iter(first.iter().map(app_of))), used);
    }
}

#[tokio::test]
async fn what_an_app_reports_steers_every_entry_point() {
    let group = pool(2, &by_load()).await;
    group[2].proxy.report_load(AppLoad { queued_tasks: 5, ..AppLoad::default() });
    for entry in &group.pods {
        entry.comes_to_use(&[1]).await;
    }
}

#[tokio::test]
async fn bursts_at_several_entry_points_do_not_herd_onto_the_least_loaded_worker() {
    let group = pool(3, &by_load()).await;
    for worker in [2, 3] {
        group[worker].proxy.report_load(AppLoad { queued_tasks: 1, ..AppLoad::default() });
    }
    for entry in &group.pods {
        entry.comes_to_use(&[1]).await;
    }
    group.pods.iter().for_each(|pod| pod.app.forget());
    let _burst: Vec<_> = (0..120).map(|job| group[job % 4].send(get("/wait"))).collect();
    until(|| group.deliveries().iter().sum::<usize>() == 120).await;
    let shares = group.deliveries();
    assert!(shares[1..].iter().all(|share| (25..=55).contains(share)), "{shares:?}");
}

#[tokio::test]
async fn unready_lagging_and_leaving_workers_get_nothing_and_then_the_primary_does_the_work() {
    let group = pool(3, &everything_to(Destination::Workers)).await;
    group[1].proxy.set_worker_ready(false);
    assert_eq!(group[0].uses(|| post("/", "x")).await, [2, 3]);
    group.tell(|view| _ = view.in_sync.remove(&group[2].member.id));
    assert_eq!(group[0].uses(|| post("/", "x")).await, [3]);
    group[3].proxy.leave();
    assert_eq!(group[0].uses(|| post("/", "x")).await, [0]);

    group[1].proxy.set_worker_ready(true);
    group.tell(|view| _ = view.in_sync.insert(group[2].member.id));
    group[0].comes_to_use(&[1, 2]).await;
}

#[tokio::test]
async fn a_worker_whose_report_is_stale_attracts_nothing() {
    let group = pool(2, &by_load()).await;
    group[2].proxy.report_load(AppLoad { queued_tasks: 100, ..AppLoad::default() });
    group[0].comes_to_use(&[1]).await;
    let frozen = group[1].freeze();
    tokio::time::sleep(ms(1600)).await;
    assert_eq!(group[0].uses(|| post("/", "x")).await, [2]);
    drop(frozen);
    group[0].comes_to_use(&[1]).await;
}

#[tokio::test]
async fn worker_routes_go_on_without_a_primary() {
    let group = pool(2, &everything_to(Destination::Workers)).await;
    assert!(group[0].proxy.drain(far_off()).await);
    group.release(0);
    assert_eq!(group[0].uses(|| get("/")).await, [1, 2]);
}

#[tokio::test]
async fn affinity_by_header_or_address_is_the_same_at_every_entry_point() {
    let header = Affinity::Header(HeaderName::from_static("user"));
    let group = pool(3, &Policy { affinity: Some(header), ..by_load() }).await;
    let homes = async |entry: usize| {
        let mut homes = Vec::new();
        for user in 0..20 {
            homes.push(app_of(&group[entry].call(get_with("user", &user.to_string())).await));
        }
        homes
    };
    let before = homes(0).await;
    assert_eq!(BTreeSet::from_iter(&before).len(), 3);
    assert_eq!(homes(2).await, before);
    group[3].proxy.leave();
    let after = homes(1).await;
    assert!(before.iter().zip(after).all(|(old, new)| (*old == new) != (*old == 3)));

    group.set_policy(&Policy { affinity: Some(Affinity::ClientIp), ..by_load() });
    let home = group[0].uses(|| get("/")).await;
    assert_eq!((home.len(), group[1].uses(|| get("/")).await), (1, home));
}

#[tokio::test]
async fn a_cookie_keeps_a_client_with_its_worker_and_is_replaced_when_that_leaves() {
    let affinity = Some(Affinity::Cookie("route".into()));
    let group = pool(3, &Policy { affinity, ..by_load() }).await;
    let visit = async |entry: usize, cookie: &str| {
        let reply = group[entry].call(get_with("cookie", cookie)).await;
        let set = reply.headers().get("set-cookie").map(|it| it.to_str().unwrap());
        (app_of(&reply), set.map(|set| set.split(';').next().unwrap().to_owned()))
    };
    let (home, Some(cookie)) = visit(0, "other=1").await else { panic!("no cookie") };
    for entry in [0, 1, 2, 3, 0, 0] {
        assert_eq!(visit(entry, &cookie).await, (home, None));
    }
    group[home].proxy.set_worker_ready(false);
    let (new_home, Some(cookie)) = visit(0, &cookie).await else { panic!("no new cookie") };
    group[home].proxy.set_worker_ready(true);
    assert_ne!(new_home, home);
    assert_eq!(visit(home, &cookie).await, (new_home, None));
}

#[tokio::test]
async fn a_worker_killed_under_load_fails_no_idempotent_request() {
    for whole_pod in [false, true] {
        let mut group = pool(3, &by_load()).await;
        let mut requests = JoinSet::new();
        for job in 0..600 {
            let body = format!("job {job}");
            let path = if job < 570 { "/" } else { "/wait" };
            let reply =
                group[job % 3].send(crate::client::request(Method::PUT, path, body.clone()));
            requests.spawn(async move { assert_eq!(reply.await.unwrap().body(), &body) });
            if job < 570 && job % 30 == 29 {
                std::mem::take(&mut requests).join_all().await;
            }
        }
        until(|| group.deliveries().iter().sum::<usize>() == 600).await;
        if whole_pod {
            group.pods[3].exit()
        } else {
            group[3].app.kill().await
        }
        [1, 2].into_iter().for_each(|worker| group[worker].app.proceed(30));
        requests.join_all().await;
        assert!(group.deliveries().iter().sum::<usize>() > 600);
        assert!(group[0].uses(|| post("/", "x")).await.iter().all(|app| [1, 2].contains(app)));
    }
}

#[tokio::test]
async fn a_worker_that_fails_fast_is_rested_until_it_recovers() {
    let group = pool(2, &everything_to(Destination::Workers)).await;
    group[1].app.answer_with(503);
    for _ in 0..100 {
        group[0].call(get("/")).await;
    }
    assert!(group.deliveries()[1] < 12, "{:?}", group.deliveries());
    group[1].app.answer_with(200);
    group[0].comes_to_use(&[1, 2]).await;
}

#[tokio::test]
async fn the_jobs_of_a_killed_worker_all_move_though_they_are_more_than_the_budget() {
    let mut group = pool(2, &everything_to(Destination::Workers)).await;
    let jobs: Vec<_> = (0..200).map(|_| group[0].send(get("/wait"))).collect();
    until(|| group.deliveries() == [0, 100, 100]).await;
    group.pods[2].exit();
    group[1].app.proceed(200);
    for job in jobs {
        assert_eq!(app_of(&job.await.unwrap()), 1);
    }
}

#[tokio::test]
async fn a_broken_upload_moves_no_other_clients_session() {
    let policy = Policy { affinity: Some(Affinity::ClientIp), ..by_load() };
    let group = pool(2, &policy).await;
    let home = app_of(&group[0].call(get("/")).await);
    for _ in 0..10 {
        let seen = group.deliveries()[home];
        let head = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";
        let mut upload = group[0].say(head).await;
        until(|| group.deliveries()[home] > seen).await;
        upload.write_all(b"not a chunk\r\n").await.unwrap();
        assert!(read_head(&mut upload).await.starts_with("HTTP/1.1 400"));
        assert_eq!(app_of(&group[0].call(get("/")).await), home);
    }
}
