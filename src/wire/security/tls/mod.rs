//! TLS through the system's OpenSSL: Kafka's `ssl.*` settings, and both sides of a handshake.

mod der;
mod expiry;
mod jks;
mod names;
mod peer;
mod pkcs12;
mod stores;
mod stream;

use std::io;
use std::pin::Pin;
use std::sync::Arc;

use itertools::Itertools;
use openssl::bn::BigNum;
use openssl::dh::Dh;
use openssl::error::ErrorStack;
use openssl::pkey::Id;
use openssl::ssl::{
    self, Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslOptions, SslVerifyMode,
    SslVersion, cipher_name,
};
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509VerifyResult};
use parking_lot::RwLock;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_openssl::SslStream;

pub use self::expiry::Certificate;
pub use self::names::{NameRules, PrincipalError};
pub use self::peer::Hosts;
use self::stores::Source;
pub use self::stores::{Identity, Store, Stores};
pub use self::stream::{BufferedSocket, MAX_UNSENT_UNDER_TLS, TlsStream};
use super::{SetupError, jaas};
use crate::config::{Key, Settings, keys};

/// Each has its own cache of sessions and its own keys for tickets. So a session that an earlier
/// server granted, under an authority that has since been removed, cannot be resumed.
pub struct TlsServer(SslContext);

impl TlsServer {
    pub fn new(
        options: &TlsOptions,
        stores: &Stores,
        client_auth: SslVerifyMode,
    ) -> Result<Self, SetupError> {
        options.for_server(stores, client_auth).map(Self)
    }

    /// Gives the client's certificate too, if it has shown one.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        socket: S,
    ) -> io::Result<(SslStream<S>, Option<X509>)> {
        let mut stream = SslStream::new(Ssl::new(&self.0)?, socket)?;
        let outcome = Pin::new(&mut stream).accept().await;
        let certificate = verified_peer(&stream, outcome)?;
        Ok((stream, certificate))
    }

    /// Runs both sides of a handshake in memory.
    pub async fn rehearse(&self, client: &TlsClient, host: &str) -> io::Result<()> {
        let (near, far) = tokio::io::duplex(64 << 10);
        let connect = client.connect(near, host, |hosts| hosts.include(host));
        let (connected, accepted) = tokio::join!(connect, self.accept(far));
        connected.and(accepted).map(drop)
    }
}

/// Clones share their keys and authorities, and so all follow [`Self::adopt`].
#[derive(Clone, Debug)]
pub struct TlsClient {
    context: Arc<RwLock<SslContext>>,
    checks_host: bool,
}

impl TlsClient {
    pub fn new(options: &TlsOptions, stores: &Stores) -> Result<Self, SetupError> {
        let context = Arc::new(RwLock::new(options.for_client(stores)?));
        Ok(Self { context, checks_host: options.checks_host })
    }

    /// Uses the other's keys and authorities for the connections that are opened from now on.
    pub fn adopt(&self, other: &Self) {
        let context = other.context.read().clone();
        *self.context.write() = context;
    }

    /// `is_for_host` decides whether the hosts in the server's certificate include `host`.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        socket: S,
        host: &str,
        is_for_host: impl FnOnce(&Hosts) -> bool,
    ) -> io::Result<SslStream<S>> {
        let mut session = Ssl::new(&self.context.read())?;
        if host.parse::<std::net::IpAddr>().is_err() {
            session.set_hostname(host)?;
        }
        let mut stream = SslStream::new(session, socket)?;
        let outcome = Pin::new(&mut stream).connect().await;
        let certificate = verified_peer(&stream, outcome)?;
        let certificate = certificate.ok_or_else(|| io::Error::other("it has no certificate"))?;
        let hosts = Hosts::of(&certificate);
        if self.checks_host && !is_for_host(&hosts) {
            return Err(io::Error::other(hosts.mismatch(host)));
        }
        Ok(stream)
    }
}

