//! Policies, from `kubectl apply` to the member that answers.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use understudy_crds::names::ADMIN_PORT;
use understudy_crds::policy::LoadBalancingPolicy;
use understudy_e2e::{Member, Site, Specimen, cluster, http, policy, secs, until};

const TO_WORKERS: &str = "routes: [{methods: [GET], to: Workers}]";

/// Waits for the policy's condition to have this reason, and returns its message.
pub(crate) async fn verdict(site: &Site, name: &str, reason: &str) -> String {
    until(&format!("{name} to be {reason}"), async || {
        let policy = site.api::<LoadBalancingPolicy>().get(name).await.ok()?;
        let condition = policy.status?.conditions.pop()?;
        let current = condition.observed_generation == policy.metadata.generation;
        (current && condition.reason == reason).then_some(condition.message)
    })
    .await
}

/// One connection, on which any failure fails the test.
struct Connection(SendRequest<Empty<Bytes>>);

impl Connection {
    async fn open(to: SocketAddr) -> Self {
        let socket = TokioIo::new(TcpStream::connect(to).await.unwrap());
        let (sender, driver) = handshake(socket).await.unwrap();
        tokio::spawn(driver);
        Self(sender)
    }

    async fn answering_pod(&mut self) -> String {
        let request = hyper::Request::get("/").header("host", "app").body(Empty::new());
        self.0.ready().await.unwrap();
        let reply = self.0.send_request(request.unwrap()).await.unwrap();
        assert_eq!(reply.status(), 200);
        String::from_utf8(reply.collect().await.unwrap().to_bytes().into()).unwrap()
    }

    /// Waits until ten requests in a row are answered by all of `members`, and by no other.
    async fn comes_to_use(&mut self, why: &str, members: &[Member]) {
        let (expected, since) =
            (members.iter().map(|it| it.name.clone()).collect(), Instant::now());
        until(why, async || {
            let mut pods = BTreeSet::new();
            for _ in 0..10 {
                pods.insert(self.answering_pod().await);
            }
            (pods == expected).then_some(())
        })
        .await;
        println!("{why}: in force after {:.0?}", since.elapsed());
    }
}

