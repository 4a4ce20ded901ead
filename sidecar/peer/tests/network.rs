use std::io;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use futures::{SinkExt, StreamExt};
use understudy_peer::{Credentials, Framed, Network, Service, Stream, framed};

fn group() -> Credentials {
    let expires = SystemTime::now() + Duration::from_secs(60);
    Credentials::issue(&[Credentials::MEMBER.into()], expires).unwrap()
}

/// Starts a member that echoes, and returns its address and its end of the network.
fn echo(host: u8, credentials: &Credentials) -> (IpAddr, Network) {
    let ip = IpAddr::from([127, 1, 0, host]);
    let network = Network::new(ip, credentials).unwrap();
    let mut listener = network.listen(Service::ELECTION).unwrap();
    tokio::spawn(async move {
        loop {
            let messages: Framed<Stream, String> = framed(listener.accept().await.0, 64);
            let (replies, requests) = messages.split();
            tokio::spawn(requests.forward(replies));
        }
    });
    (ip, network)
}

async fn call(to: IpAddr, with: &Credentials, service: Service, text: &str) -> io::Result<String> {
    let network = Network::new([127, 0, 0, 1].into(), with).unwrap();
    let mut messages = framed(network.connect(to, service).await?, 1024);
    messages.send(text).await?;
    messages.next().await.ok_or(io::ErrorKind::UnexpectedEof)?
}

#[tokio::test]
async fn another_groups_certificate_is_refused_in_both_directions() {
    let (ours, theirs) = (group(), group());
    let (ip, _) = echo(1, &ours);
    assert_eq!(call(ip, &ours, Service::ELECTION, "hello").await.unwrap(), "hello");

    let their_certificate = Credentials { authorities: ours.authorities.clone(), ..theirs.clone() };
    call(ip, &their_certificate, Service::ELECTION, "hello").await.unwrap_err();
    let their_authority = Credentials { authorities: theirs.authorities, ..ours };
    call(ip, &their_authority, Service::ELECTION, "hello").await.unwrap_err();
}

#[tokio::test]
async fn another_version_and_an_oversized_message_are_refused() {
    let ours = group();
    let (ip, _) = echo(2, &ours);
    let future = Service { protocol: "understudy-election/2", ..Service::ELECTION };
    call(ip, &ours, future, "hello").await.unwrap_err();
    call(ip, &ours, Service::ELECTION, &"x".repeat(65)).await.unwrap_err();
}

#[tokio::test]
async fn rotation_takes_effect_on_the_next_connection() {
    let (old, new) = (group(), group());
    let (ip, network) = echo(3, &old);
    network.rotate(&new).unwrap();
    call(ip, &new, Service::ELECTION, "hello").await.unwrap();
    call(ip, &old, Service::ELECTION, "hello").await.unwrap_err();
}
