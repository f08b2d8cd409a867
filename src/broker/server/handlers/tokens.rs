//! The delegation token APIs, answered as by a Kafka broker that has tokens turned off.

use kafka_protocol::messages::{
    CreateDelegationTokenRequest, CreateDelegationTokenResponse, DescribeDelegationTokenRequest,
    DescribeDelegationTokenResponse, ExpireDelegationTokenRequest, ExpireDelegationTokenResponse,
    RenewDelegationTokenRequest, RenewDelegationTokenResponse,
};
use zurau_wire::ids::SecurityProtocol;
use zurau_wire::protocol::{ErrorCode, text};
use zurau_wire::security::ANONYMOUS;

use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(CreateDelegationTokenRequest => create),
    route!(RenewDelegationTokenRequest => renew),
    route!(ExpireDelegationTokenRequest => expire),
    route!(DescribeDelegationTokenRequest => describe),
];

const NO_TIME: i64 = -1;

/// Only somebody who has authenticated is told that tokens are off.
fn refusal(broker: &Broker, call: &Call) -> ErrorCode {
    let listeners = broker.settings.current().listeners();
    match listeners.iter().find(|it| it.listener == call.listener).map(|it| it.protocol) {
        Some(SecurityProtocol::Plaintext | SecurityProtocol::Ssl) if call.user == ANONYMOUS => {
            ErrorCode::DelegationTokenRequestNotAllowed
        }
        _ => ErrorCode::DelegationTokenAuthDisabled,
    }
}

async fn create(
    broker: &Broker,
    call: &Call,
    request: CreateDelegationTokenRequest,
) -> CreateDelegationTokenResponse {
    let are_users = request.renewers.iter().all(|renewer| &*renewer.principal_type == "User");
    let error = match refusal(broker, call) {
        ErrorCode::DelegationTokenAuthDisabled if !are_users => ErrorCode::InvalidPrincipalType,
        error => error,
    };
    CreateDelegationTokenResponse::default()
        .with_error_code(error.code())
        .with_principal_type(text("User"))
        .with_principal_name(text(&call.user))
        .with_issue_timestamp_ms(NO_TIME)
        .with_expiry_timestamp_ms(NO_TIME)
        .with_max_timestamp_ms(NO_TIME)
}

async fn renew(
    broker: &Broker,
    call: &Call,
    _: RenewDelegationTokenRequest,
) -> RenewDelegationTokenResponse {
    RenewDelegationTokenResponse::default()
        .with_error_code(refusal(broker, call).code())
        .with_expiry_timestamp_ms(NO_TIME)
}

async fn expire(
    broker: &Broker,
    call: &Call,
    _: ExpireDelegationTokenRequest,
) -> ExpireDelegationTokenResponse {
    ExpireDelegationTokenResponse::default()
        .with_error_code(refusal(broker, call).code())
        .with_expiry_timestamp_ms(NO_TIME)
}

async fn describe(
    broker: &Broker,
    call: &Call,
    _: DescribeDelegationTokenRequest,
) -> DescribeDelegationTokenResponse {
    DescribeDelegationTokenResponse::default().with_error_code(refusal(broker, call).code())
}
