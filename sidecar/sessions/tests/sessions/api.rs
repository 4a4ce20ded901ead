use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::{join_all, ready};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use understudy_peer::Credentials;
use understudy_sessions::{Exposure, http};
use understudy_store::{Acl, Caller, Command, Create, Grant, Op};

use crate::group;

#[tokio::test]
async fn conditional_writes_go_by_the_etag_which_a_recreated_key_does_not_share() {
    let group = group(2).await;
    let client = group.client(1);
    let create = client.with("if-none-match", "*");
    let first = create.call("PUT /v1/keys/a/b", "1").await.is(201);
    create.call("PUT /v1/keys/a/b", "2").await.is(412);
    let matching = client.with("if-match", first.header("etag").unwrap());
    client.call("DELETE /v1/keys/a", "").await.is(409);
    matching.call("DELETE /v1/keys/a/b", "").await.is(204);
    matching.call("PUT /v1/keys/a/b", "3").await.is(412);
    create.call("PUT /v1/keys/a/b", "4").await.is(201);
    matching.call("PUT /v1/keys/a/b", "5").await.is(412);
    assert_eq!(group.client(0).call("GET /v1/keys/a/b", "").await.text, "4");
    assert_eq!(
        client.call("GET /v1/keys?list", "").await.json()["children"],
        json!(["a", "zookeeper"])
    );
}

#[tokio::test]
async fn a_transaction_does_everything_or_nothing() {
    let group = group(1).await;
    let client = group.client(0);
    let mut events = client.events("/v1/keys/?watch=subtree").await;
    let run = async |operations: Value| {
        client.call("POST /v1/transactions", &json!({"operations": operations}).to_string()).await
    };
    let put = json!({"op": "put", "path": "/a", "valueBase64": "aGk="});
    let failed = run(json!([{"op": "put", "path": "/x"}, {"op": "check", "path": "/b"}])).await;
    assert_eq!(failed.is(404).json()["operation"], 1);
    let done = run(json!([put, {"op": "put", "path": "/a/", "sequential": true}])).await.is(200);
    assert_eq!(done.json()["results"][1]["path"], "/a/0000000000");
    assert_eq!(client.call("GET /v1/keys/a", "").await.text, "hi");
    events.expect("Created /a").await;
    events.expect("Created /a/0000000000").await;
}

