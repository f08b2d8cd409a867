//! Builds OpenSSL's context from stores, protocol versions and cipher suites.

use itertools::Itertools;
use openssl::bn::BigNum;
use openssl::dh::Dh;
use openssl::error::ErrorStack;
use openssl::ssl::{
    SslContext, SslContextBuilder, SslMethod, SslMode, SslOptions, SslVerifyMode, SslVersion,
    cipher_name,
};
use openssl::x509::X509;
use openssl::x509::verify::X509VerifyFlags;

use super::describe;
use super::stores::{Identity, Store};
use crate::security::SetupError;

/// The suites of TLS 1.2 that have forward secrecy. A DSA key can be used only with DHE.
const DEFAULT_SUITES: &str = "ECDHE+AESGCM:ECDHE+CHACHA20:DHE+AESGCM:ECDHE+AES:DHE+AES:!AESCCM";
const NEVER: &str = "!aNULL:!eNULL:!PSK";
/// Listed because OpenSSL's default may lack DSA, which is the default of Java 8's keytool.
const SIGNATURES: &str = "ECDSA+SHA256:ECDSA+SHA384:ECDSA+SHA512:ed25519:ed448:\
    rsa_pss_rsae_sha256:rsa_pss_rsae_sha384:rsa_pss_rsae_sha512:\
    rsa_pss_pss_sha256:rsa_pss_pss_sha384:rsa_pss_pss_sha512:\
    RSA+SHA256:RSA+SHA384:RSA+SHA512:DSA+SHA256";

/// The settings of one side of a connection. Each list comes with the name of its setting.
pub struct TlsOptions {
    pub keystore: Option<Store>,
    pub key_password: Option<String>,
    pub truststore: Option<Store>,
    pub protocols: (&'static str, Vec<String>),
    pub suites: (&'static str, Vec<String>),
}

impl TlsOptions {
    /// Without a truststore, a client trusts the system's authorities.
    pub fn for_client(&self) -> Result<SslContext, SetupError> {
        let mut builder = self.builder()?;
        builder.set_verify(SslVerifyMode::PEER);
        match &self.truststore {
            Some(store) => trust(&mut builder, store.trusted()?)?,
            None => builder.set_default_verify_paths()?,
        }
        Ok(finish(builder))
    }

    pub fn for_server(&self, client_auth: SslVerifyMode) -> Result<SslContext, SetupError> {
        if self.keystore.is_none() {
            let lack = "A listener with TLS needs ssl.keystore.location";
            return Err(SetupError::Missing(lack.into()));
        }
        let mut builder = self.builder()?;
        builder.set_verify(client_auth);
        if client_auth != SslVerifyMode::NONE {
            let lack =
                || SetupError::Missing("ssl.client.auth needs ssl.truststore.location".into());
            let trusted = self.truststore.as_ref().ok_or_else(lack)?.trusted()?;
            // A client with several keys chooses by these names.
            trusted.iter().try_for_each(|authority| builder.add_client_ca(authority))?;
            trust(&mut builder, trusted)?;
        }
        // Without this, a client that has a certificate and resumes a session is refused.
        builder.set_session_id_context(b"zurau")?;
        builder.set_options(SslOptions::CIPHER_SERVER_PREFERENCE);
        let group = Dh::from_pqg(BigNum::get_rfc3526_prime_2048()?, None, BigNum::from_u32(2)?)?;
        builder.set_tmp_dh(&group)?;
        Ok(finish(builder))
    }

    fn builder(&self) -> Result<SslContextBuilder, SetupError> {
        let mut builder = SslContext::builder(SslMethod::tls())?;
        // Level 2 refuses SHA-1 signatures, and RSA and DSA keys of under 2048 bits.
        builder.set_security_level(2);
        builder.set_sigalgs_list(SIGNATURES)?;
        // Frames carry their own lengths, so an end without TLS's closing message hides nothing.
        builder.set_options(SslOptions::NO_RENEGOTIATION | SslOptions::IGNORE_UNEXPECTED_EOF);
        builder.set_mode(
            SslMode::ACCEPT_MOVING_WRITE_BUFFER
                | SslMode::ENABLE_PARTIAL_WRITE
                | SslMode::RELEASE_BUFFERS,
        );
        builder.set_read_ahead(true);
        self.choose_versions_and_suites(&mut builder)?;
        if let Some(store) = &self.keystore {
            let identity = store.identity(self.key_password.as_deref())?;
            present(&mut builder, identity).map_err(|errors| store.unusable(describe(&errors)))?;
        }
        Ok(builder)
    }

    fn choose_versions_and_suites(
        &self,
        builder: &mut SslContextBuilder,
    ) -> Result<(), SetupError> {
        let ((of_protocols, protocols), (of_suites, suites)) = (&self.protocols, &self.suites);
        let [mut tls12, mut tls13] =
            ["TLSv1.2", "TLSv1.3"].map(|it| protocols.contains(&it.into()));
        if !tls12 && !tls13 {
            return Err(SetupError::invalid(of_protocols, "it must hold TLSv1.2 or TLSv1.3"));
        }
        if suites.is_empty() {
            builder.set_cipher_list(&format!("{DEFAULT_SUITES}:{NEVER}"))?;
        } else {
            // Java uses the standard names. OpenSSL keeps those only for the suites of TLS 1.3.
            let names = suites.iter().filter(|it| !it.contains('\0')).map(|it| cipher_name(it));
            let (newer, older): (Vec<_>, Vec<_>) = names
                .filter(|name| *name != "(NONE)" && !name.ends_with("_SCSV"))
                .partition(|name| name.starts_with("TLS_"));
            let list = older.iter().chain([&NEVER]).join(":");
            tls12 &= !older.is_empty() && builder.set_cipher_list(&list).is_ok();
            tls13 &= !newer.is_empty() && builder.set_ciphersuites(&newer.join(":")).is_ok();
            if !tls12 && !tls13 {
                let reason = format!("it names no safe suite for the versions in {of_protocols}");
                return Err(SetupError::invalid(of_suites, reason));
            }
        }
        let (older, newer) = (Some(SslVersion::TLS1_2), Some(SslVersion::TLS1_3));
        builder.set_min_proto_version(if tls12 { older } else { newer })?;
        Ok(builder.set_max_proto_version(if tls13 { newer } else { older })?)
    }
}

fn present(builder: &mut SslContextBuilder, identity: Identity) -> Result<(), ErrorStack> {
    builder.set_certificate(&identity.certificate)?;
    builder.set_private_key(&identity.key)?;
    identity.issuers.into_iter().try_for_each(|issuer| builder.add_extra_chain_cert(issuer))
}

fn trust(builder: &mut SslContextBuilder, trusted: Vec<X509>) -> Result<(), ErrorStack> {
    // As in Java, a chain may end at any certificate of the truststore, self-signed or not.
    builder.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    trusted.into_iter().try_for_each(|it| builder.cert_store_mut().add_cert(it))
}

fn finish(builder: SslContextBuilder) -> SslContext {
    // An error left in this thread's queue would be blamed on the next connection that it serves.
    drop(ErrorStack::get());
    builder.build()
}
