use serde_json::Value;
use understudy_supervisor::{Action, PLAN_VARIABLE, Plan};

use super::*;

const POD: &str = "
metadata: {name: vault-0, ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: vault, uid: u, controller: true}]}
spec:
  securityContext: {runAsUser: 1000}
  volumes: [{name: data, persistentVolumeClaim: {claimName: data-vault-0}}]
  containers:
    - name: app
      command: [serve]
      args: [--fast]
      env: [{name: DB, value: main}]
      ports: [{name: web, containerPort: 8080}, {name: metrics, containerPort: 9090}]
      readinessProbe: {httpGet: {port: web, path: /ready}}
      livenessProbe: {exec: {command: [check, '$(DB)', '$$(DB)', '$HOME']}}
      lifecycle: {preStop: {sleep: {seconds: 9}}}
";
const GROUP: &str = "{ports: [{name: http, port: 8080}], stateVolume: data}";

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

fn group(changes: &str) -> ReplicationGroup {
    let mut spec = yaml(GROUP);
    json_patch::merge(&mut spec, &yaml(changes));
    ReplicationGroup::new("vault", serde_json::from_value(spec).unwrap())
}

/// The example pod, with the field at each pointer set.
fn pod(changes: &[(&str, &str)]) -> Pod {
    let mut pod = yaml(POD);
    for (path, value) in changes {
        let patch = json!([{"op": "add", "path": path, "value": yaml(value)}]);
        json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(patch).unwrap())
            .unwrap();
    }
    serde_json::from_value(pod).unwrap()
}

fn injected(pod: &Pod, group: &ReplicationGroup) -> (Container, Container) {
    let spec = inject(pod, group, &SidecarConfig::default()).unwrap().spec.unwrap();
    (spec.containers[0].clone(), spec.init_containers.unwrap().pop().unwrap())
}

fn variable<T: serde::de::DeserializeOwned>(container: &Container, name: &str) -> T {
    let variable = container.env.iter().flatten().find(|it| it.name == name).unwrap();
    let text = variable.value.as_ref().unwrap();
    assert!(!text.contains('$'), "the kubelet would expand {text}");
    serde_json::from_str(text).unwrap()
}

#[test]
fn injecting_twice_is_injecting_once() {
    let once = inject(&pod(&[]), &group("{}"), &SidecarConfig::default()).unwrap();
    assert_eq!(inject(&once, &group("{}"), &SidecarConfig::default()), Ok(once));
}

#[test]
fn the_supervisor_goes_before_the_command_of_the_container_or_else_of_the_group() {
    let group = group("{command: [/entrypoint]}");
    let (app, _) = injected(&pod(&[]), &group);
    assert_eq!(app.command.unwrap(), ["/.understudy/supervisor", "serve"]);
    let (app, _) = injected(&pod(&[("/spec/containers/0/command", "[]")]), &group);
    assert_eq!(app.command.unwrap(), ["/.understudy/supervisor", "/entrypoint"]);
    assert_eq!(app.args.unwrap(), ["--fast"]);
}

#[test]
fn another_containers_probe_keeps_its_port_when_the_name_moves() {
    let front = "{name: front, ports: [{name: edge, containerPort: 80}], livenessProbe: {tcpSocket: {port: edge}}}";
    let group = group("{container: app, ports: [{name: http, port: 80}]}");
    let pod = inject(&pod(&[("/spec/containers/1", front)]), &group, &SidecarConfig::default());
    assert_eq!(
        json!(pod.unwrap())["spec"]["containers"][1]["livenessProbe"]["tcpSocket"]["port"],
        80
    );
}

#[test]
fn the_name_of_a_group_port_moves_to_the_sidecar_and_other_names_stay() {
    let (app, sidecar) = injected(&pod(&[]), &group("{}"));
    assert_eq!(
        json!(app.ports),
        yaml("[{containerPort: 8080}, {name: metrics, containerPort: 9090}]")
    );
    assert_eq!(json!(sidecar.ports)[0], yaml("{name: web, containerPort: 28080}"));
}

#[test]
fn probes_and_hooks_pass_to_the_supervisor_with_names_and_variables_resolved() {
    let (app, sidecar) = injected(&pod(&[]), &group("{}"));
    assert_eq!((&app.readiness_probe, &app.liveness_probe), (&None, &None));
    let plan: Plan = variable(&app, PLAN_VARIABLE);
    assert!(matches!(plan.readiness.unwrap().action, Action::Http { port: 8080, .. }));
    let words = ["check", "main", "$(DB)", "$HOME"].map(String::from).into();
    assert_eq!(plan.liveness.unwrap().action, Action::Exec(words));
    let settings: PodSettings = variable(&sidecar, PodSettings::VARIABLE);
    assert_eq!((plan.pre_stop, settings.linger), (None, Duration::from_secs(9)));
}

