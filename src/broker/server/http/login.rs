//! Who may read the HTTP listener, and over what.
//!
//! Its pages name users, clients, topics and groups. So on a cluster that asks its clients who they
//! are, it does the same, and with ACLs it demands the right to describe the cluster. A login is a
//! client certificate, or a SASL user's name and password in HTTP's Basic scheme.

use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{Endpoint, SecurityProtocol};
use zurau_wire::security::acl::{Operation, Requester, Resource};

use super::listener::Peer;
use crate::server::Broker;

/// The name under which the listener has settings of its own, as in `listener.name.http.ssl.*`.
pub const NAME: &str = "HTTP";

const LONGEST_LOGGED_NAME: usize = 200;

/// Checking a SCRAM password is slow by design, and anybody can ask for it.
static PASSWORD_CHECKS: Semaphore = Semaphore::const_new(1);

/// The listener as one of Kafka's, if it has TLS or SASL users of its own.
pub fn endpoint(settings: &Settings) -> Option<Endpoint> {
    let address = settings.http_listener()?;
    let has_tls = settings.get(keys::ZURAU_HTTP_LISTENER)?.starts_with("https://");
    let own = format!("listener.name.{NAME}.{}", keys::SASL_ENABLED_MECHANISMS.name);
    let has_users = settings.file().keys().any(|name| name.eq_ignore_ascii_case(&own));
    let protocol = match (has_tls, has_users) {
        (false, false) => return None,
        (true, false) => SecurityProtocol::Ssl,
        (false, true) => SecurityProtocol::SaslPlaintext,
        (true, true) => SecurityProtocol::SaslSsl,
    };
    Some(Endpoint { listener: NAME.to_owned(), protocol, address })
}

pub struct Guard {
    pub broker: Arc<Broker>,
    pub has_tls: bool,
    needs_login: bool,
    /// The listeners whose users may log in.
    sasl_listeners: Vec<String>,
}

/// Whether a request may see everything. Only `/metrics` is reached without that.
#[derive(Clone, Copy)]
pub struct IsAdmitted(pub bool);

impl Guard {
    pub fn new(broker: Arc<Broker>) -> Self {
        let settings = broker.settings.current();
        let (own, listeners) = (endpoint(&settings), settings.listeners());
        let asks_for_certificates = |listener: &str| {
            !settings.for_listener(listener).is_ok_and(|it| it.get(keys::SSL_CLIENT_AUTH) == "none")
        };
        let identifies = |it: &Endpoint| {
            it.protocol.has_sasl() || (it.protocol.has_tls() && asks_for_certificates(&it.listener))
        };
        let is_guarded =
            broker.authorizer.is_some() || listeners.iter().chain(&own).any(identifies);
        let needs_login = is_guarded && !settings.get(keys::ZURAU_HTTP_ALLOW_ANONYMOUS);
        let has_tls = own.as_ref().is_some_and(|own| own.protocol.has_tls());
        let with_users = own.filter(|own| own.protocol.has_sasl()).map_or(listeners, |it| vec![it]);
        let with_users = with_users.into_iter().filter(|it| it.protocol.has_sasl());
        let sasl_listeners = with_users.map(|it| it.listener).collect();
        Self { broker, has_tls, needs_login, sasl_listeners }
    }

    /// `None` if the request claims to be nobody.
    async fn user(&self, peer: &Peer, headers: &HeaderMap) -> Result<Option<String>, Refusal> {
        let (Some(header), None) = (headers.get(header::AUTHORIZATION), &peer.user) else {
            return Ok(peer.user.clone());
        };
        let (user, password) = basic_login(header.as_bytes()).ok_or(Refusal::NoLogin)?;
        let Broker { secrets, credentials, settings, metrics, .. } = &*self.broker;
        let is_known = |listener: &String| {
            let acceptor = secrets.acceptor(listener);
            acceptor.sasl.as_ref().is_some_and(|offer| offer.admits(&user, &password, credentials))
        };
        let turn = PASSWORD_CHECKS.acquire().await;
        if block_in_place(|| self.sasl_listeners.iter().any(is_known)) {
            return Ok(Some(user));
        }
        drop(turn);
        let address = peer.address;
        let claimed = &user[..user.floor_char_boundary(LONGEST_LOGGED_NAME)];
        tracing::warn!("refused an HTTP login as {claimed:?} from {address}");
        metrics.note_failed_login(NAME, &user, address);
        let delay = settings.current().millis(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS);
        tokio::time::sleep(delay).await;
        Err(Refusal::WrongLogin)
    }

    async fn admit(&self, peer: &Peer, headers: &HeaderMap) -> Result<IsAdmitted, Refusal> {
        if !self.needs_login {
            return Ok(IsAdmitted(true));
        }
        let Some(user) = self.user(peer, headers).await? else { return Ok(IsAdmitted(false)) };
        let requester = Requester { user: &user, host: peer.address };
        match &self.broker.authorizer {
            Some(acls)
                if !acls.granted(requester, Resource::Cluster).contains(Operation::Describe) =>
            {
                acls.report_denial(requester, Operation::Describe, Resource::Cluster);
                Err(Refusal::Denied)
            }
            _ => Ok(IsAdmitted(true)),
        }
    }
}

/// Stands before every route, so that a new one is guarded without anybody's thinking of it.
pub async fn check(
    State(guard): State<Arc<Guard>>,
    ConnectInfo(peer): ConnectInfo<Peer>,
    mut request: Request,
    next: Next,
) -> Response {
    let (path, query) = (request.uri().path(), request.uri().query());
    // Health checks tell nothing, and are often made by programs that can do no better.
    let (is_health_check, is_metrics) = (matches!(path, "/live" | "/ready"), path == "/metrics");
    let admitted = if is_health_check {
        Ok(IsAdmitted(true))
    } else if guard.has_tls && !peer.has_tls {
        Err(Refusal::NoTls)
    } else if is_metrics && query == Some(super::BROKER_SCOPE) {
        Ok(IsAdmitted(false))
    } else {
        guard.admit(&peer, request.headers()).await
    };
    match admitted {
        Ok(admitted) if admitted.0 || is_metrics => {
            request.extensions_mut().insert(admitted);
            next.run(request).await
        }
        Ok(_) => Refusal::NoLogin.into_response(),
        Err(refusal) => refusal.into_response(),
    }
}

fn basic_login(header: &[u8]) -> Option<(String, String)> {
    let (scheme, encoded) = str::from_utf8(header).ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (user.to_owned(), password.to_owned()))
}

enum Refusal {
    NoTls,
    NoLogin,
    WrongLogin,
    Denied,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge = |text| {
            let how = [(header::WWW_AUTHENTICATE, "Basic realm=\"zurau\", charset=\"UTF-8\"")];
            (StatusCode::UNAUTHORIZED, how, text).into_response()
        };
        match self {
            Self::NoTls => {
                (StatusCode::UPGRADE_REQUIRED, "this listener takes https://\n").into_response()
            }
            Self::NoLogin => challenge(
                "this needs a SASL user's name and password, or a client certificate, unless \
                 zurau.http.allow.anonymous is true\n",
            ),
            Self::WrongLogin => challenge("the name or the password is wrong\n"),
            Self::Denied => {
                let text = "this user needs an ACL to Describe the cluster\n";
                (StatusCode::FORBIDDEN, text).into_response()
            }
        }
    }
}