#[tokio::test]
async fn policies_are_judged_and_take_effect_on_a_connection_that_stays_open() {
    let site = Site::shared("policy").await;
    for (spec, complaint) in [
        ("affinity: {cookie: a, header: b}", "set exactly one of"),
        ("routes: [{pathPrefix: /a/*, to: Any}]", "no wildcard"),
        ("retry: {initialDelay: 2s}", "must not be longer than maxDelay"),
        ("timeouts: {deadPeer: 1s}", "2s"),
    ] {
        let error = site.try_kubectl("apply -f -", &policy("bad", spec)).await.unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
    site.apply(&policy("lost", "port: grpc")).await;
    verdict(&site, "lost", "GroupNotFound").await;

    let app = Specimen::stateful_set(&site, 3).group("standby: Hot").apply(&site).await;
    let members = site.healthy("app", 3).await;
    let (primary, workers) = members.split_at(1);
    assert!(verdict(&site, "lost", "PortNotFound").await.ends_with("one of: http"));
    let mut client = Connection::open(workers[0].address(app.port)).await;
    client.comes_to_use("no policy", primary).await;

    site.apply(&policy("first", TO_WORKERS)).await;
    client.comes_to_use("a new policy", workers).await;
    let writer = http::Client::new(secs(40));
    let written = writer.send("POST", workers[0].address(app.port), "/write", "1").await;
    assert_eq!(written.unwrap(), primary[0].name);

    site.apply(&policy("second", "routes: [{to: Any}]")).await;
    assert!(verdict(&site, "second", "Conflicted").await.contains(r#""first""#));
    client.comes_to_use("the older policy", workers).await;
    site.apply(&policy("first", &format!("enabled: false, {TO_WORKERS}"))).await;
    client.comes_to_use("a disabled policy", primary).await;
    site.kubectl("delete lbp first").await;
    client.comes_to_use("the remaining policy", &members).await;
    verdict(&site, "second", "Accepted").await;
    site.kubectl("delete lbp second").await;
    client.comes_to_use("the last deletion", primary).await;
}

#[tokio::test]
async fn factors_and_the_apps_own_report_steer_work_and_show_in_status_metrics_and_logs() {
    let site = Site::shared("load").await;
    let spec = format!("method: LoadFactor, workerThreads: 4, accessLog: true, {TO_WORKERS}");
    site.apply(&policy("app", &spec)).await;
    let app = Specimen::stateful_set(&site, 3).group("standby: Hot").apply(&site).await;
    let members = site.healthy("app", 3).await;
    let [entry, one, other] = &members[..] else { unreachable!() };
    let mut client = Connection::open(entry.address(app.port)).await;
    client.comes_to_use("equal loads", &members[1..]).await;

    let factor = "understudy.dev/performance-factor";
    site.kubectl(&format!("annotate --overwrite node {} {factor}=1.3", one.node)).await;
    client.comes_to_use("a node's factor", &members[2..]).await;
    site.kubectl(&format!("annotate pod {} {factor}=0.5", one.name)).await;
    client.comes_to_use("a pod's factor", &members[1..2]).await;
    site.kubectl(&format!("annotate node {} {factor}-", one.node)).await;

    let report = async || {
        let mut curl = one.command("curl");
        curl.args(["-fsS", "--noproxy", "*", "-XPUT", "-d@-", "http://127.0.0.1:7300/v1/load"]);
        cluster::run(&mut curl, r#"{"queuedTasks": 12}"#).await.unwrap()
    };
    report().await;
    client.comes_to_use("the app's report", &members[2..]).await;
    until("the load to show in the status and the metrics", async || {
        report().await;
        let status = site.plugin("status app", "").await.unwrap();
        let metrics = http::get(one.address(ADMIN_PORT), "/metrics").await.unwrap();
        let row = status.lines().find(|row| row.starts_with(&one.name))?;
        (row.contains(" 1.50 (x0.5) ") && metrics.contains("understudy_proxy_load_factor 1.5\n"))
            .then_some(())
    })
    .await;

    let metrics = http::get(entry.address(ADMIN_PORT), "/metrics").await.unwrap();
    let served = r#"understudy_proxy_requests_total{port="http",code="2xx"} "#;
    let served = metrics.lines().find_map(|line| line.strip_prefix(served)).unwrap();
    until("a line in the log for each request", async || {
        let log = site.kubectl(&format!("logs {} -c understudy", entry.name)).await;
        let lines: Vec<_> = log.lines().filter(|it| it.contains(r#""target":"access""#)).collect();
        let last: serde_json::Value = serde_json::from_str(lines.last()?).unwrap();
        (lines.len().to_string() == served && last["member"] == *other.name).then_some(())
    })
    .await;
}

#[tokio::test]
async fn the_pool_example_spreads_jobs_and_finishes_them_when_a_worker_or_the_controller_dies() {
    let site = Site::shared("pool").await;
    site.apply_example("workers.yaml").await;
    let members = site.healthy("pool", 4).await;
    // The controller that took six jobs, and how many of them each worker did.
    let batch = async |to: SocketAddr| {
        let client = http::Client::new(secs(40));
        let reply = client.send("POST", to, "/cgi-bin/batch", "a b c d e f").await.unwrap();
        let mut pods = reply.lines().map(|line| line.split(' ').nth(1).unwrap().to_owned());
        let (controller, mut jobs) = (pods.next().unwrap(), BTreeMap::<_, u32>::new());
        pods.for_each(|pod| *jobs.entry(pod).or_default() += 1);
        assert_eq!(jobs.values().sum::<u32>(), 6, "{reply}");
        (controller, jobs)
    };
    let service = site.service("pool").await;
    let even = members[1..].iter().map(|worker| (worker.name.clone(), 2)).collect();
    let expected = (members[0].name.clone(), even);
    until("an even spread", async || (batch(service).await == expected).then_some(())).await;

    let (entry, victim) = (members[1].address(28080), &members[3]);
    let killed = Cell::new(false);
    let killing = async {
        until("the victim to have a job", async || victim.process("sleep")).await;
        victim.sidecar().kill();
        killed.set(true);
    };
    let working = until("the kill", async || (batch(entry).await, killed.get().then_some(())).1);
    tokio::join!(working, killing);

    site.healthy("pool", 4).await;
    let controller = members[0].sidecar();
    controller.freeze();
    let successor = site.successor("pool", &members[0]).await;
    let (new, jobs) = batch(entry).await;
    controller.thaw();
    assert_eq!(new, successor.name);
    assert!(!jobs.contains_key(&new) && !jobs.contains_key(&members[0].name), "{jobs:?}");
}

#[tokio::test]
async fn a_failing_app_is_retried_within_the_budget_and_only_on_the_chosen_status() {
    let site = Site::shared("budget").await;
    let retry = "retry: {statusCodes: [503], maxRetries: 5, initialDelay: 1ms, jitter: 0ms, budgetPercent: 20}";
    site.apply(&policy("app", retry)).await;
    let app = Specimen::stateful_set(&site, 2).apply(&site).await;
    let members = site.healthy("app", 2).await;
    let client = http::Client::new(secs(40));
    let fail = async |path, status| {
        let failure = client.send("GET", members[1].address(app.port), path, "").await.unwrap_err();
        assert!(failure.to_string().starts_with(status), "{failure}");
    };
    let retries =
        async |member: usize| members[member].metric("proxy_retries_total").await.unwrap_or(0.0);
    app.tell("fail-health", true);
    until("the policy", async || {
        (fail("/health", "503").await, retries(1).await > 0.0).1.then_some(())
    })
    .await;

    let before = retries(1).await;
    for _ in 0..500 {
        fail("/health", "503").await;
    }
    let after = retries(1).await;
    assert!((50.0..=100.0).contains(&(after - before)), "{before}, then {after}");
    for _ in 0..100 {
        fail("/nowhere", "404").await;
    }
    assert_eq!([retries(0).await, retries(1).await], [0.0, after]);
}

#[tokio::test]
async fn ten_thousand_idle_slow_and_oversized_requests_cost_the_primary_little_memory_and_no_term()
{
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let site = Site::shared("crowd").await;
    let app = Specimen::stateful_set(&site, 2).apply(&site).await;
    let primary = site.healthy("app", 2).await.remove(0);
    let (term, sidecar) = (site.term("app").await, primary.sidecar());
    let before = sidecar.mebibytes("VmRSS");

    let head = |length| format!("GET / HTTP/1.1\r\nHost: app\r\nLong: {}", "x".repeat(length));
    let starts = [String::new(), head(10), head(10) + "\r\n\r\n", head(60_000), head(70_000)];
    let mut crowd = Vec::new();
    for batch in 0..100 {
        for start in starts.iter().cycle().take(100) {
            let mut socket = TcpStream::connect(primary.address(app.port)).await.unwrap();
            _ = socket.write_all(start.as_bytes()).await;
            crowd.push(socket);
        }
        let answer = http::get(primary.address(app.port), "/").await;
        assert_eq!(answer.unwrap(), primary.name, "after batch {batch}");
    }
    for slow in crowd.iter_mut().skip(1).step_by(100) {
        let mut status = [0; 12];
        slow.write_all(b"\r\n\r\n").await.unwrap();
        slow.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
    let grown = sidecar.mebibytes("VmHWM") - before;
    println!("the sidecar grew by {grown:.0} MiB");
    assert!(grown < 120.0, "the sidecar grew by {grown} MiB");
    assert_eq!((site.term("app").await, primary.sidecar()), (term, sidecar));
}
