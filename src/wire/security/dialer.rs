//! How our own connections are secured: those of a tool, and those between brokers.

use std::sync::Arc;
use std::{fmt, io};

use tokio::net::TcpStream;

use super::sasl::{Login, Mechanism};
use super::tls::TlsClient;
use super::{SetupError, Stream, jaas};
use crate::config::{Properties, Settings, keys};
use crate::ids::SecurityProtocol;

/// The default is plain text, without a login. Cheap to clone.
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
    pub fn new(settings: &Settings) -> Result<Self, SetupError> {
        let as_broker = Dialer::for_peers(settings, &settings.inter_broker_listener())?;
        let as_controller = match settings.control_plane_listener() {
            Some(listener) => Dialer::for_peers(settings, &listener)?,
            None => as_broker.clone(),
        };
        Ok(Self { as_broker, as_controller })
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
        Self::new(protocol, &settings, || {
            let named = properties.get("sasl.mechanism").map_or("GSSAPI", String::as_str);
            let mechanism = Mechanism::required("sasl.mechanism", named)?;
            let modules = match settings.get(keys::SASL_JAAS_CONFIG) {
                Some(text) => jaas::parse_setting(&text.0)?,
                None => jaas::from_file(&["KafkaClient"])?,
            };
            Login::new(mechanism, &modules, keys::SASL_JAAS_CONFIG.name)
        })
    }

    /// For reaching other brokers through the listener of this name.
    fn for_peers(settings: &Settings, listener: &str) -> Result<Self, SetupError> {
        let endpoint = settings.listeners().into_iter().find(|it| it.listener == listener);
        let protocol = endpoint.map_or(SecurityProtocol::Plaintext, |it| it.protocol);
        Self::new(protocol, &settings.for_listener(listener)?, || {
            let key = keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL;
            let mechanism = Mechanism::required(key.name, &settings.get(key))?;
            if !Mechanism::enabled(settings, listener)?.contains(&mechanism) {
                return Err(SetupError::invalid(key.name, "it is not in sasl.enabled.mechanisms"));
            }
            let (modules, source) = jaas::of_listener(settings, listener, mechanism.name())?;
            Login::new(mechanism, &modules, &source)
        })
    }

    fn new(
        protocol: SecurityProtocol,
        settings: &Settings,
        login: impl FnOnce() -> Result<Login, SetupError>,
    ) -> Result<Self, SetupError> {
        let tls = protocol.has_tls().then(|| TlsClient::new(settings)).transpose()?;
        let login = protocol.has_sasl().then(login).transpose()?;
        Ok(Self { tls, login: login.map(Arc::new) })
    }

    /// Does the TLS handshake, if there is to be one.
    pub async fn secure(&self, socket: TcpStream, host: &str) -> io::Result<Stream> {
        let Some(tls) = &self.tls else { return Ok(Stream::Left(socket)) };
        Ok(Stream::Right(tls.connect(socket, host, |hosts| hosts.include(host)).await?))
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer").field("tls", &self.tls.is_some()).finish_non_exhaustive()
    }
}
