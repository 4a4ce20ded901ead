//! What `sessions.expose` needs: a Service, a Secret for its clients, and a server certificate.

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::{Value, json};
use understudy_crds::ReplicationGroup;
use understudy_crds::names::secret::AUTHORITIES;
use understudy_crds::names::{API_PORT, MEMBER_LABEL};
use understudy_crds::sessions::{
    EXPOSED_HTTPS_PORT, EXPOSED_ZOOKEEPER_PORT, SERVER_PREFIX, TOKEN, ZOOKEEPER_PORT, exposed_name,
};

use super::owned::only;
use super::{Error, Pass};
use crate::rotation::{SecretData, rotate};

pub(super) fn service(group: &ReplicationGroup) -> Value {
    let mut ports =
        vec![json!({"name": "https", "port": API_PORT, "targetPort": EXPOSED_HTTPS_PORT})];
    if group.spec.sessions.zookeeper {
        ports.push(json!({"name": "zookeeper", "port": ZOOKEEPER_PORT, "targetPort": EXPOSED_ZOOKEEPER_PORT}));
    }
    json!({"spec": {"selector": {MEMBER_LABEL: group.name_any()}, "ports": ports}})
}

impl Pass<'_> {
    /// Keeps the clients' Secret, and what the sidecars need of it in `own`, the group's Secret.
    /// Returns the clients' Secret if its name is somebody else's.
    pub(super) async fn ensure_exposure(
        &self,
        own: &mut SecretData,
    ) -> Result<Option<String>, Error> {
        let mut server: SecretData = own
            .extract_if(.., |key, _| key.starts_with(SERVER_PREFIX))
            .map(|(key, value)| (key[SERVER_PREFIX.len()..].into(), value))
            .collect();
        let wanted = self.group.spec.sessions.expose;
        if !wanted && server.is_empty() {
            return Ok(None);
        }
        let name = exposed_name(&self.group.name_any());
        let (stored, mut clients) = match self.draft_secret(&name).await {
            Err(Error::NameTaken(object)) => return Ok(wanted.then_some(object)),
            draft => draft?,
        };
        if !wanted {
            if let Some(stored) = stored {
                self.api::<Secret>().delete(&name, &only(stored.uid())).await?;
            }
            return Ok(None);
        }

        let suffixes = ["", ".NS", ".NS.svc", ".NS.svc.cluster.local"];
        let hosts =
            suffixes.map(|suffix| format!("{name}{}", suffix.replace("NS", &self.namespace)));
        let lifetime = self.reconciler.operator.config.credential_lifetime;
        let authorities = rotate(&mut server, &hosts, Timestamp::now(), lifetime)?.authorities;

        let data = clients.data.get_or_insert_default();
        data.insert(AUTHORITIES.into(), ByteString(authorities.into()));
        // The clients' copy is the original, so that a person can change it.
        let token = data
            .entry(TOKEN.into())
            .or_insert_with(|| ByteString(format!("{:032x}", rand::random::<u128>()).into()));
        server.insert(TOKEN.into(), token.clone());
        self.store_secret(stored, clients).await?;
        own.extend(server.into_iter().map(|(key, value)| (format!("{SERVER_PREFIX}{key}"), value)));
        Ok(None)
    }
}
