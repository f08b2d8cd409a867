//! SASL on a connection: the login before anything else, and the one that renews it.

use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::{
    ApiVersionsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use tokio::time::{sleep, timeout};
use zurau_wire::protocol::{self, Api, ErrorCode, Request, RequestFrame, code, text};
use zurau_wire::security::HandshakeError;
use zurau_wire::security::sasl::{EnabledMechanisms, Exchange, Mechanism, Progress, Rejected};

use super::{CloseReason, Connection, HANDSHAKE_TIMEOUT, MAX_BEFORE_LOGIN};

/// A client that logs in again sooner than this is only wasting the broker's time.
const MIN_BETWEEN_LOGINS: Duration = Duration::from_secs(1);
const MAX_LOGGED_NAME: usize = 200;

/// A login that `connections.max.reauth.ms` limits.
#[derive(Clone, Copy)]
pub(super) struct Session {
    mechanism: Mechanism,
    renewed_at: Option<Instant>,
    expires_at: Instant,
}

impl Session {
    pub fn has_expired(&self) -> bool {
        self.expires_at < Instant::now()
    }

    pub fn may_be_renewed_by(&self, frame: &RequestFrame) -> bool {
        (frame.api.key, frame.version) == (SaslHandshakeRequest::KEY, 1)
            && self.renewed_at.is_none_or(|at| at.elapsed() >= MIN_BETWEEN_LOGINS)
    }
}

impl Connection {
    /// Serves nothing but ApiVersions until the peer has logged in.
    pub(super) async fn log_in(&mut self, offer: &EnabledMechanisms) -> Result<(), CloseReason> {
        loop {
            let frame = self.next_request().await?;
            if frame.api.key != ApiVersionsRequest::KEY {
                return self.authenticate(offer, frame).await;
            }
            self.answer(frame).await?;
        }
    }

    pub(super) async fn log_in_again(
        &mut self,
        handshake: RequestFrame,
    ) -> Result<(), CloseReason> {
        // A password that has been changed since the last login must not renew it.
        let acceptor = self.broker.secrets.acceptor(&self.call.listener);
        let offer = acceptor.sasl.as_ref().expect("only a login begins a session");
        self.reader.set_max_size(MAX_BEFORE_LOGIN);
        let renewal = timeout(HANDSHAKE_TIMEOUT, self.authenticate(offer, handshake));
        renewal.await.map_err(|_| CloseReason::SlowHandshake)??;
        self.allow_large_requests();
        Ok(())
    }

    async fn authenticate(
        &mut self,
        offer: &EnabledMechanisms,
        handshake: RequestFrame,
    ) -> Result<(), CloseReason> {
        // After a handshake of v0 the tokens travel bare, without Kafka's headers.
        let wrapped = handshake.version > 0;
        let (mechanism, lifetime) = self.choose_mechanism(offer, handshake).await?;
        let mut exchange = Exchange::Begun(mechanism);
        loop {
            let (token, correlation_id) = self.next_token(wrapped).await?;
            let claimed = exchange.claimed_user(&token);
            let step = exchange.step(&token, offer, &self.broker.credentials);
            let step = step.and_then(|step| match &step.0 {
                Progress::LoggedIn { user }
                    if self.session.is_some() && *user != self.call.user =>
                {
                    Err(Rejected::OtherUser)
                }
                _ => Ok(step),
            });
            if step.is_err() {
                sleep(offer.failure_delay).await;
            }
            self.send_token(&step, correlation_id, lifetime).await?;
            let reason = |rejected| match claimed {
                Some(user) => {
                    let user = user.chars().take(MAX_LOGGED_NAME).collect();
                    HandshakeError::Login { user, rejected }.into()
                }
                None => CloseReason::Rejected(rejected),
            };
            match step.map_err(reason)?.0 {
                Progress::Continues(next) => exchange = next,
                Progress::LoggedIn { user } => {
                    let now = Instant::now();
                    let renewed_at = self.session.map(|_| now);
                    let expires_at = lifetime.and_then(|lifetime| now.checked_add(lifetime));
                    self.session =
                        expires_at.map(|expires_at| Session { mechanism, renewed_at, expires_at });
                    self.call.user = user;
                    return Ok(());
                }
            }
        }
    }

    async fn choose_mechanism(
        &mut self,
        offer: &EnabledMechanisms,
        handshake: RequestFrame,
    ) -> Result<(Mechanism, Option<Duration>), CloseReason> {
        let correlation_id = handshake.correlation_id;
        let asked = expect::<SaslHandshakeRequest>(handshake)?.mechanism;
        let chosen = (offer.mechanisms.iter().copied())
            .find(|(mechanism, _)| mechanism.name() == asked.as_str())
            .filter(|(mechanism, _)| self.session.is_none_or(|it| it.mechanism == *mechanism))
            .ok_or(ErrorCode::UnsupportedSaslMechanism);
        let names = offer.mechanisms.iter().map(|(mechanism, _)| text(mechanism.name()));
        let response = SaslHandshakeResponse::default()
            .with_error_code(code(&chosen))
            .with_mechanisms(names.collect());
        self.respond::<SaslHandshakeRequest>(correlation_id, &response).await?;
        chosen.map_err(|_| CloseReason::UnknownMechanism)
    }

    async fn next_token(&mut self, wrapped: bool) -> Result<(Bytes, Option<i32>), CloseReason> {
        if !wrapped {
            return Ok((self.next_frame().await?, None));
        }
        let frame = self.next_request().await?;
        let correlation_id = frame.correlation_id;
        Ok((expect::<SaslAuthenticateRequest>(frame)?.auth_bytes, Some(correlation_id)))
    }

    async fn send_token(
        &mut self,
        step: &Result<(Progress, String), Rejected>,
        correlation_id: Option<i32>,
        lifetime: Option<Duration>,
    ) -> Result<(), CloseReason> {
        let Some(correlation_id) = correlation_id else {
            // Without Kafka's headers, closing the connection is the only way to report a failure.
            if let Ok((_, token)) = step {
                self.outgoing.buffer.put_i32(token.len() as i32);
                self.outgoing.buffer.put_slice(token.as_bytes());
            }
            return self.flush().await;
        };
        let mut response = SaslAuthenticateResponse::default().with_error_message(None);
        match step {
            Ok((progress, token)) => {
                response.auth_bytes = token.clone().into();
                if let (Progress::LoggedIn { .. }, Some(lifetime), 1..) =
                    (progress, lifetime, self.call.version)
                {
                    response.session_lifetime_ms = lifetime.as_millis() as i64;
                }
            }
            Err(rejected) => {
                response.error_code = ErrorCode::SaslAuthenticationFailed.code();
                response.error_message = Some(text(rejected.to_string()));
            }
        }
        self.respond::<SaslAuthenticateRequest>(correlation_id, &response).await
    }

    async fn next_frame(&mut self) -> Result<Bytes, CloseReason> {
        loop {
            if let Some(frame) = self.reader.buffered()? {
                return Ok(frame);
            }
            self.allocation.fill(&mut self.reader, &mut self.stream).await?;
        }
    }

    async fn next_request(&mut self) -> Result<RequestFrame, CloseReason> {
        let frame = self.next_frame().await?;
        self.begin(frame)
    }

    async fn respond<R: Request>(
        &mut self,
        correlation_id: i32,
        response: &R::Response,
    ) -> Result<(), CloseReason> {
        protocol::encode_response::<R>(
            &mut self.outgoing.buffer,
            self.call.version,
            correlation_id,
            response,
        )
        .map_err(|cause| CloseReason::Unencodable(Api::of::<R>().name(), cause))?;
        self.flush().await
    }
}

fn expect<R: Request>(frame: RequestFrame) -> Result<R, CloseReason> {
    if frame.api.key == R::KEY {
        Ok(frame.decode()?)
    } else {
        Err(CloseReason::BeforeLogin(frame.api.name()))
    }
}
