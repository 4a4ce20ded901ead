//! Gives the sidecar the volumes on which the group's files lie.

use std::collections::BTreeSet;
use std::path::Path;

use k8s_openapi::api::core::v1::{Pod, PodSpec, Volume, VolumeMount};
use understudy_crds::ReplicationGroupSpec;
use understudy_crds::files::{FilesPath, Mount};

use super::sidecar::mount;
use super::state::{is_writable, mount_point, own_claim};
use super::{Refusal, app, refusal};

/// What root needs to read every user's files, and to give them the same owners on a replica.
const ROOT_CAPABILITIES: [&str; 4] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"];

#[derive(Default)]
pub(super) struct Files {
    /// The volume of each path, in the group's order.
    pub(super) volumes: Vec<String>,
    pub(super) mounts: Vec<Mount>,
}

pub(super) fn locate(
    pod: &Pod,
    app: usize,
    group: &ReplicationGroupSpec,
) -> Result<Files, Refusal> {
    let Some(spec) = pod.spec.as_ref().filter(|_| group.has_files()) else {
        return Ok(Files::default());
    };
    let declared = spec.containers[app].volume_mounts.as_deref().unwrap_or_default();
    let volume_of = |mount: &VolumeMount| {
        let volume = spec.volumes.iter().flatten().find(|volume| volume.name == mount.name);
        volume.filter(|volume| is_writable(volume) && mount.read_only != Some(true))
    };
    let mut mounts: Vec<_> = declared.iter().map(describe).collect();
    let mut volumes = Vec::new();
    for files in &group.files {
        let found = Mount::covering(&mounts, Path::new(&files.path)).map(|index| &declared[index]);
        let (mount, volume) = (found.and_then(|mount| Some((mount, volume_of(mount)?))))
            .ok_or_else(|| Refusal::NoFilesVolume(files.path.clone()))?;
        if mount.sub_path_expr.is_some() {
            return Err(Refusal::SubPathExpression(files.path.clone()));
        }
        if is_shared(volume) {
            return Err(Refusal::SharedVolume(volume.name.clone()));
        }
        own_claim(pod, volume)?;
        app::user(spec, app).ok_or_else(|| Refusal::UnknownUser(volume.name.clone()))?;
        volumes.push(volume.name.clone());

        let has_claim = |it| volume_of(it).is_some_and(|it| it.persistent_volume_claim.is_some());
        for (inner, _) in mounts.iter().zip(declared).filter(|(_, it)| has_claim(it)) {
            refuse_forgotten(inner, files, group)?;
        }
    }
    for (mount, declared) in mounts.iter_mut().zip(declared) {
        let usable = volumes.contains(&declared.name) && declared.sub_path_expr.is_none();
        mount.volume = usable.then(|| mount_point(&declared.name).into());
    }
    Ok(Files { volumes, mounts })
}

fn describe(mount: &VolumeMount) -> Mount {
    let sub_path = mount.sub_path.clone().unwrap_or_default().into();
    Mount { path: mount.mount_path.clone().into(), sub_path, volume: None }
}

/// These name one place for every pod, or for every pod of a node.
fn is_shared(volume: &Volume) -> bool {
    volume.nfs.is_some() || volume.host_path.is_some()
}

/// A claim mounted inside a replicated directory looks replicated, and is not.
fn refuse_forgotten(
    inner: &Mount,
    files: &FilesPath,
    group: &ReplicationGroupSpec,
) -> Result<(), Refusal> {
    let Some(rest) = inner.below(Path::new(&files.path)) else { return Ok(()) };
    let listed = group.files.iter().any(|other| Path::new(&other.path).starts_with(&inner.path));
    let excluded = files.exclude.iter().any(|pattern| Path::new(pattern.trim_matches('/')) == rest);
    if listed || excluded {
        return Ok(());
    }
    let (path, pattern) = (inner.path.display().to_string(), format!("/{}", rest.display()));
    Err(Refusal::ClaimInsideFiles { path, pattern })
}

/// Completes the sidecar, which is the last init container.
pub(super) fn equip(spec: &mut PodSpec, app: usize, files: &Files) {
    if files.volumes.is_empty() {
        return;
    }
    let is_root = app::user(spec, app) == Some(0);
    let granted = |name: &&str| is_root && refusal::has_capability(&spec.containers[app], name);
    let added: Vec<_> = ROOT_CAPABILITIES.into_iter().filter(granted).map(String::from).collect();
    // Otherwise the kubelet changes every file's mode at each start, and all are read again.
    if let Some(context) = spec.security_context.as_mut().filter(|it| it.fs_group.is_some()) {
        context.fs_group_change_policy.get_or_insert("OnRootMismatch".into());
    }

    let Some(sidecar) = spec.init_containers.iter_mut().flatten().last() else { return };
    let mounts = sidecar.volume_mounts.get_or_insert_default();
    for volume in BTreeSet::from_iter(&files.volumes) {
        if mounts.iter().all(|mount| mount.name != *volume) {
            mounts.push(mount(volume, &mount_point(volume)));
        }
    }
    let capabilities = sidecar.security_context.as_mut().and_then(|it| it.capabilities.as_mut());
    if let Some(capabilities) = capabilities.filter(|_| !added.is_empty()) {
        capabilities.add = Some(added);
    }
}
