//! Keeps this member's report in the Lease true, for the operator to show as status and Events.

use std::sync::Arc;
use std::time::Duration;

use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use understudy_core::Problem;
use understudy_crds::lease::{Finding, Report};

use crate::conductor::Senses;
use crate::kubernetes::{CALL_TIMEOUT, Kubernetes};
use crate::pod::Pod;

/// The least time between two writes.
const PACE: Duration = Duration::from_secs(1);
/// All members' reports share one object's annotations.
const MAX_FINDINGS: usize = 8;
const MAX_MESSAGE: usize = 1024;

/// Problems, and the condition that they make False.
pub(crate) type Problems = (&'static str, watch::Receiver<Vec<Problem>>);

pub(crate) async fn run(
    pod: Arc<Pod>,
    kubernetes: Kubernetes,
    mut senses: Senses,
    conductor: watch::Receiver<Report>,
    problems: Vec<Problems>,
) {
    loop {
        let it = senses.now();
        let mut report = conductor.borrow().clone();
        report.findings.extend(it.outlook.finding);
        for (condition, problems) in &problems {
            let finding = |Problem { reason, message }: &Problem| {
                let message = &message[..message.floor_char_boundary(MAX_MESSAGE)];
                Finding::new(condition, reason, format!("{}: {message}", pod.name))
            };
            report.findings.extend(problems.borrow().iter().map(finding));
        }
        report.findings.truncate(MAX_FINDINGS);
        let report =
            (report != Report::default()).then_some(Report { term: it.view.term.0, ..report });

        // The operator removes the report of a pod that it does not list.
        let listed = it.roster.member(&pod.uid).is_some();
        if listed && Report::read_all(&it.lease).get(&pod.uid) != report.as_ref() {
            let text = report.map(|report| json!(report).to_string());
            let patch = Patch::Merge(
                json!({"metadata": {"annotations": {Report::annotation(&pod.uid): text}}}),
            );
            let params = PatchParams::default();
            _ = timeout(CALL_TIMEOUT, kubernetes.leases.patch(&kubernetes.name, &params, &patch))
                .await;
            sleep(PACE).await;
        }
        senses.changed().await;
    }
}
