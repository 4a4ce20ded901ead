//! `sessions.expose`, as another pod uses it: through the Service, with the Secret.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::process::Command;
use tokio::time::sleep;
use understudy_e2e::clients::{self, python};
use understudy_e2e::cluster::run;
use understudy_e2e::{Site, Specimen, millis, secs, until, within};

const EXPOSED: &str = "sessions: {expose: true, zookeeper: true}";

struct Outsider {
    service: SocketAddr,
    authority: NamedTempFile,
    token: String,
}

impl Outsider {
    async fn new(site: &Site) -> Self {
        let service = site.service("app-sessions").await;
        let secret = site.api::<Secret>().get("app-sessions").await.unwrap().data.unwrap();
        let authority = NamedTempFile::new().unwrap();
        std::fs::write(&authority, &secret["ca.crt"].0).unwrap();
        Self { service, authority, token: String::from_utf8(secret["token"].0.clone()).unwrap() }
    }

    /// The status, which is 0 if no answer came, and as much of the body as came in two seconds.
    async fn call(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "-m2", "-w%{http_code}", "-X", method, "-d", body]);
        curl.args(["--oauth2-bearer", &self.token, "--cacert"]).arg(self.authority.path());
        curl.args(["--connect-to", &format!("::{}", self.service)]);
        let output = run(curl.arg(format!("https://app-sessions:7300{path}")), "").await;
        let (Ok(mut output) | Err(mut output)) = output;
        (output.split_off(output.len() - 3).parse().unwrap(), output)
    }

    /// Repeats the call until a member that has a primary answers it.
    async fn insist(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        until(&format!("an answer to {method} {path}"), async || {
            Some(self.call(method, path, body).await).filter(|it| ![0, 503].contains(&it.0))
        })
        .await
    }
}

#[tokio::test]
async fn another_pod_needs_the_token_and_keeps_its_session_while_the_whole_group_is_down() {
    let site = Site::shared("exposed").await;
    Specimen::stateful_set(&site, 3).with_state_volume().await.group(EXPOSED).apply(&site).await;
    site.healthy("app", 3).await;
    let stranger = Outsider { token: "guess".into(), ..Outsider::new(&site).await };
    assert_eq!(stranger.insist("PUT", "/v1/keys/a", "").await.0, 401);
    let client = Outsider::new(&site).await;
    assert_eq!(client.insist("GET", "/v1/admin/sessions", "").await.0, 404);

    let mut kazoo = python("python");
    let zookeeper = SocketAddr::new(client.service.ip(), 2181);
    kazoo.args(["-m", "other_pod", &zookeeper.to_string(), &client.token]);
    clients::run(kazoo.arg(client.authority.path())).await;
    assert_eq!(client.insist("GET", "/v1/keys/from-kazoo", "").await, (200, "hello".into()));

    let (_, session) = client.insist("POST", "/v1/sessions", r#"{"timeout": "5s"}"#).await;
    let id = serde_json::from_str::<Value>(&session).unwrap()["id"].as_str().unwrap().to_owned();
    let session = format!("/v1/sessions/{id}");
    let heartbeats = async {
        while client.call("PUT", &session, "").await.0 != 410 {
            sleep(millis(300)).await;
        }
    };
    let outage = async {
        client.insist("PUT", &format!("/v1/keys/me?session={id}"), "here").await;
        client.insist("PUT", &format!("{session}/watches/config"), "").await;
        site.kubectl("scale statefulset app --replicas=0").await;
        site.kubectl("wait --for=delete pods --all --timeout=90s").await;
        sleep(secs(15)).await;
        site.kubectl("scale statefulset app --replicas=3").await;
        site.healthy("app", 3).await;

        assert_eq!(client.insist("PUT", &session, "").await.0, 204);
        assert_eq!(client.insist("GET", "/v1/keys/me", "").await, (200, "here".into()));
        client.insist("PUT", "/v1/keys/config", "").await;
        let (_, events) = client.insist("GET", &format!("{session}/events"), "").await;
        assert!(events.contains("event: Created"), "{events}");
    };
    tokio::select! {
        () = outage => {}
        () = heartbeats => panic!("the outage has cost the session"),
    }
}

#[tokio::test]
#[ignore = "it waits for the kubelet after each change of a Secret"]
async fn long_exposure_follows_the_spec_and_the_token_without_a_restart() {
    let site = Site::shared("token").await;
    Specimen::stateful_set(&site, 1).apply(&site).await;
    let member = site.healthy("app", 1).await.remove(0);
    let expose =
        |on| format!(r#"patch rg app --type=merge -p {{"spec":{{"sessions":{{"expose":{on}}}}}}}"#);
    let is_open = async || tokio::net::TcpStream::connect(member.address(7306)).await.is_ok();
    assert!(!is_open().await);

    site.kubectl(&expose(true)).await;
    within(secs(180), "the port to open", async || is_open().await.then_some(())).await;
    let old = Outsider::new(&site).await;
    assert_eq!(old.insist("PUT", "/v1/keys/a", "").await.0, 201);

    site.kubectl(r#"patch secret app-sessions -p {"stringData":{"token":"new\n"}}"#).await;
    within(secs(240), "the old token to be refused", async || {
        (old.call("GET", "/v1/keys/a", "").await.0 == 401).then_some(())
    })
    .await;
    assert_eq!(
        Outsider { token: "new".into(), ..old }.insist("GET", "/v1/keys/a", "").await.0,
        200
    );

    site.kubectl(&expose(false)).await;
    until("the port to close", async || (!is_open().await).then_some(())).await;
}
