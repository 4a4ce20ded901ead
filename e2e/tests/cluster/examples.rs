//! The files in `examples/`, as they are.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use understudy_e2e::cluster::run;
use understudy_e2e::{Fault, Member, Process, Site, http, millis, secs, until};

#[tokio::test]
async fn hello_answers_from_its_primary_and_the_scheduler_runs_on_one_pod_at_a_time() {
    let site = Site::shared("examples").await;
    site.apply_example("hello.yaml").await;
    site.apply_example("scheduler.yaml").await;
    let primary = site.healthy("hello", 3).await.remove(0);
    let greeting = http::get(site.service("hello").await, "/").await.unwrap();
    assert_eq!(greeting, format!("Hello from {}\n", primary.name));

    let [old, new] = &site.healthy("scheduler", 2).await[..] else { unreachable!() };
    let term = site.term("scheduler").await;
    let ran = async |on: &Member, term: u64| {
        site.kubectl(&format!("logs {}", on.name)).await.find(&format!("job in term {term}"))
    };
    until("the job", async || ran(old, term).await).await;
    assert_eq!(new.app(), None);
    site.kubectl(&format!("delete pod {} --wait=false", old.name)).await;
    until("the job to move", async || ran(new, term + 1).await).await;
    assert_eq!(old.app(), None);
}

async fn redis(at: SocketAddr, words: &str) -> Result<String, String> {
    let mut client = Command::new("redis-cli");
    client.args(["-e", "-h", &at.ip().to_string(), "-p", &at.port().to_string()]);
    Ok(run(client.args(words.split(' ')), "").await?.trim().into())
}

/// The reply to `INCR`, if it is an acknowledgement.
async fn increment(connection: &mut BufReader<TcpStream>) -> Option<u64> {
    let mut reply = String::new();
    connection.write_all(b"INCR counter\r\n").await.ok()?;
    timeout(secs(40), connection.read_line(&mut reply)).await.ok()?.ok()?;
    reply.strip_prefix(':')?.trim().parse().ok()
}

/// Every member's Redis has the counter.
async fn replicated(members: &[Member]) {
    for member in members {
        until("Redis to copy its data", async || {
            redis(member.address(6379), "EXISTS counter").await.ok().filter(|it| it == "1")
        })
        .await;
    }
}

#[tokio::test]
async fn redis_loses_no_write_in_a_planned_move_and_a_thawed_primary_acknowledges_none() {
    let site = Site::shared("redis").await;
    site.apply_example("redis.yaml").await;
    let members = site.healthy("redis", 3).await;
    let service = site.service("redis").await;
    redis(service, "SET counter 0").await.unwrap();
    replicated(&members).await;

    let done = AtomicBool::new(false);
    let write = async {
        let mut last = 0;
        while !done.load(Ordering::Relaxed) {
            let mut connection = BufReader::new(TcpStream::connect(service).await.unwrap());
            while let Some(count) = increment(&mut connection).await
                && !done.load(Ordering::Relaxed)
            {
                assert!(count > last, "the counter went back from {last} to {count}");
                last = count;
                sleep(millis(1)).await;
            }
        }
        last
    };
    let switch_over = async {
        for _ in 0..2 {
            sleep(millis(500)).await;
            site.plugin("switchover redis", "").await.unwrap();
        }
        redis(service, "SET moved 1").await.unwrap();
        sleep(millis(500)).await;
        done.store(true, Ordering::Relaxed);
    };
    let (acknowledged, ()) = tokio::join!(write, switch_over);
    let count = async || redis(service, "GET counter").await.unwrap().parse::<u64>().unwrap();
    assert!(acknowledged > 0 && count().await >= acknowledged);

    // As in a pause of the whole VM, the supervisor cannot help.
    let members = site.healthy("redis", 3).await;
    let old = &members[0];
    let mut open = BufReader::new(TcpStream::connect(old.address(26379)).await.unwrap());
    increment(&mut open).await.unwrap();
    let processes = [old.sidecar(), old.supervisor().unwrap(), old.app().unwrap()];
    processes.into_iter().for_each(Process::freeze);
    let thaw = async {
        site.successor("redis", old).await;
        processes.into_iter().rev().for_each(Process::thaw);
    };
    assert_eq!(tokio::join!(increment(&mut open), thaw).0, None);

    // A primary that comes back empty must not be copied.
    let members = site.healthy("redis", 3).await;
    replicated(&members).await;
    members[0].app().unwrap().kill();
    site.successor("redis", &members[0]).await;
    replicated(&members).await;

    // Nor when its whole container is new, and it cannot hand over for now.
    let members = site.healthy("redis", 3).await;
    let restart = async {
        let old = members[0].supervisor().unwrap();
        old.kill();
        until("a new container", async || members[0].supervisor().filter(|new| *new != old)).await;
        sleep(secs(6)).await;
        assert_eq!(members[0].app(), None);
    };
    Fault::NoApi.during(&site, "redis", &members[0], restart).await;
    site.successor("redis", &members[0]).await;
    replicated(&members).await;
    assert!(count().await >= acknowledged);
}
