//! What no client library would send on purpose.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use understudy_e2e::jute::{int, request, sized};
use understudy_log::testkit::eventually;
use understudy_peer::Credentials;
use understudy_sessions::Exposure;

use crate::stage::{PORT, Stage};

const NO_AUTH: i32 = -102;
const NEW: (i64, Bytes) = (0, Bytes::new());

fn create_ephemeral(path: &str) -> Vec<u8> {
    request(1, &[sized(path), int(-1), int(1), int(31), sized("world"), sized("anyone"), int(1)])
}

fn exists(path: &str) -> Vec<u8> {
    request(3, &[sized(path), vec![0]])
}

fn auth(credential: &str) -> Vec<u8> {
    request(100, &[int(0), sized("digest"), sized(credential)])
}

struct Wire {
    socket: TcpStream,
    /// The id is zero if the server said that the session has expired.
    ticket: (i64, Bytes),
}

impl Wire {
    async fn connect(address: SocketAddr, timeout: i32, (id, secret): &(i64, Bytes)) -> Self {
        let mut wire = Self { socket: TcpStream::connect(address).await.unwrap(), ticket: NEW };
        let hello = [vec![0; 12], int(timeout), id.to_be_bytes().into(), sized(secret)].concat();
        wire.socket.write_all(&sized(hello)).await.unwrap();
        let mut reply = wire.frame().await.unwrap().split_off(8);
        wire.ticket = (reply.get_i64(), reply.split_off(4));
        wire
    }

    async fn frame(&mut self) -> Option<Bytes> {
        let mut frame = vec![0; self.socket.read_u32().await.ok()? as usize];
        self.socket.read_exact(&mut frame).await.ok()?;
        Some(frame.into())
    }

    /// The error code of the next reply, or `None` if the connection is closed.
    async fn call(&mut self, bytes: &[u8]) -> Option<i32> {
        self.socket.write_all(bytes).await.ok()?;
        Some(self.frame().await?.split_off(12).get_i32())
    }
}

async fn four_letters(address: SocketAddr, word: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
    socket.write_all(format!("{word}\n").as_bytes()).await.unwrap();
    socket.read_to_string(&mut answer).await.unwrap();
    answer
}

#[tokio::test]
async fn a_reconnect_gets_its_own_session_or_is_told_that_it_has_expired() {
    let stage = Stage::new().await;
    let at = |member| stage.0.address(member, PORT);
    let mut first = Wire::connect(at(0), 60_000, &NEW).await;
    assert_eq!(first.call(&create_ephemeral("/me")).await, Some(0));

    let wrong_password = (first.ticket.0, vec![7; 16].into());
    assert_eq!(Wire::connect(at(1), 60_000, &wrong_password).await.ticket.0, 0);
    assert_eq!(first.call(&exists("/me")).await, Some(0));

    let mut second = Wire::connect(at(2), 2000, &first.ticket).await;
    assert_eq!((second.call(&exists("/me")).await, &second.ticket), (Some(0), &first.ticket));
    assert_eq!(first.call(&create_ephemeral("/late")).await, None);

    assert_eq!(second.frame().await, None, "silence ends the session, and that the connection");
    for member in 0..3 {
        assert_eq!(Wire::connect(at(member), 2000, &first.ticket).await.ticket.0, 0);
        let mut again = Wire::connect(at(member), 60_000, &NEW).await;
        assert_eq!(again.call(&create_ephemeral("/me")).await, Some(0));
        assert_eq!(again.call(&request(-11, &[])).await, Some(0));
    }
}

#[tokio::test]
async fn a_client_that_moves_to_a_lagging_member_sees_nothing_older_and_gets_its_missed_event() {
    let stage = Stage::new().await;
    stage.0.isolate(2);
    let mut first = Wire::connect(stage.0.address(0, PORT), 60_000, &NEW).await;
    assert_eq!(first.call(&create_ephemeral("/me")).await, Some(0));
    stage.0.heal(2);
    let mut second = Wire::connect(stage.0.address(2, PORT), 60_000, &first.ticket).await;
    assert_eq!(second.call(&exists("/me")).await, Some(0));

    let restore = request(101, &[vec![0; 8], int(0), int(1), sized("/me"), int(0)]);
    second.socket.write_all(&restore).await.unwrap();
    let created = [int(1), int(3), sized("/me")].concat();
    assert_eq!(second.frame().await.unwrap()[16..], created);
}

