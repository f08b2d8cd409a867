//! TLS through the system's OpenSSL: Kafka's `ssl.*` settings, and both sides of a handshake.

mod context;
mod der;
mod jks;
mod names;
mod peer;
mod pkcs12;
mod stores;

use std::io;
use std::pin::Pin;

pub use context::TlsOptions;
pub use names::{NameRules, PrincipalError};
use openssl::error::ErrorStack;
use openssl::ssl::{self, Ssl, SslContext, SslVerifyMode};
use openssl::x509::{X509, X509VerifyResult};
pub use peer::Hosts;
use stores::Source;
pub use stores::Store;
use tokio::net::TcpStream;

use super::{SetupError, jaas};
use crate::config::{Key, Settings, keys};

pub type TlsStream = tokio_openssl::SslStream<TcpStream>;

pub struct TlsServer(SslContext);

impl TlsServer {
    /// The listener follows `ssl.client.auth` only if `may_ask` is set.
    pub fn new(settings: &Settings, may_ask: bool) -> Result<Self, SetupError> {
        let client_auth = match settings.get(keys::SSL_CLIENT_AUTH).as_str() {
            "required" if may_ask => SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT,
            "requested" if may_ask => SslVerifyMode::PEER,
            _ => SslVerifyMode::NONE,
        };
        profile(settings)?.for_server(client_auth).map(Self)
    }

    /// Gives the client's certificate too, if it has shown one.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<(TlsStream, Option<X509>)> {
        let mut stream = TlsStream::new(Ssl::new(&self.0)?, socket)?;
        let outcome = Pin::new(&mut stream).accept().await;
        let certificate = verified_peer(&stream, outcome)?;
        Ok((stream, certificate))
    }
}

#[derive(Clone, Debug)]
pub struct TlsClient {
    pub context: SslContext,
    pub checks_host: bool,
}

impl TlsClient {
    pub fn new(settings: &Settings) -> Result<Self, SetupError> {
        let checks_host = !settings.get(keys::SSL_ENDPOINT_IDENTIFICATION_ALGORITHM).is_empty();
        Ok(Self { context: profile(settings)?.for_client()?, checks_host })
    }

    /// `is_for_host` decides whether the hosts in the server's certificate include `host`.
    pub async fn connect(
        &self,
        socket: TcpStream,
        host: &str,
        is_for_host: impl FnOnce(&Hosts) -> bool,
    ) -> io::Result<TlsStream> {
        let mut session = Ssl::new(&self.context)?;
        if host.parse::<std::net::IpAddr>().is_err() {
            session.set_hostname(host)?;
        }
        let mut stream = TlsStream::new(session, socket)?;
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

fn profile(settings: &Settings) -> Result<TlsOptions, SetupError> {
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

/// The truststore that Java's own option puts in the place of the system's authorities.
pub fn default_truststore() -> Option<Store> {
    let setting = "-Djavax.net.ssl.trustStore";
    let option = |suffix| jaas::java_option(&format!("{setting}{suffix}"));
    let source = Source::File { path: option("")?, kind: option("Type").unwrap_or("JKS".into()) };
    Some(Store { setting, source, password: option("Password") })
}

/// The peer's certificate after a handshake, or why the handshake failed.
fn verified_peer(stream: &TlsStream, outcome: Result<(), ssl::Error>) -> io::Result<Option<X509>> {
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
