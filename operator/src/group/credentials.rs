//! The group's Secret: the members' certificate, and a token for the group's own ServiceAccount.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::ResourceExt;
use kube::api::PostParams;
use understudy_crds::names::object_name;
use understudy_crds::names::secret::API_TOKEN;
use understudy_peer::Credentials;

use super::objects::metadata;
use super::{Error, Pass};
use crate::rotation::rotate;

const TOKEN_DUE: &str = "understudy.dev/token-due";
/// A token dies with its account, even if another of the same name is made.
const TOKEN_ACCOUNT: &str = "understudy.dev/token-account";
/// The least that the API server grants.
const SHORTEST_TOKEN: Duration = Duration::from_secs(600);

impl Pass<'_> {
    /// Returns an object that the group needs, if its name is somebody else's.
    pub(super) async fn ensure_credentials(&self) -> Result<Option<String>, Error> {
        let (name, params) = (object_name(&self.group.name_any()), PostParams::default());
        let lifetime = self.reconciler.operator.config.credential_lifetime;
        let (secrets, accounts) = (self.api::<Secret>(), self.api::<ServiceAccount>());
        let (stored, account) = tokio::try_join!(secrets.get_opt(&name), accounts.get(&name))?;
        let fresh = || Secret { metadata: metadata(self.group, &name), ..Secret::default() };
        let mut secret = stored.clone().unwrap_or_else(fresh);
        let now = Timestamp::now();
        rotate(secret.data.get_or_insert_default(), &[Credentials::MEMBER.into()], now, lifetime)?;

        let notes = secret.annotations();
        let due: Option<Timestamp> = notes.get(TOKEN_DUE).and_then(|due| due.parse().ok());
        if due.is_none_or(|due| due <= now)
            || notes.get(TOKEN_ACCOUNT) != account.metadata.uid.as_ref()
        {
            let expiration_seconds = Some(lifetime.max(SHORTEST_TOKEN).as_secs() as i64);
            let spec = TokenRequestSpec { expiration_seconds, ..TokenRequestSpec::default() };
            let request = TokenRequest { spec, ..TokenRequest::default() };
            let granted = accounts.create_token_request(&name, &params, &request).await?.status;
            if let Some(granted) = granted {
                // The API server may grant less than was asked for.
                let lasts = granted.expiration_timestamp.0.duration_since(now).unsigned_abs();
                let due = now + lasts.min(lifetime) / 4;
                secret.annotations_mut().insert(TOKEN_DUE.into(), due.to_string());
                secret
                    .annotations_mut()
                    .insert(TOKEN_ACCOUNT.into(), account.uid().unwrap_or_default());
                secret
                    .data
                    .get_or_insert_default()
                    .insert(API_TOKEN.into(), ByteString(granted.token.into()));
            }
        }
        let conflict = self.ensure_exposure(secret.data.get_or_insert_default()).await?;
        self.store_secret(stored, secret).await?;
        Ok(conflict)
    }
}
