//! The group's Secrets: the members' certificate and a token for the group's own ServiceAccount,
//! and copies of those that pull the sidecar's image.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Pod, Secret, ServiceAccount};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use understudy_crds::names::secret::API_TOKEN;
use understudy_crds::names::{object_name, pull_secret_name};
use understudy_peer::Credentials;

use super::objects::metadata;
use super::observe::has_started;
use super::{Error, Pass};
use crate::rotation::rotate;

const TOKEN_DUE: &str = "understudy.dev/token-due";
/// A token dies with its account, even if another of the same name is made.
const TOKEN_ACCOUNT: &str = "understudy.dev/token-account";
/// On a pod: when its Secret last changed.
const RENEWED: &str = "understudy.dev/credentials-renewed";
/// The least that the API server grants.
const SHORTEST_TOKEN: Duration = Duration::from_secs(600);
const REGISTRY_LOGINS: [&str; 2] = ["kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg"];

impl Pass<'_> {
    pub(super) async fn ensure_credentials(&self, pods: &[Arc<Pod>]) -> Result<(), Error> {
        let name = object_name(&self.group.name_any());
        let (stored, mut secret) = self.draft_secret(&name).await?;
        // What an earlier group of this name left may be a copy, whose original still runs.
        if stored.as_ref().is_some_and(|stored| !self.is_adopted(&stored.metadata)) {
            secret.data = None;
        }
        let (now, lifetime) =
            (Timestamp::now(), self.reconciler.operator.config.credential_lifetime);
        rotate(secret.data.get_or_insert_default(), &[Credentials::MEMBER.into()], now, lifetime)?;
        self.renew_token(&mut secret, now, lifetime).await?;
        let taken = self.ensure_exposure(secret.data.get_or_insert_default()).await?;
        if self.store_secret(stored, secret).await? {
            self.announce_renewal(pods, now).await;
        }
        taken.map_or(Ok(()), |object| Err(Error::NameTaken(object)))
    }

    async fn renew_token(
        &self,
        secret: &mut Secret,
        now: Timestamp,
        lifetime: Duration,
    ) -> kube::Result<()> {
        let (accounts, name) = (self.api::<ServiceAccount>(), secret.name_any());
        let account = match self.reconciler.owned["ServiceAccount"].get(&self.namespace, &name) {
            Some(cached) => cached.uid.clone(),
            None => accounts.get(&name).await?.uid(),
        };
        let (notes, data) = (
            secret.metadata.annotations.get_or_insert_default(),
            secret.data.get_or_insert_default(),
        );
        let due: Option<Timestamp> = notes.get(TOKEN_DUE).and_then(|due| due.parse().ok());
        // The lifetime may have been shortened since.
        if due.is_some_and(|due| now < due && due < now + lifetime)
            && notes.get(TOKEN_ACCOUNT) == account.as_ref()
            && data.contains_key(API_TOKEN)
        {
            return Ok(());
        }
        let expiration_seconds = Some(lifetime.max(SHORTEST_TOKEN).as_secs() as i64);
        let spec = TokenRequestSpec { expiration_seconds, ..TokenRequestSpec::default() };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        let answer = accounts.create_token_request(&name, &PostParams::default(), &request).await?;
        if let Some(granted) = answer.status {
            // The API server may grant less than was asked for.
            let lasts = granted.expiration_timestamp.0.duration_since(now).unsigned_abs();
            notes.insert(TOKEN_DUE.into(), (now + lasts.min(lifetime) / 4).to_string());
            notes.insert(TOKEN_ACCOUNT.into(), account.unwrap_or_default());
            data.insert(API_TOKEN.into(), ByteString(granted.token.into()));
        }
        Ok(())
    }

    /// Any change to a pod has the kubelet refresh its volumes. If this fails, that takes a minute.
    async fn announce_renewal(&self, pods: &[Arc<Pod>], now: Timestamp) {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {RENEWED: now}}}));
        for pod in pods.iter().filter(|pod| has_started(pod)) {
            _ = self
                .api::<Pod>()
                .patch_metadata(&pod.name_any(), &PatchParams::default(), &patch)
                .await;
        }
    }

    /// A pod can pull only with Secrets of its own namespace.
    pub(super) async fn copy_pull_secret(&self, name: &str) -> Result<(), Error> {
        let client = &self.reconciler.operator.client;
        let original = Api::<Secret>::default_namespaced(client.clone()).get_opt(name).await?;
        // A mistaken name must not hand some other secret to every namespace.
        let is_login =
            |it: &Secret| REGISTRY_LOGINS.contains(&it.type_.as_deref().unwrap_or_default());
        let Secret { type_, data, .. } = original.filter(is_login).ok_or_else(|| {
            Error::NoPullSecret { name: name.into(), namespace: client.default_namespace().into() }
        })?;
        let (stored, copy) =
            self.draft_secret(&pull_secret_name(&self.group.name_any(), name)).await?;
        self.store_secret(stored, Secret { type_, data, ..copy }).await?;
        Ok(())
    }

    /// One of the group's Secrets as it is stored, and a copy to change that the group owns.
    pub(super) async fn draft_secret(&self, name: &str) -> Result<(Option<Secret>, Secret), Error> {
        let (stored, metadata) =
            (self.api::<Secret>().get_opt(name).await?, metadata(self.group, name));
        let draft = match stored.clone() {
            None => Secret { metadata, ..Secret::default() },
            Some(mut draft) if self.is_ours(&draft.metadata) => {
                draft.metadata.owner_references = metadata.owner_references;
                draft
            }
            Some(_) => return Err(Error::NameTaken(format!("Secret {name}"))),
        };
        Ok((stored, draft))
    }

    /// Writes `secret` unless it is what was `stored`, and returns whether it did.
    pub(super) async fn store_secret(
        &self,
        stored: Option<Secret>,
        secret: Secret,
    ) -> kube::Result<bool> {
        let (secrets, params) = (self.api::<Secret>(), PostParams::default());
        match stored {
            None => secrets.create(&params, &secret).await?,
            Some(stored) if stored == secret => return Ok(false),
            Some(_) => secrets.replace(&secret.name_any(), &params, &secret).await?,
        };
        Ok(true)
    }
}
