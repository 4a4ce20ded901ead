//! Finds the volume on which a member keeps its identity and its log.

use std::path::PathBuf;

use k8s_openapi::api::core::v1::{Pod, Volume};
use kube::ResourceExt;

use super::{Refusal, app};

/// The emptyDir that is added when the group names no volume.
pub(super) const OWN_VOLUME: &str = "understudy-state";

pub(super) struct State {
    pub(super) volume: String,
    pub(super) claim: Option<String>,
}

impl State {
    pub(super) fn directory(&self) -> PathBuf {
        PathBuf::from(mount_point(&self.volume)).join(".understudy/state")
    }
}

/// Where the sidecar mounts the whole of one of the pod's volumes.
pub(super) fn mount_point(volume: &str) -> String {
    format!("{}/{volume}", understudy_crds::names::VOLUMES_DIRECTORY)
}

pub(super) fn locate(pod: &Pod, app: usize, volume: Option<&String>) -> Result<State, Refusal> {
    let (Some(name), Some(spec)) = (volume, &pod.spec) else {
        return Ok(State { volume: OWN_VOLUME.into(), claim: None });
    };
    let volume = spec.volumes.iter().flatten().find(|volume| volume.name == *name);
    let volume = volume.filter(|it| is_writable(it)).ok_or(Refusal::NoStateVolume(name.clone()))?;
    let claim = own_claim(pod, volume)?;
    let has_fs_group = spec.security_context.as_ref().is_some_and(|it| it.fs_group.is_some());
    if volume.empty_dir.is_none() && !has_fs_group && app::user(spec, app).is_none() {
        return Err(Refusal::UnknownUser(name.clone()));
    }
    Ok(State { volume: name.clone(), claim })
}

/// The claim behind `volume`, unless other members would mount it too.
pub(super) fn own_claim(pod: &Pod, volume: &Volume) -> Result<Option<String>, Refusal> {
    let Some(source) = &volume.persistent_volume_claim else { return Ok(None) };
    let claim = source.claim_name.clone();
    // A controller stamps every pod from one template, and only a StatefulSet varies the claim.
    let named_for_pod =
        pod.metadata.name.as_ref().is_some_and(|pod| claim.ends_with(&format!("-{pod}")));
    let stamped = pod.owner_references().iter().any(|owner| owner.controller == Some(true));
    if stamped && !named_for_pod { Err(Refusal::SharedClaim(claim)) } else { Ok(Some(claim)) }
}

pub(super) fn is_writable(volume: &Volume) -> bool {
    let Volume { config_map, secret, projected, downward_api, image, .. } = volume;
    let read_only = volume.persistent_volume_claim.as_ref().and_then(|claim| claim.read_only);
    config_map.is_none()
        && secret.is_none()
        && projected.is_none()
        && downward_api.is_none()
        && image.is_none()
        && read_only != Some(true)
}
