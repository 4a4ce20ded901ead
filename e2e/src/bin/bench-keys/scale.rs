//! Failover and the size of the log, with many sessions and keys.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use understudy_e2e::{Member, Site, millis, secs};

use crate::servers::Servers;
use crate::spread;
use crate::wire::{self, Client};

const SESSIONS: usize = 10_000;
const KEYS: usize = 100_000;
const TIMEOUT: Duration = secs(30);
const FAILOVERS: usize = 5;
const REWRITES: usize = 10;

/// Freezes the primary, and times a write through a replica. The first member leads again after.
async fn failovers(site: &Site, members: &[Member], servers: &Servers) -> [f64; 3] {
    let mut seconds = Vec::new();
    for _ in 0..FAILOVERS {
        let (primary, mut client) = (members[0].sidecar(), servers.client(1, TIMEOUT));
        primary.freeze();
        let start = Instant::now();
        while client.call(&wire::set("/probe")).is_err() {
            let resumed = Client::connect(servers.at(1), TIMEOUT, Some(&client.ticket));
            client = resumed.unwrap_or(client);
        }
        seconds.push(start.elapsed().as_secs_f64());
        primary.thaw();
        site.successor("app", &members[0]).await;
        site.healthy("app", 3).await;
        site.plugin(&format!("switchover app --to {}", members[0].name), "").await.unwrap();
        site.healthy("app", 3).await;
    }
    spread(seconds)
}

/// Pings each session every third of its timeout, as a client would. None may expire.
fn keep_alive(servers: &Servers, server: usize, clients: &mut [Client], done: &AtomicBool) {
    let pause = TIMEOUT / 3 / clients.len().div_ceil(50) as u32;
    while !done.load(SeqCst) {
        for some in clients.chunks_mut(50) {
            some.iter_mut().for_each(|client| _ = client.send(&wire::ping()));
            for client in some {
                let mut answer = client.receive();
                while answer.is_err() {
                    let resumed =
                        Client::connect(servers.at(server), TIMEOUT, Some(&client.ticket));
                    answer = resumed.map(|resumed| *client = resumed);
                }
            }
            thread::sleep(if done.load(SeqCst) { millis(0) } else { pause });
        }
    }
}

pub(crate) async fn run(site: &Site, members: &[Member]) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let servers = &Servers::sidecars(members);
    servers.client(0, TIMEOUT).call(&wire::create("/probe", wire::PERSISTENT)).unwrap();
    let empty = (failovers(site, members, servers).await, servers.mebibytes());

    let paths = || (0..KEYS - SESSIONS).map(|key| format!("/key-{key}"));
    servers.client(0, TIMEOUT).pipeline(paths().map(|it| wire::create(&it, wire::PERSISTENT)), 256);
    let done = std::sync::Arc::new(AtomicBool::new(false));
    let crowds = [1, 2].map(|server| {
        let (servers, done) = (Servers::sidecars(members), done.clone());
        thread::spawn(move || {
            let mut clients = Vec::from_iter((0..SESSIONS / 2).map(|number| {
                let mut client = servers.client(server, TIMEOUT);
                client
                    .call(&wire::create(&format!("/{server}-{number}"), wire::EPHEMERAL))
                    .unwrap();
                client
            }));
            keep_alive(&servers, server, &mut clients, &done);
        })
    });
    let all_there =
        async || (members[0].metric("keys").await.unwrap() >= KEYS as f64).then_some(());
    understudy_e2e::until("every session to have its key", all_there).await;
    let full = (failovers(site, members, servers).await, servers.mebibytes());

    let (mut client, mut largest) = (servers.client(0, TIMEOUT), 0f64);
    let requests = Vec::from_iter(paths().map(|path| wire::set(&path)));
    for some in (0..REWRITES).flat_map(|_| requests.chunks(5000)) {
        client.pipeline(some.iter(), 64);
        largest = largest.max(members[0].metric("log_disk_bytes").await.unwrap());
    }
    all_there().await.expect("no session has expired");
    done.store(true, SeqCst);
    crowds.into_iter().for_each(|crowd| crowd.join().unwrap());

    println!(
        "| Group | Failover, least (s) | Median | Most | Largest sidecar, MiB |\n|---|--:|--:|--:|--:|"
    );
    let crowded = format!("{SESSIONS} connected sessions and {KEYS} keys");
    for (name, ([least, median, most], memory)) in [("Empty", empty), (&crowded, full)] {
        println!("| {name} | {least:.2} | {median:.2} | {most:.2} | {memory:.0} |");
    }
    let [written, largest] =
        [(REWRITES * requests.concat().len()) as f64, largest].map(|bytes| bytes / 1048576.0);
    println!(
        "\nNo session expired. While {written:.0} MiB of further writes went in, the log and its \
         snapshot took at most {largest:.0} MiB of disk, besides 12 MiB of spare files."
    );
}
