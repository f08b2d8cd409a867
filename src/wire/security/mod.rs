//! Who a peer is, by TLS and SASL, and what it may do, by ACLs.

pub mod acl;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod jaas;
mod listener;
pub mod passwords;
pub mod sasl;
mod tls;
pub mod zookeeper;

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use tokio::net::TcpStream;
use tokio_util::either::Either;

pub use self::listener::{Part, Secret, SecuredListener, watched_files};
use self::sasl::{EnabledMechanisms, Login, Mechanism, Rejected};
use self::tls::{BufferedSocket, NameRules, PrincipalError, TlsClient, TlsServer, TlsStream};
pub use self::tls::{Certificate, MAX_UNSENT_UNDER_TLS};
use crate::config::{ConfigError, Properties, Settings, keys};
use crate::ids::SecurityProtocol;

/// The user of a connection that has not authenticated.
pub const ANONYMOUS: &str = "ANONYMOUS";

/// A connection in plain text, on the left, or under TLS. A writer must flush it.
pub type Stream = Either<TcpStream, TlsStream<TcpStream>>;

pub fn socket_of(stream: &Stream) -> &TcpStream {
    match stream {
        Either::Left(socket) => socket,
        Either::Right(tls) => tls.socket(),
    }
}

/// Settings that cannot be honoured. None of these repeats a secret.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{setting} is not valid: {reason}")]
    Invalid { setting: &'static str, reason: String },
    #[error("Cannot use {} ({setting}): {reason}", file.display())]
    File { setting: &'static str, file: PathBuf, reason: String },
    #[error("{0}")]
    Missing(String),
    #[error("OpenSSL cannot be set up: {}", tls::describe(.0))]
    OpenSsl(#[from] openssl::error::ErrorStack),
}

impl SetupError {
    fn invalid(setting: &'static str, reason: impl ToString) -> Self {
        Self::Invalid { setting, reason: reason.to_string() }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("its TLS handshake failed: {0}")]
    Tls(#[from] io::Error),
    #[error(transparent)]
    PrincipalError(#[from] PrincipalError),
    /// The peer has chosen the name, so the log shows it escaped and in quotes.
    #[error("its login as {user:?} was refused ({rejected})")]
    Login { user: String, rejected: Rejected },
}

/// The TLS and SASL that a listener requires of incoming connections.
pub struct Acceptor {
    tls: Option<(TlsServer, NameRules)>,
    /// Present if a peer must log in before anything else.
    pub sasl: Option<EnabledMechanisms>,
}

impl Acceptor {
    /// Does the TLS handshake if there is to be one, and gives the user that it shows.
    pub async fn accept(&self, socket: TcpStream) -> Result<(Stream, String), HandshakeError> {
        let Some((server, rules)) = &self.tls else {
            return Ok((Stream::Left(socket), ANONYMOUS.to_owned()));
        };
        let (stream, certificate) = server.accept(BufferedSocket::new(socket)).await?;
        let user = match certificate.filter(|_| self.sasl.is_none()) {
            Some(certificate) => rules.user_of(&certificate)?,
            None => ANONYMOUS.to_owned(),
        };
        Ok((Stream::Right(TlsStream::new(stream)), user))
    }
}

/// How our own connections are secured: those of a tool, and those between brokers.
///
/// The default is plain text, without a login. Clones are cheap, and share their secrets.
#[derive(Clone, Default)]
pub struct Dialer {
    tls: Option<TlsClient>,
    pub login: Option<Arc<Login>>,
}

/// How a broker reaches the others.
#[derive(Clone)]
pub struct Peers {
    pub as_broker: Dialer,
    /// Through `control.plane.listener.name`, if that is set.
    pub as_controller: Dialer,
}

impl Peers {
    pub fn new(settings: &Settings, listeners: &[SecuredListener]) -> Self {
        let dialer_of =
            |name: String| listeners.iter().find(|it| it.endpoint.listener == name)?.dialer.clone();
        let as_broker = dialer_of(settings.inter_broker_listener()).unwrap_or_default();
        let as_controller = settings.control_plane_listener().and_then(dialer_of);
        Self { as_controller: as_controller.unwrap_or_else(|| as_broker.clone()), as_broker }
    }
}

impl Dialer {
    pub fn protocol(&self) -> SecurityProtocol {
        match (&self.login, &self.tls) {
            (None, None) => SecurityProtocol::Plaintext,
            (None, Some(_)) => SecurityProtocol::Ssl,
            (Some(_), None) => SecurityProtocol::SaslPlaintext,
            (Some(_), Some(_)) => SecurityProtocol::SaslSsl,
        }
    }

    /// Whether a client setting is one that [`Self::for_client`] reads.
    pub fn reads(name: &str) -> bool {
        name == "security.protocol" || name.starts_with("ssl.") || name.starts_with("sasl.")
    }

    /// From the settings of a Java client.
    pub fn for_client(properties: &Properties) -> Result<Self, SetupError> {
        let named = properties.get("security.protocol").map_or("PLAINTEXT", String::as_str);
        let protocol = SecurityProtocol::named(named).ok_or_else(|| {
            let known = "expected PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL";
            SetupError::invalid("security.protocol", known)
        })?;
        let shared_with_brokers = properties.iter().filter(|(name, _)| Self::reads(name));
        let mut file: Properties =
            shared_with_brokers.map(|(k, v)| (k.clone(), v.clone())).collect();
        // This is the default of Java's clients since Kafka 2.6.
        file.entry(keys::SSL_ENABLED_PROTOCOLS.name.into()).or_insert("TLSv1.2,TLSv1.3".into());
        let settings = Settings::new(file)?;
        let tls = protocol.has_tls().then(|| {
            let options = tls::profile(&settings)?;
            TlsClient::new(&options, &options.read()?)
        });
        let tls = tls.transpose()?;
        let login = protocol.has_sasl().then(|| {
            let named = properties.get("sasl.mechanism").map_or("GSSAPI", String::as_str);
            let mechanism = Mechanism::required("sasl.mechanism", named)?;
            let modules = match settings.get(keys::SASL_JAAS_CONFIG) {
                Some(text) => jaas::parse_setting(&text.0)?,
                None => jaas::from_file(&["KafkaClient"])?,
            };
            Login::new(mechanism, &modules, keys::SASL_JAAS_CONFIG.name)
        });
        Ok(Self { tls, login: login.transpose()?.map(Arc::new) })
    }

    /// Makes this dialer and its clones use the other's secrets from now on.
    fn adopt(&self, other: &Self) {
        self.tls.iter().zip(&other.tls).for_each(|(ours, theirs)| ours.adopt(theirs));
        self.login.iter().zip(&other.login).for_each(|(ours, theirs)| ours.adopt(theirs));
    }

    /// Does the TLS handshake, if there is to be one.
    pub async fn secure(&self, socket: TcpStream, host: &str) -> io::Result<Stream> {
        let Some(tls) = &self.tls else { return Ok(Stream::Left(socket)) };
        let stream = tls.connect(BufferedSocket::new(socket), host, |it| it.include(host)).await?;
        Ok(Stream::Right(TlsStream::new(stream)))
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer").field("tls", &self.tls.is_some()).finish_non_exhaustive()
    }
}
