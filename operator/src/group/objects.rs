//! The objects that a group should have.

use k8s_openapi::api::core::v1::{ConfigMap, Service, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::core::{ApiResource, DynamicObject, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use understudy_crds::names::{GROUP_LABEL, MEMBER_LABEL, ROLE_LABEL, object_name};
use understudy_crds::sessions::exposed_name;
use understudy_crds::{Protocol, ReplicationGroup, Roster, status};

use super::observe::Observed;
use super::sessions;

pub(super) struct Desired {
    pub(super) kind: ApiResource,
    pub(super) object: DynamicObject,
    /// If not, one that the group made earlier is deleted.
    pub(super) wanted: bool,
}

impl Desired {
    /// Whether the members' access to the API server depends on it.
    pub(super) fn is_for_members(&self) -> bool {
        !matches!(self.kind.kind.as_str(), "Service" | "PodDisruptionBudget")
    }
}

/// Every kind that [`desired`] makes.
pub(super) fn kinds() -> [ApiResource; 6] {
    [
        ApiResource::erase::<ConfigMap>(&()),
        ApiResource::erase::<ServiceAccount>(&()),
        ApiResource::erase::<Role>(&()),
        ApiResource::erase::<RoleBinding>(&()),
        ApiResource::erase::<Service>(&()),
        ApiResource::erase::<PodDisruptionBudget>(&()),
    ]
}

/// None of the group's own labels are copied: a GitOps tool would take the objects for its own.
pub(super) fn metadata(group: &ReplicationGroup, name: &str) -> ObjectMeta {
    let labels = [GROUP_LABEL, MEMBER_LABEL].map(|label| (label.into(), group.name_any()));
    ObjectMeta {
        name: Some(name.into()),
        namespace: group.namespace(),
        labels: Some(labels.into()),
        owner_references: group.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    }
}

pub(super) fn desired(
    group: &ReplicationGroup,
    roster: &Roster,
    observed: &Observed,
) -> Vec<Desired> {
    let (group_name, name) = (group.name_any(), object_name(&group.name_any()));
    let rules = json!([
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name],
         "verbs": ["get", "list", "watch"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "resourceNames": [name],
         "verbs": ["get", "list", "watch", "patch"]},
    ]);
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": group.namespace()}],
    });
    let members = json!({MEMBER_LABEL: group_name});
    let primary = json!({MEMBER_LABEL: group_name, ROLE_LABEL: status::Role::Primary.label()});
    let budget = json!({"spec": {
        "selector": {"matchLabels": members},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }});
    let has_ports = !group.spec.ports.is_empty();
    let roster = json!({"data": {Roster::KEY: json!(roster).to_string()}});
    vec![
        object::<ConfigMap>(group, &name, roster, true),
        object::<ServiceAccount>(
            group,
            &name,
            json!({"automountServiceAccountToken": false}),
            true,
        ),
        object::<Role>(group, &name, json!({"rules": rules}), true),
        object::<RoleBinding>(group, &name, binding, true),
        object::<Service>(group, &group_name, service(group, members), has_ports),
        object::<Service>(
            group,
            &format!("{group_name}-primary"),
            service(group, primary),
            has_ports,
        ),
        object::<Service>(
            group,
            &exposed_name(&group_name),
            sessions::service(group),
            group.spec.sessions.expose,
        ),
        // Two budgets on one pod would make every eviction of it fail.
        object::<PodDisruptionBudget>(group, &name, budget, observed.users_budgets.is_empty()),
    ]
}

fn object<K: Resource<DynamicType = ()>>(
    group: &ReplicationGroup,
    name: &str,
    data: Value,
    wanted: bool,
) -> Desired {
    let kind = ApiResource::erase::<K>(&());
    let object =
        DynamicObject { metadata: metadata(group, name), ..DynamicObject::new(name, &kind) };
    Desired { kind, object: object.data(data), wanted }
}

fn service(group: &ReplicationGroup, selector: Value) -> Value {
    let ports = group.spec.ports.iter().map(|port| {
        let mut entry =
            json!({"name": port.name, "port": port.port, "targetPort": port.listen_port()});
        if port.protocol == Protocol::Grpc {
            entry["appProtocol"] = "kubernetes.io/h2c".into();
        }
        entry
    });
    json!({"spec": {"selector": selector, "ports": Vec::from_iter(ports)}})
}
