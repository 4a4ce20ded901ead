//! Certificates that can be replaced while their users see the change at different times.
//!
//! A Secret holds the current certificate, and trusts the previous, the current and the next. So
//! whoever has one version of it can talk to whoever has the version before or after.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use understudy_crds::names::secret::{AUTHORITIES, CERTIFICATE, KEY};
use understudy_peer::{Credentials, CredentialsError};

pub(crate) type SecretData = BTreeMap<String, ByteString>;

const STATE: &str = "rotation.v1.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct State {
    names: Vec<String>,
    previous_authority: String,
    current: Generation,
    next: Generation,
    rotated: Timestamp,
}

impl State {
    /// Sooner if the certificate has less left than usual, after an outage or a change of
    /// `lifetime`. But never at once, since its users may be only one version apart.
    fn due(&self, lifetime: Duration) -> Timestamp {
        let left = self.current.expires.duration_since(self.rotated).try_into();
        self.rotated + (lifetime / 4).min(left.map_or(Duration::ZERO, |left: Duration| left / 3))
    }
}

#[derive(Serialize, Deserialize)]
struct Generation {
    authority: String,
    certificate: String,
    key: String,
    expires: Timestamp,
}

/// Makes the certificates in `data` fit for `names` at `now`. It changes nothing until that is due.
pub(crate) fn rotate(
    data: &mut SecretData,
    names: &[String],
    now: Timestamp,
    lifetime: Duration,
) -> Result<Credentials, CredentialsError> {
    let issue = || {
        let expires = now + lifetime;
        let Credentials { authorities, certificate, key } =
            Credentials::issue(names, expires.into())?;
        Ok::<_, CredentialsError>(Generation { authority: authorities, certificate, key, expires })
    };
    let stored = data.get(STATE).and_then(|it| serde_json::from_slice::<State>(&it.0).ok());
    let fresh = |previous_authority, current, next| State {
        names: names.to_vec(),
        previous_authority,
        current,
        next,
        rotated: now,
    };
    let state = match stored.filter(|state| state.names == names && now < state.next.expires) {
        None => fresh(String::new(), issue()?, issue()?),
        Some(state) if now < state.due(lifetime) => state,
        Some(state) => fresh(state.current.authority, state.next, issue()?),
    };

    let State { previous_authority, current, next, .. } = &state;
    let credentials = Credentials {
        authorities: format!("{previous_authority}{}{}", current.authority, next.authority),
        certificate: current.certificate.clone(),
        key: current.key.clone(),
    };
    let Credentials { authorities, certificate, key } = credentials.clone();
    let state = serde_json::json!(state).to_string();
    let entries =
        [(AUTHORITIES, authorities), (CERTIFICATE, certificate), (KEY, key), (STATE, state)];
    data.extend(entries.map(|(name, text)| (name.into(), ByteString(text.into()))));
    Ok(credentials)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    /// The authority of the certificate in use on `day`, and all that are trusted then.
    fn on_day(data: &mut SecretData, day: u32) -> (String, String) {
        let now = Timestamp::from_second(2_000_000_000).unwrap() + DAY * day;
        let credentials = rotate(data, &["a".into()], now, DAY * 40).unwrap();
        let state: State = serde_json::from_slice(&data[STATE].0).unwrap();
        assert!(now < state.current.expires);
        (state.current.authority, credentials.authorities)
    }

    #[test]
    fn nothing_changes_for_a_quarter_of_the_lifetime() {
        let mut data = SecretData::new();
        on_day(&mut data, 0);
        let first = data.clone();
        on_day(&mut data, 9);
        assert_eq!(data, first);
    }

    #[test]
    fn neighbouring_versions_trust_each_other_and_old_ones_are_forgotten() {
        let mut data = SecretData::new();
        let versions = [0, 10, 20, 55].map(|day| on_day(&mut data, day));
        for [(old, old_trust), (new, new_trust)] in versions.array_windows() {
            assert_ne!(old, new);
            assert!(old_trust.contains(new) && new_trust.contains(old));
        }
        assert!(!versions[2].1.contains(&versions[0].0));
        assert_eq!(on_day(&mut data, 55), versions[3], "a late rotation is not followed at once");
        on_day(&mut data, 500);
    }
}
