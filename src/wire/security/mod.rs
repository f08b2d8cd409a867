//! Who a peer is, by TLS and SASL, and what it may do, by ACLs.

mod acceptor;
pub mod acl;
mod dialer;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod jaas;
pub mod sasl;
mod tls;
pub mod zookeeper;

use std::path::PathBuf;

pub use acceptor::{Acceptor, HandshakeError};
pub use dialer::{Dialer, Peers};
use tokio::net::TcpStream;
use tokio_util::either::Either;

use crate::config::ConfigError;

/// The user of a connection that has not authenticated.
pub const ANONYMOUS: &str = "ANONYMOUS";

/// A connection in plain text, on the left, or under TLS.
pub type Stream = Either<TcpStream, tls::TlsStream>;

pub fn socket_of(stream: &Stream) -> &TcpStream {
    match stream {
        Either::Left(socket) => socket,
        Either::Right(tls) => tls.get_ref(),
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