/// The `ssl.*` settings of a client, or of one listener.
pub fn profile(settings: &Settings) -> Result<TlsOptions, SetupError> {
    let file = |location, password, kind: Key<String>| {
        Store::at(settings, location, password, |_| settings.get(kind))
    };
    let keystore =
        file(keys::SSL_KEYSTORE_LOCATION, keys::SSL_KEYSTORE_PASSWORD, keys::SSL_KEYSTORE_TYPE);
    let truststore = file(
        keys::SSL_TRUSTSTORE_LOCATION,
        keys::SSL_TRUSTSTORE_PASSWORD,
        keys::SSL_TRUSTSTORE_TYPE,
    );
    let chain = settings.get(keys::SSL_KEYSTORE_CERTIFICATE_CHAIN).map_or(String::new(), |it| it.0);
    let key = settings.get(keys::SSL_KEYSTORE_KEY).map(|key| format!("{} {chain}", key.0));
    let trusted = settings.get(keys::SSL_TRUSTSTORE_CERTIFICATES).map(|it| it.0);
    let truststore = file_or_text(truststore, keys::SSL_TRUSTSTORE_CERTIFICATES.name, trusted)?;
    let list = |key: Key<Vec<String>>| (key.name, settings.get(key));
    Ok(TlsOptions {
        keystore: file_or_text(keystore, keys::SSL_KEYSTORE_KEY.name, key)?,
        key_password: settings.get(keys::SSL_KEY_PASSWORD).map(|it| it.0),
        truststore: truststore.or_else(default_truststore),
        protocols: list(keys::SSL_ENABLED_PROTOCOLS),
        suites: list(keys::SSL_CIPHER_SUITES),
        checks_host: !settings.get(keys::SSL_ENDPOINT_IDENTIFICATION_ALGORITHM).is_empty(),
    })
}

fn file_or_text(
    file: Option<Store>,
    setting: &'static str,
    text: Option<String>,
) -> Result<Option<Store>, SetupError> {
    match (file, text.filter(|text| !text.trim().is_empty())) {
        (Some(file), Some(_)) => {
            Err(SetupError::invalid(setting, format!("{} is set too", file.setting)))
        }
        (_, Some(text)) => Ok(Some(Store { setting, source: Source::Text(text), password: None })),
        (file, None) => Ok(file),
    }
}

pub const DEFAULT_TRUSTSTORE_OPTION: &str = "-Djavax.net.ssl.trustStore";

/// The truststore that Java's own option puts in the place of the system's authorities.
pub fn default_truststore() -> Option<Store> {
    let setting = DEFAULT_TRUSTSTORE_OPTION;
    let option = |suffix| jaas::java_option(&format!("{setting}{suffix}"));
    let source = Source::File { path: option("")?, kind: option("Type").unwrap_or("JKS".into()) };
    Some(Store { setting, source, password: option("Password") })
}

/// The peer's certificate after a handshake, or why the handshake failed.
fn verified_peer<S>(
    stream: &SslStream<S>,
    outcome: Result<(), ssl::Error>,
) -> io::Result<Option<X509>> {
    let (verdict, certificate) = (stream.ssl().verify_result(), stream.ssl().peer_certificate());
    let refusal = |reason: &str| format!("the certificate is refused: {}", explain(reason));
    Err(io::Error::other(match outcome {
        _ if verdict != X509VerifyResult::OK => refusal(verdict.error_string()),
        Ok(()) if certificate.as_deref().is_none_or(peer::may_sign) => return Ok(certificate),
        Ok(()) => refusal("its key usage lacks digitalSignature"),
        Err(error) => match (error.ssl_error(), error.io_error()) {
            (Some(errors), _) => describe(errors),
            (None, Some(cause)) => cause.to_string(),
            (None, None) => "the peer closed the connection".to_owned(),
        },
    }))
}

/// The first cause, without OpenSSL's codes and source lines.
pub fn describe(errors: &ErrorStack) -> String {
    let reason = errors.errors().iter().find_map(|error| error.reason());
    explain(reason.unwrap_or("OpenSSL gives no reason")).to_owned()
}

