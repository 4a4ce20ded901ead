//! Clients that vanish without a FIN.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use understudy_e2e::hosted::{APP, APP_TCP, HTTP, Hosted, TCP, local};
use understudy_e2e::{Loopback, Site, policy, secs};

use crate::traffic::verdict;

#[tokio::test]
async fn a_busy_connection_ends_when_its_client_vanishes_but_not_while_it_is_only_slow()
-> Result<()> {
    let (site, dead_peer) = (Site::shared("vanishing").await, secs(3));
    site.apply(&policy("app", &format!("timeouts: {{deadPeer: {dead_peer:?}}}"))).await;
    let Hosted { members, primary } = Hosted::start(&site).await;
    verdict(&site, "app", "Accepted").await;
    let far = Loopback::of(&members[1]).unwrap();
    let connect = |port, app| {
        let app = primary.enter(|| TcpListener::bind(local(app)))?;
        let mut client = far.enter(|| TcpStream::connect(members[0].address(port)))?;
        client.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")?;
        loop {
            let mut served = app.accept()?.0;
            served.set_read_timeout(Some(secs(50)))?;
            // The sidecar also connects just to see that the app listens.
            if served.read_exact(&mut [0; 30]).is_ok() {
                return anyhow::Ok((client, served));
            }
        }
    };

    // This client reads nothing for longer than the limit, so its window stays shut.
    let (mut slow, mut served) = connect(TCP, APP_TCP)?;
    let sending = thread::spawn(move || served.write_all(&vec![0; 64 << 20]).map(|()| served));
    let (_waiting, mut unanswered) = connect(HTTP, APP)?;
    tokio::time::sleep(dead_peer + secs(1)).await;
    slow.read_exact(&mut vec![0; 64 << 20])?;
    let mut streaming = sending.join().expect("the app panicked")?;

    // Data that is never acknowledged keeps the kernel from sending keepalive probes.
    members[1].drop_packets("output", &format!("tcp dport {{ {HTTP}, {TCP} }}")).await;
    let cut = Instant::now();
    streaming.write_all(b"more")?;
    for served in [&mut streaming, &mut unanswered] {
        _ = served.read_to_end(&mut Vec::new());
        let waited = cut.elapsed();
        assert!(secs(1) < waited && waited < dead_peer + secs(2), "{waited:?}");
    }
    Ok(())
}
