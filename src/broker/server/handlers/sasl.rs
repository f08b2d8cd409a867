//! SASL requests that come when no login is due. The connection itself serves logins.

use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use zurau_wire::protocol::{ErrorCode, text};

use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] =
    &[route!(SaslHandshakeRequest => handshake), route!(SaslAuthenticateRequest => authenticate)];

async fn handshake(_: &Broker, _: &Call, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(ErrorCode::IllegalSaslState.code())
}

async fn authenticate(
    _: &Broker,
    _: &Call,
    _: SaslAuthenticateRequest,
) -> SaslAuthenticateResponse {
    SaslAuthenticateResponse::default()
        .with_error_code(ErrorCode::IllegalSaslState.code())
        .with_error_message(Some(text("No SASL login is due on this connection")))
}
