//! Takes a silent pod out of every Service, as the node controller would a minute later.

use k8s_openapi::api::core::v1::{Pod, PodCondition};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

const REASON: &str = "UnderstudySilent";

fn condition<'a>(pod: &'a Pod, name: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == name)
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// A kubelet that is alive puts its own opinion back within about ten seconds.
pub(crate) async fn mark_unready(pods: &Api<Pod>, pod: &Pod) -> kube::Result<()> {
    let message = "its peers have stopped hearing from it";
    set_ready(pods, pod, json!({"status": "False", "reason": REASON, "message": message})).await
}

/// Whether our mark is all that keeps the pod unready.
pub(crate) fn is_marked(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.reason.as_deref() == Some(REASON))
        && condition(pod, "ContainersReady").is_some_and(|ready| ready.status == "True")
}

pub(crate) async fn unmark(pods: &Api<Pod>, pod: &Pod) -> kube::Result<()> {
    set_ready(pods, pod, json!({"status": "True", "reason": null, "message": null})).await
}

async fn set_ready(pods: &Api<Pod>, pod: &Pod, mut ready: serde_json::Value) -> kube::Result<()> {
    ready["type"] = "Ready".into();
    ready["lastTransitionTime"] = json!(jiff::Timestamp::now());
    let patch = json!({
        "metadata": {"resourceVersion": pod.resource_version()},
        "status": {"conditions": [ready]},
    });
    pods.patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await?;
    Ok(())
}
