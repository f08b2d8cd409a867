//! Builds TLS configurations from Kafka's `ssl.*` settings.

mod names;
mod stores;

use std::sync::Arc;

pub use names::{NameRules, Unnamed};
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{
    self, ClientConfig, ConfigBuilder, ConfigSide, DigitallySignedStruct, RootCertStore,
    ServerConfig, SignatureScheme, WantsVerifier, WantsVersions, version,
};

use super::SetupError;
use crate::config::{Settings, keys};

pub fn server_config(settings: &Settings, may_ask: bool) -> Result<Arc<ServerConfig>, SetupError> {
    let provider = provider(settings)?;
    let builder = with_versions(ServerConfig::builder_with_provider(provider.clone()), settings)?;
    let client_auth = settings.get(keys::SSL_CLIENT_AUTH);
    let builder = if may_ask && client_auth != "none" {
        let roots = stores::trusted(settings)?.ok_or_else(|| {
            SetupError::Missing("ssl.client.auth needs ssl.truststore.location".into())
        })?;
        let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider);
        let verifier =
            if client_auth == "required" { verifier } else { verifier.allow_unauthenticated() };
        builder.with_client_cert_verifier(verifier.build().map_err(bad_truststore)?)
    } else {
        builder.with_no_client_auth()
    };
    let (chain, key) = stores::own(settings)?.ok_or_else(|| {
        SetupError::Missing("A listener with TLS needs ssl.keystore.location".into())
    })?;
    Ok(Arc::new(builder.with_single_cert(chain, key).map_err(bad_keystore)?))
}

pub fn client_config(settings: &Settings) -> Result<Arc<ClientConfig>, SetupError> {
    let provider = provider(settings)?;
    let roots = Arc::new(stores::trusted(settings)?.unwrap_or_else(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots
    }));
    let builder = with_versions(ClientConfig::builder_with_provider(provider.clone()), settings)?;
    let named = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
    let named = named.build().map_err(bad_truststore)?;
    let builder = if settings.get(keys::SSL_ENDPOINT_IDENTIFICATION_ALGORITHM).is_empty() {
        builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyName {
            named,
            roots,
            provider,
        }))
    } else {
        builder.with_webpki_verifier(named)
    };
    Ok(Arc::new(match stores::own(settings)? {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(bad_keystore)?,
        None => builder.with_no_client_auth(),
    }))
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, as do Kafka 2.4's peers")]
fn provider(settings: &Settings) -> Result<Arc<CryptoProvider>, SetupError> {
    let (mut provider, wanted) = (ring::default_provider(), settings.get(keys::SSL_CIPHER_SUITES));
    provider.cipher_suites.retain(|suite| {
        let name = suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
        wanted.is_empty() || wanted.contains(&name)
    });
    if provider.cipher_suites.is_empty() {
        let reason = "zurau has only the ECDHE and TLS 1.3 suites with AES-GCM or ChaCha20";
        return Err(SetupError::invalid(keys::SSL_CIPHER_SUITES.name, reason));
    }
    Ok(Arc::new(provider))
}

fn with_versions<Side: ConfigSide>(
    builder: ConfigBuilder<Side, WantsVersions>,
    settings: &Settings,
) -> Result<ConfigBuilder<Side, WantsVerifier>, SetupError> {
    let wanted = settings.get(keys::SSL_ENABLED_PROTOCOLS);
    let known = [("TLSv1.2", &version::TLS12), ("TLSv1.3", &version::TLS13)];
    let enabled = known.iter().filter(|(name, _)| wanted.iter().any(|one| one == name));
    let versions: Vec<_> = enabled.map(|(_, version)| *version).collect();
    builder.with_protocol_versions(&versions).map_err(|_| {
        let reason = "it must hold TLSv1.2 or TLSv1.3, whichever ssl.cipher.suites are for";
        SetupError::invalid(keys::SSL_ENABLED_PROTOCOLS.name, reason)
    })
}

fn bad_keystore(cause: rustls::Error) -> SetupError {
    SetupError::invalid(keys::SSL_KEYSTORE_LOCATION.name, cause)
}

fn bad_truststore(cause: impl ToString) -> SetupError {
    SetupError::invalid(keys::SSL_TRUSTSTORE_LOCATION.name, cause)
}

/// Checks a broker's certificate in every way but for the host that it names.
#[derive(Debug)]
struct AnyName {
    named: Arc<WebPkiServerVerifier>,
    roots: Arc<RootCertStore>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(certificate)?,
            &self.roots,
            intermediates,
            now,
            self.provider.signature_verification_algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.named.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.named.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.named.supported_verify_schemes()
    }
}
