use std::net::IpAddr;

use anyhow::Context;
use understudy_crds::PodSettings;

/// The pod that this member lives in, as injection and the kubelet describe it.
pub(crate) struct Pod {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) ip: IpAddr,
    pub(crate) settings: PodSettings,
}

impl Pod {
    pub(crate) fn from_environment() -> anyhow::Result<Self> {
        let variable = |name| {
            std::env::var(name).with_context(|| format!("{name} is not set: injection sets it"))
        };
        Ok(Self {
            namespace: variable("POD_NAMESPACE")?,
            name: variable("POD_NAME")?,
            uid: variable("POD_UID")?,
            ip: variable("POD_IP")?.parse()?,
            settings: serde_json::from_str(&variable(PodSettings::VARIABLE)?)?,
        })
    }
}
