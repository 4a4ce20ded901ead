//! Puts the supervisor in front of the app's command.

use k8s_openapi::api::core::v1::{Container, PodSpec, VolumeMount};
use understudy_crds::ReplicationGroupSpec;
use understudy_supervisor::{DIRECTORY, PLAN_VARIABLE, POD_IP_VARIABLE, PROGRAM, Plan};

use super::sidecar::{SUPERVISOR_VOLUME, mount};
use super::{Refusal, field_variable, json_variable};

pub(super) fn find(spec: &PodSpec, group: &ReplicationGroupSpec) -> Result<usize, Refusal> {
    let wanted = |it: &Container| group.container.as_ref().is_none_or(|name| *name == it.name);
    let missing = || Refusal::NoContainer(group.container.clone().unwrap_or_default());
    spec.containers.iter().position(wanted).ok_or_else(missing)
}

/// The user that the app runs as, if the pod says.
pub(super) fn user(spec: &PodSpec, app: usize) -> Option<i64> {
    let own = spec.containers[app].security_context.as_ref().and_then(|it| it.run_as_user);
    own.or(spec.security_context.as_ref().and_then(|it| it.run_as_user))
}

pub(super) fn supervise(
    app: &mut Container,
    group: &ReplicationGroupSpec,
    plan: &Plan,
) -> Result<(), Refusal> {
    let command = app.command.get_or_insert_default();
    if command.is_empty() {
        command.clone_from(&group.command);
    }
    if command.is_empty() {
        return Err(Refusal::NoCommand(app.name.clone()));
    }
    command.insert(0, PROGRAM.into());
    app.env.get_or_insert_default().extend([
        json_variable(PLAN_VARIABLE, plan),
        field_variable(POD_IP_VARIABLE, "status.podIP"),
    ]);
    let shared = VolumeMount { read_only: Some(true), ..mount(SUPERVISOR_VOLUME, DIRECTORY) };
    app.volume_mounts.get_or_insert_default().push(shared);
    Ok(())
}
