use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{VerifierBuilderError, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// Certificates start this long ago, for nodes whose wall clock is behind.
const CLOCK_SKEW: Duration = Duration::from_secs(30 * 24 * 3600);

/// The cryptography behind all of the project's TLS.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but is what kube links")]
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[derive(Debug, thiserror::Error)]
pub enum CredentialsError {
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("the certificate or key is not valid PEM: {0}")]
    Pem(#[from] pem::Error),
    #[error("the certificate or key cannot be used: {0}")]
    Tls(#[from] rustls::Error),
    #[error("no usable authority: {0}")]
    Authority(#[from] VerifierBuilderError),
}

/// A certificate, its key and the authorities to trust, all in PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub authorities: String,
    pub certificate: String,
    pub key: String,
}

impl Credentials {
    /// The name in every member's certificate. Groups differ by their authority, not by name.
    pub const MEMBER: &str = "member.understudy.dev";

    /// Makes an authority and has it sign one certificate for `names`.
    ///
    /// The authority's key is thrown away, so nothing else can ever be signed with it.
    pub fn issue(names: &[String], expires: SystemTime) -> Result<Self, CredentialsError> {
        let params = |names: &[String], subject: String| {
            let mut params = CertificateParams::new(names)?;
            params.distinguished_name.push(DnType::CommonName, subject);
            params.not_before = (SystemTime::now() - CLOCK_SKEW).into();
            params.not_after = expires.into();
            Ok::<_, rcgen::Error>(params)
        };
        let mut authority = params(&[], "Understudy authority".into())?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let key = KeyPair::generate()?;
        let mut leaf = params(names, "Understudy".into())?;
        leaf.use_authority_key_identifier_extension = true;
        Ok(Self {
            certificate: leaf.signed_by(&key, &authority)?.pem(),
            authorities: authority.pem(),
            key: key.serialize_pem(),
        })
    }

    /// A server that asks its clients for no certificate.
    pub fn server(&self) -> Result<ServerConfig, CredentialsError> {
        let (chain, key) = self.identity()?;
        let server = ServerConfig::builder_with_provider(crypto());
        let server = server.with_safe_default_protocol_versions()?.with_no_client_auth();
        Ok(server.with_single_cert(chain, key)?)
    }

    pub(crate) fn mutual(&self) -> Result<(ClientConfig, ServerConfig), CredentialsError> {
        let mut roots = RootCertStore::empty();
        for authority in CertificateDer::pem_slice_iter(self.authorities.as_bytes()) {
            roots.add(authority?)?;
        }
        let roots = Arc::new(roots);
        let (chain, key) = self.identity()?;
        let provider = crypto();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain.clone(), key.clone_key())?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(chain, key)?;
        // Every member has the same name, so a ticket would be offered to the wrong one.
        client.resumption = rustls::client::Resumption::disabled();
        server.send_tls13_tickets = 0;
        Ok((client, server))
    }

    fn identity(
        &self,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), CredentialsError> {
        let certificate = CertificateDer::from_pem_slice(self.certificate.as_bytes())?;
        Ok((vec![certificate], PrivateKeyDer::from_pem_slice(self.key.as_bytes())?))
    }
}
