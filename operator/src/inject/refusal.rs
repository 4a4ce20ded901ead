use k8s_openapi::api::core::v1::{Container, PodSpec};
use understudy_crds::names::{PRIORITY_ANNOTATION, SIDECAR_CONTAINER};

/// Why a pod cannot be made safe. Each message ends with the fix.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the pod has no container {0:?}: correct the group's spec.container")]
    NoContainer(String),
    #[error(
        "container {0:?} leaves its command to the image, which admission cannot read: set its \
         `command`, or the group's spec.command, to the image's ENTRYPOINT and CMD"
    )]
    NoCommand(String),
    #[error("with {0} the supervisor is not PID 1, and could not stop the app alone: remove it")]
    SharedProcesses(&'static str),
    #[error("with hostNetwork the sidecar's loopback API would be open to the node: remove it")]
    HostNetwork,
    #[error("a member runs until it is deleted: set restartPolicy to Always, not {0}")]
    RestartPolicy(String),
    #[error(
        "container {0:?} can change user but not signal other users, so its app could not be \
         stopped: add the capability KILL, or remove SETUID"
    )]
    CannotSignal(String),
    #[error("the name {SIDECAR_CONTAINER:?} is the sidecar's: rename that container")]
    NameTaken,
    #[error("{PRIORITY_ANNOTATION} is {0:?}: make it a whole number, such as \"100\"")]
    Priority(String),
    #[error("port {0} is the sidecar's own: move whatever listens on it to another")]
    ReservedPort(i32),
    #[error(
        "the sidecar would listen for port {name:?} on {port}, which is taken: set another \
         proxyPort for it in the group"
    )]
    ListenerTaken { name: String, port: u16 },
    #[error("a probe or hook uses the port {0:?}, which its container lacks: declare that port")]
    UnknownPort(String),
    #[error(
        "the pod has no writable volume {0:?}: add it, or correct the group's spec.stateVolume"
    )]
    NoStateVolume(String),
    #[error(
        "every member would mount the claim {0:?}, but each needs storage of its own: use a \
         StatefulSet's volumeClaimTemplates"
    )]
    SharedClaim(String),
    #[error(
        "the sidecar must write to the volume {0:?}, but the app's user is not known: set \
         securityContext.runAsUser to the image's USER"
    )]
    UnknownUser(String),
    #[error(
        "the group replicates {0:?}, which is not on a writable volume of the app's container: \
         mount one there, or correct the group's spec.files"
    )]
    NoFilesVolume(String),
    #[error("{0:?} is mounted with subPathExpr, which the sidecar cannot follow: use subPath")]
    SubPathExpression(String),
    #[error(
        "members could share the volume {0:?}, but each needs storage of its own: use a \
         StatefulSet's volumeClaimTemplates"
    )]
    SharedVolume(String),
    #[error(
        "another claim is mounted at {path:?}, inside the group's files, and would not be \
         replicated: add that path to spec.files, or {pattern:?} to `exclude`"
    )]
    ClaimInsideFiles { path: String, pattern: String },
}

/// For the capabilities that container runtimes grant by default.
pub(super) fn has_capability(app: &Container, capability: &str) -> bool {
    let capabilities = app.security_context.as_ref().and_then(|it| it.capabilities.clone());
    let capabilities = capabilities.unwrap_or_default();
    let names = |list: &Option<Vec<String>>, wanted: &str| {
        list.iter().flatten().any(|name| {
            let name = name.to_uppercase();
            name == "ALL" || name.trim_start_matches("CAP_") == wanted
        })
    };
    names(&capabilities.add, capability) || !names(&capabilities.drop, capability)
}

/// The refusals that do not depend on the group.
pub(super) fn check(spec: &PodSpec, app: &Container) -> Result<(), Refusal> {
    let has = |capability| has_capability(app, capability);
    if spec.share_process_namespace == Some(true) {
        Err(Refusal::SharedProcesses("shareProcessNamespace"))
    } else if spec.host_pid == Some(true) {
        Err(Refusal::SharedProcesses("hostPID"))
    } else if spec.host_network == Some(true) {
        Err(Refusal::HostNetwork)
    } else if let Some(policy) = spec.restart_policy.clone().filter(|policy| policy != "Always") {
        Err(Refusal::RestartPolicy(policy))
    } else if has("SETUID") && !has("KILL") {
        Err(Refusal::CannotSignal(app.name.clone()))
    } else {
        Ok(())
    }
}
