//! How long after its timeout a silent holder's lock reaches the next in line.

use std::thread;
use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::Value;
use understudy_crds::names::API_PORT;
use understudy_e2e::{Member, Relay, Site, http, millis, secs};

use crate::servers::Servers;
use crate::{spread, wire};

/// The shortest that ZooKeeper grants.
const TIMEOUT: Duration = secs(4);
const TRIALS: u32 = 20;
/// Spreads the trials over both servers' ticks.
const STAGGER: Duration = millis(137);

fn lateness(last_heartbeat: Instant) -> f64 {
    (last_heartbeat.elapsed().as_secs_f64() - TIMEOUT.as_secs_f64()) * 1000.0
}

fn by_watch(servers: &Servers) -> Vec<f64> {
    let trial = |number: u32| {
        thread::sleep(STAGGER * number);
        let (mut holder, mut waiter) = (servers.client(1, TIMEOUT), servers.client(2, secs(30)));
        let key = format!("/held-{number}");
        holder.call(&wire::create(&key, wire::EPHEMERAL)).unwrap();
        waiter.call(&wire::sync()).and_then(|()| waiter.call(&wire::get(&key, true))).unwrap();
        let last_heartbeat = Instant::now();
        holder.call(&wire::ping()).and_then(|()| waiter.receive()).unwrap();
        lateness(last_heartbeat)
    };
    thread::scope(|scope| {
        let trials = Vec::from_iter((0..TRIALS).map(|number| scope.spawn(move || trial(number))));
        trials.into_iter().map(|trial| trial.join().unwrap()).collect()
    })
}

async fn by_lock(site: &Site, members: &[Member]) -> Vec<f64> {
    let (relay, client) =
        (Relay::start(site, &members[1].name, API_PORT).await, http::Client::new(secs(30)));
    let call = async |method, path: String, body: &str| {
        client.send(method, relay.address, &path, body).await.unwrap()
    };
    let open = async |timeout: Duration| {
        let body = format!(r#"{{"timeout": "{timeout:?}"}}"#);
        let session = call("POST", "/v1/sessions".into(), &body).await;
        serde_json::from_str::<Value>(&session).unwrap()["id"].as_str().unwrap().to_owned()
    };
    let trials = (0..TRIALS).map(async |number| {
        tokio::time::sleep(STAGGER * number).await;
        let (holder, waiter) = (open(TIMEOUT).await, open(secs(30)).await);
        call("POST", format!("/v1/locks/{number}?session={holder}"), "").await;
        let last_heartbeat = Instant::now();
        call("PUT", format!("/v1/sessions/{holder}"), "").await;
        call("POST", format!("/v1/locks/{number}?session={waiter}"), "").await;
        lateness(last_heartbeat)
    });
    join_all(trials).await
}

pub(crate) async fn run(site: &Site, members: &[Member]) {
    let rows = [
        ("Understudy, a lock over HTTP", by_lock(site, members).await),
        ("Understudy, a watch on an ephemeral node", by_watch(&Servers::sidecars(members))),
        ("ZooKeeper, the same watch", by_watch(&Servers::zookeeper(site, members).await)),
    ];
    println!(
        "| Milliseconds after the timeout (goal: 0 to 100) | Least | Median | Most |\n|---|--:|--:|--:|"
    );
    for (name, figures) in rows {
        let [least, median, most] = spread(figures);
        println!("| {name} | {least:.0} | {median:.0} | {most:.0} |");
    }
}