/// Rewords those of OpenSSL's reasons that do not say what to change.
fn explain(reason: &str) -> &str {
    match reason {
        "ee key too small" | "EE certificate key too weak" => {
            "its key is too short; RSA and DSA keys need at least 2048 bits"
        }
        "ca key too small" | "CA certificate key too weak" => {
            "an issuer's key is too short; RSA and DSA keys need at least 2048 bits"
        }
        "ca md too weak" | "CA signature digest algorithm too weak" => {
            "its chain is signed with SHA-1 or MD5, and must be signed again with SHA-256"
        }
        "self-signed certificate"
        | "self-signed certificate in certificate chain"
        | "unable to get local issuer certificate" => "the truststore has none of its issuers",
        "invalid CA certificate" => "its issuer lacks the basic constraint CA:TRUE",
        "unsupported certificate purpose" | "unsuitable certificate purpose" => {
            "its key usage does not allow this; brokers need both serverAuth and clientAuth"
        }
        "wrong version number" => "the peer does not speak TLS",
        // The words before these depend on the version of OpenSSL.
        _ if ["certificate unknown", "bad certificate", "unknown ca"]
            .iter()
            .any(|alert| reason.ends_with(alert)) =>
        {
            "the peer does not accept our certificate, or demands one"
        }
        other => other,
    }
}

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
    /// Whether a client wants the server's certificate to be for the host that it dialled.
    pub checks_host: bool,
}

impl TlsOptions {
    pub fn read(&self) -> Result<Stores, SetupError> {
        Ok(Stores { identity: self.read_identity()?, trusted: self.read_trusted()? })
    }

    /// Reads the keystore, and checks that OpenSSL will present what it holds.
    pub fn read_identity(&self) -> Result<Option<Identity>, SetupError> {
        let Some(store) = &self.keystore else { return Ok(None) };
        let mut builder = self.builder(&Stores::default())?;
        let identity = store.identity(self.key_password.as_deref())?;
        if identity.key.id() == Id::DSA && !has_dsa_suites()? {
            let lack = "its key is DSA, for which this system's OpenSSL has no cipher suite; \
                make an RSA or EC key";
            return Err(store.unusable(lack.into()));
        }
        present(&mut builder, &identity).map_err(|errors| store.unusable(describe(&errors)))?;
        forget_errors();
        Ok(Some(identity))
    }

    pub fn read_trusted(&self) -> Result<Option<Vec<X509>>, SetupError> {
        self.truststore.as_ref().map(Store::trusted).transpose()
    }

    /// Without a truststore, a client trusts the system's authorities.
    fn for_client(&self, stores: &Stores) -> Result<SslContext, SetupError> {
        let mut builder = self.builder(stores)?;
        builder.set_verify(SslVerifyMode::PEER);
        match &stores.trusted {
            Some(trusted) => trust(&mut builder, trusted)?,
            None => builder.set_default_verify_paths()?,
        }
        Ok(finish(builder))
    }

    fn for_server(
        &self,
        stores: &Stores,
        client_auth: SslVerifyMode,
    ) -> Result<SslContext, SetupError> {
        if stores.identity.is_none() {
            let lack = "A listener with TLS needs ssl.keystore.location";
            return Err(SetupError::Missing(lack.into()));
        }
        let mut builder = self.builder(stores)?;
        builder.set_verify(client_auth);
        if client_auth != SslVerifyMode::NONE {
            let lack =
                || SetupError::Missing("ssl.client.auth needs ssl.truststore.location".into());
            let trusted = stores.trusted.as_ref().ok_or_else(lack)?;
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

    fn builder(&self, stores: &Stores) -> Result<SslContextBuilder, SetupError> {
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
        stores.identity.iter().try_for_each(|identity| present(&mut builder, identity))?;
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

/// Some systems take them out of their OpenSSL.
fn has_dsa_suites() -> Result<bool, ErrorStack> {
    Ok(SslContext::builder(SslMethod::tls())?.set_cipher_list("kDHE+aDSS").is_ok())
}

fn present(builder: &mut SslContextBuilder, identity: &Identity) -> Result<(), ErrorStack> {
    builder.set_certificate(&identity.certificate)?;
    builder.set_private_key(&identity.key)?;
    identity.issuers.iter().cloned().try_for_each(|issuer| builder.add_extra_chain_cert(issuer))
}

fn trust(builder: &mut SslContextBuilder, trusted: &[X509]) -> Result<(), ErrorStack> {
    // As in Java, a chain may end at any certificate of the truststore, self-signed or not.
    builder.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    trusted.iter().cloned().try_for_each(|it| builder.cert_store_mut().add_cert(it))
}

/// An error left in this thread's queue would be blamed on the next connection that it serves.
pub fn forget_errors() {
    drop(ErrorStack::get());
}

fn finish(builder: SslContextBuilder) -> SslContext {
    forget_errors();
    builder.build()
}