#[tokio::test]
async fn bad_input_gets_a_4xx_that_names_the_cause() {
    let group = group(1).await;
    let (huge, long) = ("x".repeat((1 << 20) + 1), format!("PUT /v1/keys/{}", "x".repeat(5000)));
    for (line, body, status, cause) in [
        ("POST /v1/sessions", "{", 400, "EOF while parsing"),
        ("POST /v1/sessions", r#"{"timeout": "soon"}"#, 400, "a duration looks like"),
        ("POST /v1/sessions", r#"{"timeout": "-1s"}"#, 400, "a duration looks like"),
        ("POST /v1/sessions", r#"{"client": "\u001b[2J"}"#, 400, "printable"),
        ("PUT /v1/sessions/12", "", 400, "48 hexadecimal digits"),
        ("PUT /v1/keys/a//b", "", 400, "empty part"),
        ("PUT /v1/keys/a/%2E%2E", "", 400, ". or .."),
        ("PUT /v1/keys/a%00", "", 400, "U+0000"),
        ("GET /v1/keys/%ff", "", 400, "UTF-8"),
        (&long, "", 400, "4096 bytes"),
        ("PUT /v1/keys/a?sesion=1", "", 400, "unknown field `sesion`"),
        ("PUT /v1/keys/a", &huge, 413, "1048576 bytes"),
        ("PUT /v1/keys/zookeeper/a", "", 403, "belong to the server"),
        ("POST /v1/locks/a", "", 400, "missing field `session`"),
        ("POST /v1/transactions", r#"{"operations": [{"op": "move"}]}"#, 400, "unknown variant"),
    ] {
        let answer = group.client(0).call(line, body).await.is(status);
        assert!(answer.json()["message"].as_str().unwrap().contains(cause), "{}", answer.text);
    }
}

#[tokio::test]
async fn http_does_not_bypass_an_acl() {
    let group = group(1).await;
    let client = group.client(0);
    let id = client.open("60s").await;
    client.call(&format!("PUT /v1/sessions/{id}/watches/?mode=subtree"), "").await.is(204);
    let targets = [format!("/v1/sessions/{id}/events"), "/v1/keys/?watch=subtree".into()];
    let streams = [client.events(&targets[0]).await, client.events(&targets[1]).await];

    let acl = Acl::new(vec![Grant { permissions: 31, scheme: "digest".into(), id: "a:b".into() }]);
    let create = Op::Create(Create { acl, ..Create::new("/secret", "1") });
    group.sessions(0).execute(Command::Write(Caller::default(), vec![create])).await.unwrap();
    for line in [
        "GET /v1/keys/secret",
        "GET /v1/keys/secret?list",
        "PUT /v1/keys/secret",
        "PUT /v1/keys/secret/a/b",
    ] {
        client.call(line, "").await.is(403);
    }
    client.call("PUT /v1/keys/public", "").await.is(201);
    for mut events in streams {
        events.expect("Created /public").await;
    }
}

#[tokio::test]
async fn other_pods_need_tls_and_the_token_and_cannot_administer() {
    let mut group = group(1).await;
    let expires = SystemTime::now() + Duration::from_secs(600);
    let credentials = Credentials::issue(&["vault-sessions".into()], expires).unwrap();
    let exposure = Exposure { token: "sesame".into(), tls: credentials.server().unwrap().into() };
    let provider = exposure.tls.crypto_provider().clone();
    let address = group.address(0, 7306);
    let (listener, sessions) =
        (TcpListener::bind(address).await.unwrap(), group.sessions(0).clone());
    group.attach(0, http::serve_exposed(listener, sessions, watch::channel(exposure).1));

    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(credentials.authorities.as_bytes()).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config));
    let client = |token: &str| group.client(0).with("authorization", format!("Bearer {token}"));
    let call = async |token, line| {
        let tcp = TcpStream::connect(address).await.unwrap();
        let tls = connector.connect("vault-sessions".try_into().unwrap(), tcp).await.unwrap();
        client(token).call_over(tls, line, "").await.unwrap()
    };
    call("", "PUT /v1/keys/a").await.is(401);
    call("sesamE", "PUT /v1/keys/a").await.is(401);
    call("sesame", "PUT /v1/keys/a").await.is(201);
    call("sesame", "GET /v1/admin/sessions").await.is(404);
    let plain = TcpStream::connect(address).await.unwrap();
    client("sesame").call_over(plain, "GET /v1/keys/a", "").await.unwrap_err();
}

#[tokio::test]
async fn the_server_takes_exactly_the_methods_and_options_that_the_document_lists() {
    let group = group(1).await;
    let client = group.client(0);
    let text = client.call("GET /v1/openapi.yaml", "").await.is(200).text;
    let document: Value = serde_saphyr::from_str(&text).unwrap();
    for (template, item) in document["paths"].as_object().unwrap() {
        let parts = template.split('/').map(|part| match part {
            "{id}" => client.open("60s").boxed_local(),
            "{number}" => ready("0".repeat(16)).boxed_local(),
            part => ready(part.trim_matches(['{', '}']).to_owned()).boxed_local(),
        });
        let target = join_all(parts).await.join("/");
        for method in ["get", "put", "post", "patch", "delete"] {
            let line = format!("{} {target}", method.to_uppercase());
            let Some(operation) = item.get(method) else {
                client.call(&line, "").await.is(405);
                continue;
            };
            // A bad header keeps the stream of events from starting.
            let answer =
                client.with("last-event-id", "x").call(&format!("{line}?surprise"), "").await;
            let listed = operation["responses"].get(answer.status.to_string());
            assert!(listed.is_some(), "{line} answers {answer:?}");

            let parameters =
                [item, operation].into_iter().filter_map(|it| it["parameters"].as_array());
            let options = parameters.flatten().filter(|parameter| parameter["in"] == "query");
            let documented: BTreeSet<_> = options.filter_map(|it| it["name"].as_str()).collect();
            let accepted = answer.text.split('`').skip(3).step_by(2).collect();
            assert_eq!(documented, accepted, "{line}");
        }
    }
}
