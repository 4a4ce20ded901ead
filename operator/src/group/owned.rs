//! Keeps the objects that a group owns as they should be. It writes only those that differ.

use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::core::{DynamicObject, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use understudy_core::digest;
use understudy_crds::ReplicationGroup;
use understudy_crds::names::MEMBER_LABEL;

use super::objects::Desired;
use super::{Error, Pass};

/// A digest of what was applied, by which a field that is no longer wanted shows.
const APPLIED: &str = "understudy.dev/applied";

/// An object that some group owns. As text it takes a tenth of the memory.
#[derive(PartialEq)]
pub(super) struct Owned {
    pub(super) group: String,
    pub(super) uid: Option<String>,
    json: Box<str>,
}

impl Owned {
    pub(super) fn new(mut object: DynamicObject) -> Self {
        let group = owning_group(&object.metadata).unwrap_or_default().to_owned();
        let ObjectMeta { uid, name, namespace, labels, annotations, owner_references, .. } =
            std::mem::take(&mut object.metadata);
        object.metadata = ObjectMeta {
            name,
            namespace,
            labels,
            annotations,
            owner_references,
            ..Default::default()
        };
        object.types = None;
        object.data["status"] = Value::Null;
        Self { group, uid, json: json!(object).to_string().into() }
    }

    fn is_up_to_date(&self, desired: &DynamicObject) -> bool {
        let desired = json!(DynamicObject { types: None, ..desired.clone() });
        serde_json::from_str(&self.json).is_ok_and(|actual| includes(&actual, &desired))
    }
}

/// By label and not by owner reference, which a restore or `--cascade=orphan` removes.
fn owning_group(object: &ObjectMeta) -> Option<&str> {
    object.labels.as_ref()?.get(MEMBER_LABEL).map(String::as_str)
}

/// Defaults, and what other tools have added, make no difference.
fn includes(actual: &Value, desired: &Value) -> bool {
    match (actual, desired) {
        (Value::Object(actual), Value::Object(desired)) => {
            desired.iter().all(|(key, it)| actual.get(key).is_some_and(|own| includes(own, it)))
        }
        (Value::Array(actual), Value::Array(desired)) => {
            desired.iter().all(|it| actual.iter().any(|own| includes(own, it)))
        }
        _ => actual == desired,
    }
}

/// Deletes just this object, and not a successor of the same name.
pub(super) fn only(uid: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid, resource_version: None })
}

impl Pass<'_> {
    pub(super) fn is_ours(&self, object: &ObjectMeta) -> bool {
        owning_group(object) == self.group.metadata.name.as_deref()
    }

    /// False for an object that an earlier group of this name left behind.
    pub(super) fn is_adopted(&self, object: &ObjectMeta) -> bool {
        let mut owners = object.owner_references.iter().flatten();
        owners.any(|it| {
            it.kind == ReplicationGroup::kind(&())
                && Some(&it.uid) == self.group.metadata.uid.as_ref()
        })
    }

    pub(super) async fn apply(&self, desired: Desired) -> Result<(), Error> {
        let Desired { kind, mut object, wanted } = desired;
        let (api, name) = (self.dynamic_api(&kind), object.name_any());
        let cached = self.reconciler.owned[&kind.kind].get(&self.namespace, &name);
        let cached = cached.filter(|cached| cached.group == self.group.name_any());
        let applied = format!("{:016x}", digest(object.data.to_string().as_bytes()));
        object.annotations_mut().insert(APPLIED.into(), applied);
        match cached {
            Some(cached) if !wanted => {
                return Ok(api.delete(&name, &only(cached.uid.clone())).await.map(drop)?);
            }
            None if !wanted => return Ok(()),
            Some(cached) if cached.is_up_to_date(&object) => return Ok(()),
            Some(_) => {}
            None => match api.get_opt(&name).await?.filter(|it| !self.is_ours(&it.metadata)) {
                None => {}
                // A Service of the user's with the group's name stands in for ours.
                Some(it) if kind.kind == "Service" && owning_group(&it.metadata).is_none() => {
                    return Ok(());
                }
                Some(_) => return Err(Error::NameTaken(format!("{} {name}", kind.kind))),
            },
        }
        api.patch(&name, &PatchParams::apply("understudy").force(), &Patch::Apply(&object)).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_may_have_more_than_was_applied_but_nothing_else() {
        let desired = json!({"ports": [{"port": 80}], "selector": {"a": "b"}});
        let is_fine = |actual| includes(&actual, &desired);
        assert!(is_fine(
            json!({"ports": [{"port": 80, "protocol": "TCP"}], "selector": {"a": "b"}, "type": "NodePort"})
        ));
        assert!(!is_fine(json!({"ports": [{"port": 81}], "selector": {"a": "b"}})));
        assert!(!is_fine(json!({"ports": [{"port": 80}], "selector": {"a": "c"}})));
        assert!(!is_fine(json!({"ports": [{"port": 80}]})));
    }
}
