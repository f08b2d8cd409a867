//! The reasons for which the broker closes a connection.

use std::io;
use std::time::Duration;

use zurau_wire::protocol::{BadRequest, ErrorCode, FrameError};
use zurau_wire::security::HandshakeError;
use zurau_wire::security::sasl::Rejected;

use super::limits::Limit;

/// How long a peer may take for its TLS handshake and SASL login together.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub enum CloseReason {
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Request(#[from] BadRequest),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
    #[error("it did not complete its handshake and login within {HANDSHAKE_TIMEOUT:?}")]
    SlowHandshake,
    #[error("it sent {0} where a SASL login was due")]
    BeforeLogin(&'static str),
    #[error("it asked for a SASL mechanism that it cannot use here")]
    UnknownMechanism,
    #[error(transparent)]
    Rejected(Rejected),
    #[error("it did not log in again within connections.max.reauth.ms")]
    LoginExpired,
    #[error(transparent)]
    Limit(#[from] Limit),
    #[error("its request had stopped arriving while queued.max.request.bytes was used up")]
    Stalled,
    #[error("its request waited too long for a part of queued.max.request.bytes")]
    ShortOfMemory,
    #[error("it was slow to read its answer past its share of queued.max.request.bytes")]
    SlowReader,
    #[error("its large request had to wait past its share of queued.max.request.bytes")]
    LargeRequestWaited,
    #[error("it was idle for connections.max.idle.ms")]
    Idle,
    #[error("a produce with acks=0 failed with {0}, and there is no other way to say so")]
    Unacknowledged(ErrorCode),
    #[error("its {0} request may be a delayed one, because its sender now uses a newer connection")]
    Superseded(&'static str),
    #[error("the answer to its {0} request cannot be encoded: {1}")]
    Unencodable(&'static str, anyhow::Error),
}
