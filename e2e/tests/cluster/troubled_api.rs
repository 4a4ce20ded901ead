//! An API server that is slow or fails, for one namespace's Leases, by way of a webhook.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use understudy_e2e::{Fault, Load, Site, Specimen, cluster, http, secs, until};

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Slow(Duration),
    Status(u16),
}

const NONE: Trouble = Trouble::Slow(Duration::ZERO);

async fn trouble_leases(site: &Site) -> watch::Sender<Trouble> {
    let (trouble, current) = watch::channel(NONE);
    let review = axum::routing::post(async move |Json(mut review): Json<Value>| {
        let (uid, trouble) = (review["request"].take()["uid"].take(), *current.borrow());
        review["response"] = match trouble {
            Trouble::Status(code) => {
                json!({"uid": uid, "allowed": false, "status": {"code": code}})
            }
            Trouble::Slow(delay) => {
                sleep(delay).await;
                json!({"uid": uid, "allowed": true})
            }
        };
        Json(review)
    });
    let pem = |name: &str| std::fs::read(cluster::state().join("pki").join(name)).unwrap();
    let chain = vec![PemObject::from_pem_slice(&pem("api.crt")).unwrap()];
    let key = PemObject::from_pem_slice(&pem("api.key")).unwrap();
    let tls = ServerConfig::builder_with_provider(understudy_peer::crypto());
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls = tls.with_single_cert(chain, key).unwrap();
    let (tls, listener) = (Arc::new(tls), TcpListener::bind((cluster::control_plane_ip(), 0)));
    let listener = listener.await.unwrap();
    let url = format!("https://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            let Ok(stream) = TlsAcceptor::from(tls.clone()).accept(tcp).await else { continue };
            let service = hyper_util::service::TowerToHyperService::new(review.clone());
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(hyper_util::rt::TokioIo::new(stream), service));
        }
    });
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": site.namespace},
        "webhooks": [{
            "name": "trouble.understudy.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"url": url, "caBundle": k8s_openapi::ByteString(pem("ca.crt"))},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": site.namespace}},
            "rules": [{"apiGroups": ["coordination.k8s.io"], "apiVersions": ["v1"],
                       "operations": ["UPDATE"], "resources": ["leases"]}],
        }],
    });
    site.apply(&configuration.to_string()).await;
    trouble
}

#[tokio::test]
async fn errors_disturb_no_healthy_group_and_only_delay_a_failover() {
    let site = Site::shared("troubled").await;
    let trouble = trouble_leases(&site).await;
    let app = Specimen::stateful_set(&site, 2).apply(&site).await;
    // The last is longer than a member waits for an answer.
    for kind in [Trouble::Status(429), Trouble::Status(500), Trouble::Slow(secs(6))] {
        let [old, new] = &site.healthy("app", 2).await[..] else { unreachable!() };
        let load = Load::start(new.address(app.port), &["/write"; 2], secs(40));
        trouble.send_replace(kind);
        sleep(secs(3)).await;
        assert_eq!(load.stop().await.failures, [], "{kind:?}");

        let failed_claims = async || {
            let log = site.kubectl(&format!("logs {} -c understudy", new.name)).await;
            log.matches("cannot use the Lease").count()
        };
        let before = failed_claims().await;
        let fail_over = async {
            until("a failed claim", async || (failed_claims().await > before).then_some(())).await;
            trouble.send_replace(NONE);
            site.successor("app", old).await
        };
        Fault::Isolation.during(&site, "app", old, fail_over).await;
        assert_eq!(http::get(new.address(app.port), "/").await.unwrap(), new.name, "{kind:?}");
    }

    trouble.send_replace(Trouble::Slow(secs(3)));
    let old = site.healthy("app", 2).await.remove(0);
    Fault::Isolation.during(&site, "app", &old, site.successor("app", &old)).await;
    app.assert_never_ran_twice();
}