#[test]
fn what_cannot_be_made_safe_is_refused() {
    let refusal = |path, value, changes| {
        inject(&pod(&[(path, value)]), &group(changes), &SidecarConfig::default()).unwrap_err()
    };
    let setuid = "{capabilities: {drop: [ALL], add: [SETUID]}}";
    let taken = Refusal::ListenerTaken { name: "http".into(), port: 28080 };
    for (path, value, expected) in [
        ("/spec/shareProcessNamespace", "true", Refusal::SharedProcesses("shareProcessNamespace")),
        ("/spec/hostPID", "true", Refusal::SharedProcesses("hostPID")),
        ("/spec/hostNetwork", "true", Refusal::HostNetwork),
        ("/spec/restartPolicy", "Never", Refusal::RestartPolicy("Never".into())),
        ("/spec/containers/0/command", "[]", Refusal::NoCommand("app".into())),
        ("/spec/containers/0/securityContext", setuid, Refusal::CannotSignal("app".into())),
        ("/spec/containers/0/ports/0/name", "other", Refusal::UnknownPort("web".into())),
        ("/spec/containers/0/ports/-", "{containerPort: 7301}", Refusal::ReservedPort(7301)),
        ("/spec/containers/0/ports/-", "{containerPort: 28080}", taken),
        ("/spec/containers/-", "{name: understudy}", Refusal::NameTaken),
        ("/spec/securityContext", "{}", Refusal::UnknownUser("data".into())),
        ("/spec/volumes", "[{name: data, secret: {}}]", Refusal::NoStateVolume("data".into())),
        ("/metadata/name", "vault-1", Refusal::SharedClaim("data-vault-0".into())),
        (
            "/metadata/annotations",
            "{understudy.dev/priority: high}",
            Refusal::Priority("high".into()),
        ),
    ] {
        assert_eq!(refusal(path, value, "{}"), expected);
    }
    let expected = Refusal::NoContainer("web".into());
    assert_eq!(refusal("/metadata/name", "vault-0", "{container: web}"), expected);
}

#[test]
fn only_settings_that_are_fixed_in_the_pod_change_the_fingerprint() {
    let fingerprint = |changes| fingerprint(&group(changes).spec, &SidecarConfig::default());
    assert_eq!(fingerprint("{election: {leaseDuration: 5s}}"), fingerprint("{}"));
    assert_ne!(fingerprint("{standby: Hot}"), fingerprint("{}"));
}

const FILES: &str = "{stateVolume: null, files: [{path: /data/db}]}";
const DATA: (&str, &str) = ("/spec/containers/0/volumeMounts", "[{name: data, mountPath: /data}]");

#[test]
fn the_volume_of_the_files_holds_the_state_and_only_root_gets_capabilities_for_them() {
    let capabilities = |sidecar: Container| sidecar.security_context.unwrap().capabilities.unwrap();
    let (_, sidecar) = injected(&pod(&[DATA]), &group(FILES));
    let settings: PodSettings = variable(&sidecar, PodSettings::VARIABLE);
    assert_eq!(settings.state_claim.unwrap(), "data-vault-0");
    assert_eq!(settings.mounts[0].volume, Some("/volumes/data".into()));
    assert_eq!(capabilities(sidecar).add, None);

    let root =
        ("/spec/containers/0/securityContext", "{runAsUser: 0, capabilities: {drop: [FSETID]}}");
    let (_, sidecar) = injected(&pod(&[DATA, root]), &group(FILES));
    assert_eq!(capabilities(sidecar).add.unwrap(), ["CHOWN", "DAC_OVERRIDE", "FOWNER"]);
}

#[test]
fn files_that_could_not_be_replicated_are_refused() {
    let refusal = |changes: &[(&str, &str)]| {
        inject(&pod(&[&[DATA], changes].concat()), &group(FILES), &SidecarConfig::default())
            .unwrap_err()
    };
    let nowhere = || Refusal::NoFilesVolume("/data/db".into());
    let inside = Refusal::ClaimInsideFiles { path: "/data/db/big".into(), pattern: "/big".into() };
    for (path, value, expected) in [
        ("/spec/containers/0/volumeMounts/0/mountPath", "/dat", nowhere()),
        ("/spec/containers/0/volumeMounts/0/readOnly", "true", nowhere()),
        (
            "/spec/containers/0/volumeMounts/0/subPathExpr",
            "$(DB)",
            Refusal::SubPathExpression("/data/db".into()),
        ),
        (
            "/spec/containers/0/volumeMounts/-",
            "{name: data, mountPath: /data/db/big, subPath: big}",
            inside,
        ),
        (
            "/spec/volumes",
            "[{name: data, hostPath: {path: /srv}}]",
            Refusal::SharedVolume("data".into()),
        ),
        ("/spec/securityContext", "{fsGroup: 1000}", Refusal::UnknownUser("data".into())),
        ("/metadata/name", "vault-1", Refusal::SharedClaim("data-vault-0".into())),
    ] {
        assert_eq!(refusal(&[(path, value)]), expected);
    }
}
