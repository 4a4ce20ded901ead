//! The sidecar container and its volumes.

use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapProjection, Container, ContainerPort, EnvVar, HTTPGetAction, KeyToPath,
    LocalObjectReference, PodSpec, Probe, ProjectedVolumeSource, SeccompProfile, SecretProjection,
    SecurityContext, Volume, VolumeMount, VolumeProjection,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use understudy_crds::PodSettings;
use understudy_crds::names::{
    ADMIN_PORT, CREDENTIALS_DIRECTORY, LOG_LEVEL_ANNOTATION, SIDECAR_CONTAINER, object_name,
    pull_secret_name, secret,
};

use super::state::{self, State};
use super::{app, field_variable, json_variable};
use crate::config::SidecarConfig;

pub(super) const SUPERVISOR_VOLUME: &str = "understudy-supervisor";
const CREDENTIALS_VOLUME: &str = "understudy-credentials";

/// Left to itself, glibc gives each thread a heap, and each keeps what its largest burst needed.
const ALLOCATOR: &str = "glibc.malloc.arena_max=2:glibc.malloc.mmap_threshold=1048576:glibc.malloc.trim_threshold=2097152";

pub(super) fn add(
    spec: &mut PodSpec,
    app: usize,
    settings: &PodSettings,
    mut ports: Vec<ContainerPort>,
    state: &State,
    config: &SidecarConfig,
) {
    let name = Some("understudy".into());
    ports.push(ContainerPort { name, container_port: ADMIN_PORT.into(), ..Default::default() });
    let container = Container {
        name: SIDECAR_CONTAINER.into(),
        image: Some(config.image.clone()),
        image_pull_policy: config.pull_policy.clone(),
        command: Some(vec!["/understudy-sidecar".into()]),
        restart_policy: Some("Always".into()),
        env: Some(vec![
            json_variable(PodSettings::VARIABLE, settings),
            field_variable("POD_NAMESPACE", "metadata.namespace"),
            field_variable("POD_NAME", "metadata.name"),
            field_variable("POD_UID", "metadata.uid"),
            field_variable("POD_IP", "status.podIP"),
            EnvVar {
                name: "GLIBC_TUNABLES".into(),
                value: Some(ALLOCATOR.into()),
                value_from: None,
            },
            field_variable("LOG_LEVEL", &format!("metadata.annotations['{LOG_LEVEL_ANNOTATION}']")),
        ]),
        ports: Some(ports),
        volume_mounts: Some(vec![
            mount(SUPERVISOR_VOLUME, understudy_supervisor::DIRECTORY),
            mount(CREDENTIALS_VOLUME, CREDENTIALS_DIRECTORY),
            mount(&state.volume, &state::mount_point(&state.volume)),
        ]),
        // It passes once the supervisor is in place, which the app's container needs to start.
        startup_probe: Some(probe("/livez", 1, 60)),
        readiness_probe: Some(probe("/readyz", 1, 2)),
        liveness_probe: Some(Probe {
            termination_grace_period_seconds: Some(1),
            ..probe("/livez", 3, 5)
        }),
        resources: Some(config.resources.clone()),
        security_context: Some(security_context(spec, app)),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Container::default()
    };
    // Last, so that the pod's own init containers have prepared the volumes.
    spec.init_containers.get_or_insert_default().push(container);

    let volumes = spec.volumes.get_or_insert_default();
    volumes.extend([empty_dir(SUPERVISOR_VOLUME), credentials(&settings.group)]);
    if state.volume == state::OWN_VOLUME {
        volumes.push(empty_dir(state::OWN_VOLUME));
    }
    for secret in &config.pull_secrets {
        let name = pull_secret_name(&settings.group, secret);
        spec.image_pull_secrets.get_or_insert_default().push(LocalObjectReference { name });
    }
}

pub(super) fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.into(), mount_path: path.into(), ..VolumeMount::default() }
}

fn empty_dir(name: &str) -> Volume {
    Volume { name: name.into(), empty_dir: Some(Default::default()), ..Volume::default() }
}

/// Mounted in the sidecar alone, so the app gains neither the group's key nor its API rights.
fn credentials(group: &str) -> Volume {
    let item = |key: &str, path: &str| KeyToPath { key: key.into(), path: path.into(), mode: None };
    let secret = SecretProjection { name: object_name(group), ..SecretProjection::default() };
    let config_map = ConfigMapProjection {
        name: "kube-root-ca.crt".into(),
        items: Some(vec![item("ca.crt", secret::API_AUTHORITY)]),
        optional: None,
    };
    let sources = vec![
        VolumeProjection { secret: Some(secret), ..VolumeProjection::default() },
        VolumeProjection { config_map: Some(config_map), ..VolumeProjection::default() },
    ];
    let projected = Some(ProjectedVolumeSource { sources: Some(sources), default_mode: None });
    Volume { name: CREDENTIALS_VOLUME.into(), projected, ..Volume::default() }
}

fn probe(path: &str, period: i32, failures: i32) -> Probe {
    let (path, port) = (Some(path.into()), IntOrString::Int(ADMIN_PORT.into()));
    Probe {
        http_get: Some(HTTPGetAction { path, port, ..HTTPGetAction::default() }),
        period_seconds: Some(period),
        timeout_seconds: Some(3),
        failure_threshold: Some(failures),
        ..Probe::default()
    }
}

/// The app's user, so that it can read the app's files, and otherwise as `restricted` asks.
fn security_context(spec: &PodSpec, app: usize) -> SecurityContext {
    let user = app::user(spec, app);
    SecurityContext {
        run_as_user: user,
        run_as_group: spec.containers[app].security_context.as_ref().and_then(|it| it.run_as_group),
        run_as_non_root: Some(user != Some(0)),
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            localhost_profile: None,
        }),
        ..SecurityContext::default()
    }
}
