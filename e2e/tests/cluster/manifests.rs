//! The examples, saved and typed as people do, mean the same or are refused with the cause.

use serde_json::Value;
use tokio::process::Command;
use understudy_e2e::{Site, cluster};

/// The specs that the API server would store.
async fn specs(site: &Site, bytes: &[u8]) -> Result<Vec<Value>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut kubectl = Command::new("kubectl");
    kubectl.args(["-n", &site.namespace, "create", "--dry-run=server", "-o", "json", "-f"]);
    let stored = cluster::run(kubectl.arg(file.path()), "").await?;
    let objects =
        serde_json::Deserializer::from_str(&stored).into_iter::<Value>().map(Result::unwrap);
    Ok(objects.filter(|it| it["apiVersion"] != "v1").map(|it| it["spec"].clone()).collect())
}

#[tokio::test]
async fn line_ends_and_encodings_make_no_difference() {
    let site = Site::shared("saved").await;
    let mut examples = 0;
    for entry in std::fs::read_dir(cluster::path("examples")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|it| it != "yaml") {
            continue;
        }
        let text = std::fs::read_to_string(&path).unwrap();
        let expected = specs(&site, text.as_bytes()).await.unwrap();
        let windows = format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n"));
        let powershell: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [windows.as_bytes(), &powershell] {
            assert_eq!(specs(&site, saved).await.as_ref(), Ok(&expected), "{}", path.display());
        }
        examples += 1;
    }
    assert!(examples >= 3);
}

#[tokio::test]
async fn a_slip_of_case_or_quoting_is_refused_with_the_field() {
    let site = Site::shared("typed").await;
    let hello = std::fs::read_to_string(cluster::path("examples/hello.yaml")).unwrap();
    let expected = specs(&site, hello.as_bytes()).await.unwrap();
    let quoted = hello.replace("name: http", r#""name": 'http'"#);
    assert_eq!(specs(&site, quoted.as_bytes()).await.unwrap(), expected);

    for (typed, cause) in [
        ("name: http, port: '8080'", "spec.ports[0].port"),
        ("name: HTTP, port: 8080", "spec.ports[0].name"),
        ("name: http, Port: 8080", r#"unknown field "spec.ports[0].Port""#),
        ("name: http, port: 8080, protocol: http", r#"supported values: "HTTP", "GRPC", "TCP""#),
        ("name: http, port: 8080, protocol: “HTTP”", "spec.ports[0].protocol"),
    ] {
        let manifest = hello.replace("name: http, port: 8080", typed);
        let error = specs(&site, manifest.as_bytes()).await.expect_err(typed);
        assert!(error.contains(cause), "{typed}: {error}");
    }

    let redis = std::fs::read_to_string(cluster::path("examples/redis.yaml")).unwrap();
    let error =
        specs(&site, redis.replace("standby: Hot", "standby:").as_bytes()).await.unwrap_err();
    assert!(error.contains("set spec.standby to Hot"), "{error}");
}
