//! What one listener demands of those who connect.

use std::io;

use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::sasl::Offer;
use super::tls::{self, NameRules, Unnamed};
use super::{ANONYMOUS, SetupError, Stream};
use crate::config::{Settings, keys};
use crate::ids::Endpoint;

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("its TLS handshake failed: {0}")]
    Tls(#[from] io::Error),
    #[error(transparent)]
    Unnamed(#[from] Unnamed),
}

pub struct Acceptor {
    tls: Option<(TlsAcceptor, NameRules)>,
    /// Present if a peer must log in before anything else.
    pub sasl: Option<Offer>,
}

impl Acceptor {
    pub fn new(settings: &Settings, endpoint: &Endpoint) -> Result<Self, SetupError> {
        let (own, protocol) = (settings.for_listener(&endpoint.listener)?, endpoint.protocol);
        let tls = protocol.has_tls().then(|| {
            // As in Kafka 2.4, a listener with SASL asks for no certificate.
            let config = tls::server_config(&own, !protocol.has_sasl())?;
            let rules = NameRules::parse(&own.get(keys::SSL_PRINCIPAL_MAPPING_RULES))?;
            Ok::<_, SetupError>((TlsAcceptor::from(config), rules))
        });
        let sasl = protocol.has_sasl().then(|| Offer::new(settings, &endpoint.listener));
        Ok(Self { tls: tls.transpose()?, sasl: sasl.transpose()? })
    }

    /// Does the TLS handshake if there is to be one, and gives the user that it shows.
    pub async fn accept(&self, socket: TcpStream) -> Result<(Stream, String), HandshakeError> {
        let Some((acceptor, rules)) = &self.tls else {
            return Ok((Stream::Left(socket), ANONYMOUS.to_owned()));
        };
        let stream = acceptor.accept(socket).await?;
        let user = match stream.get_ref().1.peer_certificates().and_then(<[_]>::first) {
            Some(certificate) => rules.user_of(certificate)?,
            None => ANONYMOUS.to_owned(),
        };
        Ok((Stream::Right(Box::new(stream.into())), user))
    }
}
