//! The TLS and SASL that a listener requires of incoming connections.

use std::io;

use tokio::net::TcpStream;

use super::sasl::{EnabledMechanisms, Rejected};
use super::tls::{NameRules, PrincipalError, TlsServer};
use super::{ANONYMOUS, SetupError, Stream};
use crate::config::{Settings, keys};
use crate::ids::Endpoint;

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

pub struct Acceptor {
    tls: Option<(TlsServer, NameRules)>,
    /// Present if a peer must log in before anything else.
    pub sasl: Option<EnabledMechanisms>,
}

impl Acceptor {
    pub fn new(settings: &Settings, endpoint: &Endpoint) -> Result<Self, SetupError> {
        let (own, protocol) = (settings.for_listener(&endpoint.listener)?, endpoint.protocol);
        let tls = protocol.has_tls().then(|| {
            // As in Kafka 2.8, a listener with SASL follows only an `ssl.client.auth` of its own.
            let own_name = format!("listener.name.{}.ssl.client.auth", endpoint.listener);
            let has_own = settings.file().keys().any(|name| name.eq_ignore_ascii_case(&own_name));
            let server = TlsServer::new(&own, !protocol.has_sasl() || has_own)?;
            let rules = NameRules::parse(&own.get(keys::SSL_PRINCIPAL_MAPPING_RULES))?;
            Ok::<_, SetupError>((server, rules))
        });
        let sasl =
            protocol.has_sasl().then(|| EnabledMechanisms::new(settings, &endpoint.listener));
        Ok(Self { tls: tls.transpose()?, sasl: sasl.transpose()? })
    }

    /// Does the TLS handshake if there is to be one, and gives the user that it shows.
    pub async fn accept(&self, socket: TcpStream) -> Result<(Stream, String), HandshakeError> {
        let Some((server, rules)) = &self.tls else {
            return Ok((Stream::Left(socket), ANONYMOUS.to_owned()));
        };
        let (stream, certificate) = server.accept(socket).await?;
        let user = match certificate.filter(|_| self.sasl.is_none()) {
            Some(certificate) => rules.user_of(&certificate)?,
            None => ANONYMOUS.to_owned(),
        };
        Ok((Stream::Right(stream), user))
    }
}
