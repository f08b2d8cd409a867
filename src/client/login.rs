//! Logs a connection in with SASL.

use std::time::{Duration, Instant};

use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use zurau_wire::protocol::{ErrorCode, outcome, text};
use zurau_wire::security::sasl::Login;

use super::{ClientError, Connection, Failure};

/// The part of a login's lifetime after which it is renewed.
const RENEW_AFTER: f64 = 0.8;

/// Gives the time at which to log in again, if the broker demands that.
pub(super) async fn log_in(
    connection: &mut Connection,
    login: &Login,
) -> Result<Option<Instant>, ClientError> {
    let (started, address) = (Instant::now(), connection.address().clone());
    let refused = |reason: String| ClientError {
        address: address.clone(),
        failure: Failure::Refused(reason),
    };
    let name = login.mechanism.name();
    let answer =
        connection.call(&SaslHandshakeRequest::default().with_mechanism(text(name))).await?;
    outcome(answer.error_code).map_err(|code| match code {
        ErrorCode::UnsupportedSaslMechanism => {
            let offered: Vec<&str> = answer.mechanisms.iter().map(|name| name.as_str()).collect();
            refused(format!(
                "the listener offers {}, not {name} (sasl.mechanism)",
                offered.join(", ")
            ))
        }
        _ => refused("the listener takes no SASL login (security.protocol)".to_owned()),
    })?;
    let (mut attempt, mut token) = login.begin();
    loop {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
        let answer = connection.call(&request).await?;
        outcome(answer.error_code).map_err(|code| {
            refused(answer.error_message.as_ref().map_or(code.to_string(), ToString::to_string))
        })?;
        match login.step(attempt, &answer.auth_bytes).map_err(|cause| refused(cause.to_string()))? {
            Some(next) => (attempt, token) = next,
            None => {
                let lifetime = u64::try_from(answer.session_lifetime_ms).ok().filter(|&ms| ms > 0);
                let span = lifetime.map(|ms| Duration::from_millis(ms).mul_f64(RENEW_AFTER));
                return Ok(span.and_then(|span| started.checked_add(span)));
            }
        }
    }
}
