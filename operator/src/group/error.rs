//! Why a reconciliation could not do something, and whether a person must step in.

use understudy_crds::lease::{Finding, RecordError};
use understudy_crds::status::{PODS_CURRENT, READY};

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Api(#[from] kube::Error),
    #[error(transparent)]
    Credentials(#[from] understudy_peer::CredentialsError),
    #[error("{0}: upgrade the operator")]
    NewerLease(RecordError),
    #[error("{0} exists and is not the group's: delete it, or rename the group")]
    NameTaken(String),
    #[error(
        "namespace {namespace} has no docker-registry Secret {name}: create it, or correct the \
         chart's image.pullSecrets"
    )]
    NoPullSecret { name: String, namespace: String },
    #[error("the API server did not answer in time")]
    Timeout,
}

impl Error {
    /// A newer version of something, or its deletion, is on its way through a watch.
    pub(super) fn is_overtaken(&self) -> bool {
        let Self::Api(kube::Error::Api(status)) = self else { return false };
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        matches!(status.code, 404 | 409) || causes.any(|it| it.reason == "NamespaceTerminating")
    }

    /// What the status should say, unless trying again is likely to help.
    pub(super) fn into_finding(self) -> Result<Finding, Self> {
        Ok(match &self {
            Self::NameTaken(_) => Finding::new(READY, "NameTaken", self.to_string()),
            Self::NewerLease(_) => Finding::new(READY, "OperatorTooOld", self.to_string()),
            Self::NoPullSecret { .. } => {
                Finding::new(PODS_CURRENT, "PullSecretMissing", self.to_string())
            }
            Self::Api(kube::Error::Api(status))
                if matches!(status.code, 403 | 422) && !self.is_overtaken() =>
            {
                let message = format!(
                    "{}: raise that quota, or exempt the group's objects from that policy",
                    status.message
                );
                Finding::new(READY, "ObjectRefused", message)
            }
            _ => return Err(self),
        })
    }
}