#[tokio::test]
async fn a_create_behind_a_close_leaves_nothing() {
    let stage = Stage::new().await;
    let mut wire = Wire::connect(stage.0.address(1, PORT), 60_000, &NEW).await;
    let pipeline = [create_ephemeral("/before"), request(-11, &[]), create_ephemeral("/after")];
    assert_eq!(wire.call(&pipeline.concat()).await, Some(0));
    assert_eq!((wire.call(&[]).await, wire.call(&[]).await), (Some(0), None));
    assert_eq!(
        stage.0.client(2).call("GET /v1/keys?list", "").await.json()["children"].to_string(),
        r#"["zookeeper"]"#
    );
}

#[tokio::test]
async fn a_member_with_no_primary_answers_no_ping_but_a_planned_move_goes_unnoticed() {
    let stage = Stage::new().await;
    let address = stage.0.address(1, PORT);
    let mut wire = Wire::connect(address, 60_000, &NEW).await;
    let create = create_ephemeral("/me");
    let (created, ()) = tokio::join!(wire.call(&create), stage.0.switch_to(2));
    assert_eq!((created, wire.call(&request(11, &[])).await), (Some(0), Some(0)));
    assert!(four_letters(address, "srvr").await.contains("Mode: follower"));

    stage.0.isolate(1);
    eventually("it notices", || !stage.0.sessions(1).has_primary()).await;
    assert_eq!(wire.call(&request(11, &[])).await, None);
    assert!(four_letters(address, "srvr").await.contains("not currently serving"));
}

#[tokio::test]
async fn what_is_not_served_gets_zookeepers_own_error() {
    let stage = Stage::new().await;
    for (bytes, error) in [
        (request(16, &[]), Some(-123)),
        (request(102, &[int(0)]), Some(-115)),
        (create_ephemeral("/zookeeper/quota/a"), Some(-6)),
        (request(999, &[]), Some(-6)),
        (request(1, &[int(i32::MAX)]), None),
        (int(1 << 20), None),
    ] {
        let mut wire = Wire::connect(stage.0.address(0, PORT), 60_000, &NEW).await;
        assert_eq!(wire.call(&bytes).await, error);
    }
}

#[tokio::test]
async fn another_pod_can_do_nothing_without_the_token() {
    let mut stage = Stage::new().await;
    let expires = SystemTime::now() + Duration::from_secs(600);
    let tls = Credentials::issue(&["localhost".into()], expires).unwrap().server().unwrap().into();
    let exposure = watch::channel(Exposure { token: "sesame".into(), tls }).1;
    let (address, sessions) = (stage.0.address(1, PORT + 1), stage.0.sessions(1).clone());
    let listener = TcpListener::bind(address).await.unwrap();
    stage.0.attach(1, understudy_zookeeper::serve_exposed(listener, sessions, exposure));

    let entries = stage.0.log(0).last();
    let mut wire = Wire::connect(address, 60_000, &NEW).await;
    assert_eq!(wire.call(&auth("alice:sesame")).await, Some(0));
    assert_eq!(wire.call(&exists("/")).await, Some(NO_AUTH));
    assert_eq!(wire.call(&create_ephemeral("/a")).await, Some(NO_AUTH));
    assert_eq!(
        (wire.call(&auth("understudy:guess")).await, wire.frame().await),
        (Some(-115), None)
    );
    assert_eq!(Wire::connect(address, 60_000, &wire.ticket).await.ticket.0, 0);
    assert!(four_letters(address, "mntr").await.contains("not in the whitelist"));
    assert_eq!(stage.0.log(0).last(), entries, "a stranger has caused a write");

    let mut wire = Wire::connect(address, 60_000, &NEW).await;
    assert_eq!(wire.call(&auth("understudy:sesame")).await, Some(0));
    assert_eq!(wire.call(&create_ephemeral("/a")).await, Some(0));
    let mut resumed = Wire::connect(address, 60_000, &wire.ticket).await;
    assert_eq!(resumed.call(&exists("/a")).await, Some(NO_AUTH));
}
