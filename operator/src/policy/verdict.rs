//! Decides which of a group's policies are in force.

use std::collections::BTreeMap;

use kube::ResourceExt;
use understudy_crds::policy::{Destination, LoadBalancingPolicy, LoadBalancingPolicySpec};
use understudy_crds::{Port, Protocol, ReplicationGroupSpec, Standby};

/// Why a policy is not in force. None of it applies then.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Objection {
    #[error(
        "there is no ReplicationGroup {0:?} in this namespace; create it or correct spec.group"
    )]
    GroupNotFound(String),
    #[error("the group has no ports; add one to its spec.ports")]
    NoPorts,
    #[error("the group has no port {name:?}; set spec.port to one of: {known}")]
    PortNotFound { name: String, known: String },
    #[error(
        "routes to Workers or Any need the app to run on replicas; set standby: Hot in the group"
    )]
    NeedsHotStandby,
    #[error("{0} cannot be used on a TCP port; remove it, or give the port the protocol HTTP")]
    NotHttp(&'static str),
    #[error(
        "the older policy {winner:?} governs the port {port:?}; delete one of the two, or give each \
         its own spec.port"
    )]
    Conflicted { winner: String, port: String },
}

impl Objection {
    pub(super) fn reason(&self) -> &'static str {
        match self {
            Self::GroupNotFound(_) => "GroupNotFound",
            Self::NoPorts | Self::PortNotFound { .. } => "PortNotFound",
            Self::NeedsHotStandby => "NeedsHotStandby",
            Self::NotHttp(_) => "NotHttp",
            Self::Conflicted { .. } => "Conflicted",
        }
    }
}

/// The names of the ports that a policy governs.
pub(super) type Verdict = Result<Vec<String>, Objection>;

/// Judges all the policies that name one group, oldest first.
pub(super) fn judge<'a>(
    group: Option<&ReplicationGroupSpec>,
    mut policies: Vec<&'a LoadBalancingPolicy>,
) -> Vec<(&'a LoadBalancingPolicy, Verdict)> {
    // Timestamps have whole seconds, so the name must settle a tie.
    policies.sort_by_key(|policy| (policy.creation_timestamp(), policy.name_any()));
    let mut owners = BTreeMap::<String, String>::new();
    let mut verdict = |policy: &LoadBalancingPolicy| {
        let group = group.ok_or_else(|| Objection::GroupNotFound(policy.spec.group.clone()))?;
        let ports = ports_of(&policy.spec, group)?;
        if let Some((port, winner)) = ports.iter().find_map(|port| owners.get_key_value(port)) {
            return Err(Objection::Conflicted { winner: winner.clone(), port: port.clone() });
        }
        owners.extend(ports.iter().map(|port| (port.clone(), policy.name_any())));
        Ok(ports)
    };
    policies.into_iter().map(|policy| (policy, verdict(policy))).collect()
}

fn ports_of(policy: &LoadBalancingPolicySpec, group: &ReplicationGroupSpec) -> Verdict {
    let is_meant = |port: &&Port| policy.port.as_ref().is_none_or(|name| *name == port.name);
    let ports: Vec<_> = group.ports.iter().filter(is_meant).collect();
    if group.ports.is_empty() {
        return Err(Objection::NoPorts);
    }
    if let (Some(name), []) = (&policy.port, &ports[..]) {
        let known: Vec<_> = group.ports.iter().map(|port| port.name.as_str()).collect();
        return Err(Objection::PortNotFound { name: name.clone(), known: known.join(", ") });
    }
    let uses_workers = policy.routes.iter().any(|route| route.to != Destination::Primary);
    if policy.enabled && uses_workers && group.standby != Standby::Hot {
        return Err(Objection::NeedsHotStandby);
    }
    if ports.iter().all(|port| port.protocol == Protocol::Tcp)
        && let Some(field) = http_only_field(policy)
    {
        return Err(Objection::NotHttp(field));
    }
    Ok(ports.iter().map(|port| port.name.clone()).collect())
}

fn http_only_field(policy: &LoadBalancingPolicySpec) -> Option<&'static str> {
    let affinity = policy.affinity.as_ref();
    let fields = [
        ("routes[].methods", policy.routes.iter().any(|route| !route.methods.is_empty())),
        ("routes[].pathPrefix", policy.routes.iter().any(|route| route.path_prefix != "/")),
        ("affinity.cookie", affinity.is_some_and(|affinity| affinity.cookie.is_some())),
        ("affinity.header", affinity.is_some_and(|affinity| affinity.header.is_some())),
        ("retry.statusCodes", !policy.retry.status_codes.is_empty()),
    ];
    fields.into_iter().find_map(|(name, used)| used.then_some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOT: &str =
        "{standby: Hot, ports: [{name: web, port: 80}, {name: db, port: 81, protocol: TCP}]}";

    /// Each policy is its name, the second of its creation, and the rest of its spec.
    fn outcomes(group: Option<&str>, policies: &[(&str, u8, &str)]) -> Vec<String> {
        let group: Option<ReplicationGroupSpec> =
            group.map(|it| serde_saphyr::from_str(it).unwrap());
        let parse = |(name, second, spec): &(&str, u8, &str)| {
            let metadata =
                format!("name: {name}, creationTimestamp: '2027-01-01T00:00:0{second}Z'");
            serde_saphyr::from_str(&format!(
                "{{metadata: {{{metadata}}}, spec: {{group: g, {spec}}}}}"
            ))
        };
        let policies: Vec<LoadBalancingPolicy> =
            policies.iter().map(|it| parse(it).unwrap()).collect();
        let word = |(policy, verdict): (&LoadBalancingPolicy, Verdict)| {
            let outcome = verdict.map_or_else(|no| no.reason().into(), |ports| ports.join("+"));
            format!("{}: {outcome}", policy.name_any())
        };
        judge(group.as_ref(), policies.iter().collect()).into_iter().map(word).collect()
    }

    #[test]
    fn the_oldest_wins_a_port_and_the_name_breaks_a_tie() {
        let policies =
            [("a", 2, ""), ("c", 1, "port: web"), ("b", 1, "port: web"), ("d", 3, "port: db")];
        assert_eq!(
            outcomes(Some(HOT), &policies),
            ["b: web", "c: Conflicted", "a: Conflicted", "d: db"]
        );
    }

    #[test]
    fn a_policy_that_cannot_apply_says_why_and_blocks_no_other() {
        let policies = [
            ("a", 1, "port: wrong"),
            ("b", 2, "port: db, routes: [{pathPrefix: /a, to: Any}]"),
            ("c", 3, "affinity: {cookie: route}"),
        ];
        assert_eq!(outcomes(Some(HOT), &policies), ["a: PortNotFound", "b: NotHttp", "c: web+db"]);
        assert_eq!(outcomes(None, &policies[..1]), ["a: GroupNotFound"]);
        assert_eq!(outcomes(Some("{}"), &policies[2..]), ["c: PortNotFound"]);
    }

    #[test]
    fn worker_routes_need_hot_standby_unless_they_are_disabled() {
        let policies =
            [("a", 1, "routes: [{to: Workers}]"), ("b", 2, "enabled: false, routes: [{to: Any}]")];
        let cold = Some("{ports: [{name: web, port: 80}]}");
        assert_eq!(outcomes(cold, &policies), ["a: NeedsHotStandby", "b: web"]);
    }
}
