//! Turns a labelled pod into a member of its group. All of it is pure.

mod app;
mod files;
mod plan;
mod ports;
mod refusal;
mod sidecar;
mod state;
#[cfg(test)]
mod tests;

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    Container, EnvVar, EnvVarSource, ObjectFieldSelector, Pod, PodSpec,
};
use kube::ResourceExt;
use serde::Serialize;
use serde_json::json;
use understudy_core::digest;
use understudy_crds::names::{
    CLAIM_ANNOTATION, DEFAULT_PRIORITY, INJECTED_ANNOTATION, MEMBER_LABEL, PRIORITY_ANNOTATION,
    ROLE_LABEL, SIDECAR_CONTAINER,
};
use understudy_crds::status::Role;
use understudy_crds::{PodSettings, ReplicationGroup, ReplicationGroupSpec};

pub(crate) use self::refusal::Refusal;
use crate::config::SidecarConfig;

/// kube-proxy can take a second to hear of a terminating pod, and another to act.
const LINGER: Duration = Duration::from_secs(3);

pub(crate) fn inject(
    original: &Pod,
    group: &ReplicationGroup,
    config: &SidecarConfig,
) -> Result<Pod, Refusal> {
    let mut pod = original.clone();
    let spec = pod.spec.get_or_insert_default();
    if let Some(existing) = containers(spec).find(|it| it.name == SIDECAR_CONTAINER) {
        let ours = existing.env.iter().flatten().any(|it| it.name == PodSettings::VARIABLE);
        return if ours { Ok(original.clone()) } else { Err(Refusal::NameTaken) };
    }
    priority(original)?;
    let index = app::find(spec, &group.spec)?;
    refusal::check(spec, &spec.containers[index])?;

    let files = files::locate(original, index, &group.spec)?;
    let state_volume = group.spec.state_volume.as_ref().or(files.volumes.first());
    let state = state::locate(original, index, state_volume)?;
    let settings = PodSettings {
        group: group.name_any(),
        standby: group.spec.standby,
        ports: group.spec.ports.clone(),
        state_directory: state.directory(),
        state_claim: state.claim.clone(),
        mounts: files.mounts.clone(),
        grace_period: grace_period(spec),
        linger: LINGER.max(plan::pre_stop_sleep(&spec.containers[index])),
    };
    // The plan comes first: it resolves the names of ports that then move to the sidecar.
    let plan = plan::take_over(&mut spec.containers[index], &group.spec)?;
    let listeners = ports::move_to_sidecar(spec, &group.spec.ports)?;
    app::supervise(&mut spec.containers[index], &group.spec, &plan)?;
    sidecar::add(spec, index, &settings, listeners, &state, config);
    files::equip(spec, index, &files);

    pod.labels_mut().insert(MEMBER_LABEL.into(), group.name_any());
    pod.labels_mut().insert(ROLE_LABEL.into(), Role::Replica.label().into());
    pod.annotations_mut().insert(INJECTED_ANNOTATION.into(), fingerprint(&group.spec, config));
    pod.annotations_mut().extend(state.claim.map(|claim| (CLAIM_ANNOTATION.into(), claim)));
    Ok(pod)
}

/// Changes exactly when a pod must be made again to take up the settings.
pub(crate) fn fingerprint(spec: &ReplicationGroupSpec, config: &SidecarConfig) -> String {
    let fixed = json!([
        config.image,
        config.pull_policy,
        config.pull_secrets,
        config.resources,
        spec.standby,
        spec.container,
        spec.command,
        spec.ports,
        spec.state_volume,
        Vec::from_iter(spec.files.iter().map(|files| &files.path)),
    ]);
    format!("{:016x}", digest(fixed.to_string().as_bytes()))
}

pub(crate) fn priority(pod: &Pod) -> Result<u32, Refusal> {
    let Some(text) = pod.annotations().get(PRIORITY_ANNOTATION) else {
        return Ok(DEFAULT_PRIORITY);
    };
    text.trim().parse().map_err(|_| Refusal::Priority(text.clone()))
}

pub(crate) fn grace_period(spec: &PodSpec) -> Duration {
    Duration::from_secs(spec.termination_grace_period_seconds.unwrap_or(30).unsigned_abs())
}

fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten())
}

fn json_variable(name: &str, value: &impl Serialize) -> EnvVar {
    // The kubelet would expand `$(NAME)` and `$$` in the value.
    let value = Some(json!(value).to_string().replace('$', "\\u0024"));
    EnvVar { name: name.into(), value, value_from: None }
}

fn field_variable(name: &str, path: &str) -> EnvVar {
    let field_ref = Some(ObjectFieldSelector { field_path: path.into(), api_version: None });
    let value_from = Some(EnvVarSource { field_ref, ..EnvVarSource::default() });
    EnvVar { name: name.into(), value: None, value_from }
}
