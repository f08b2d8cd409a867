//! Who may ask what: the Host and Origin checks, the login, and the read-only mode.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use super::{Answer, ApiError, Console, State};

const SESSIONS_KEPT: usize = 1000;
const WRONG_GUESSES_ALLOWED: usize = 5;
const GUESSING_WINDOW: Duration = Duration::from_secs(10);
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

/// What a browser must show before it is told anything.
pub enum Login {
    /// Nothing. This is for the demo, whose brokers are open to every local user anyway.
    Open,
    Password(String),
    /// The token of the link that was printed last. Using it replaces it with a new one.
    Link(watch::Sender<String>),
}

impl Login {
    pub fn by_link() -> Self {
        Self::Link(watch::Sender::new(random_token()))
    }
}

pub struct Access {
    pub login: Login,
    pub read_only: bool,
    /// The names, besides `localhost`, by which browsers may call the console.
    pub hosts: Vec<String>,
}

/// Secrets are compared by their digests, so that the time taken tells nothing about them.
pub type Secret = [u8; 32];

pub struct Guard {
    access: Access,
    /// The cookie's name. It includes the port, because browsers share cookies between a host's
    /// ports.
    cookie: String,
    sessions: Mutex<VecDeque<Secret>>,
    wrong_guesses: Mutex<Vec<Instant>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credential {
    Password(String),
    Token(String),
}

/// 122 random bits from the operating system.
pub fn random_token() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

pub fn secret(text: &str) -> Secret {
    Sha256::digest(text).into()
}

/// The values of a request's cookies of one name, which is given with its `=`.
pub fn cookies<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|it| it.to_str().ok());
    lines
        .flat_map(|line| line.split(';'))
        .filter_map(move |cookie| cookie.trim().strip_prefix(name))
}

pub fn set_cookie(name: &str, token: &str) -> String {
    format!("{name}{token}; Path=/; HttpOnly; SameSite=Strict")
}

impl Guard {
    pub fn new(access: Access, port: u16) -> Self {
        let (sessions, wrong_guesses) = Default::default();
        Self { access, cookie: format!("zurau-console-{port}="), sessions, wrong_guesses }
    }

    /// Checks the Host header, against DNS rebinding: a hostile site can point its own name at this
    /// machine, so only IP addresses and known names are accepted.
    fn knows_host(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let mut names = self.access.hosts.iter().map(String::as_str).chain(["localhost"]);
        authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || names.any(|name| name.eq_ignore_ascii_case(authority.host()))
    }

    fn admits(&self, headers: &HeaderMap) -> bool {
        let mut tokens = cookies(headers, &self.cookie);
        matches!(self.access.login, Login::Open)
            || tokens.any(|token| self.sessions.lock().contains(&secret(token)))
    }

    fn open_session(&self, credential: &Credential) -> Answer<String> {
        match (&self.access.login, credential) {
            (Login::Password(password), Credential::Password(guess)) => {
                self.check_password(password, guess)?;
            }
            (Login::Link(current), Credential::Token(given)) => redeem(current, given)?,
            _ => return refuse(StatusCode::UNAUTHORIZED, "This console has no such login"),
        }
        let token = random_token();
        let mut sessions = self.sessions.lock();
        sessions.truncate(SESSIONS_KEPT - 1);
        sessions.push_front(secret(&token));
        Ok(token)
    }

    fn check_password(&self, password: &str, guess: &str) -> Answer<()> {
        let mut wrong_guesses = self.wrong_guesses.lock();
        wrong_guesses.retain(|made| made.elapsed() < GUESSING_WINDOW);
        if wrong_guesses.len() >= WRONG_GUESSES_ALLOWED {
            return refuse(
                StatusCode::TOO_MANY_REQUESTS,
                "Too many wrong passwords; wait a little",
            );
        }
        if secret(password) != secret(guess.trim()) {
            wrong_guesses.push(Instant::now());
            return refuse(StatusCode::UNAUTHORIZED, "That is not the password");
        }
        Ok(())
    }
}

/// Wrong tokens are not counted: one cannot be guessed, and a limit would let any local user lock
/// the owner out.
fn redeem(current: &watch::Sender<String>, given: &str) -> Answer<()> {
    let redeemed = current.send_if_modified(|token| {
        let is_right = secret(token) == secret(given);
        if is_right {
            *token = random_token();
        }
        is_right
    });
    if !redeemed {
        return refuse(StatusCode::UNAUTHORIZED, "This link is not the one that was printed last");
    }
    Ok(())
}

pub fn refuse<T>(status: StatusCode, reason: &str) -> Answer<T> {
    Err(ApiError(status, reason.to_owned()))
}

/// Turns away other sites' pages, and tells the browser to load nothing from elsewhere.
pub async fn check_origin(console: State, request: Request, next: Next) -> Answer<Response> {
    let headers = request.headers();
    let [host, origin] = [header::HOST, header::ORIGIN]
        .map(|name| headers.get(name).map(|value| value.to_str().unwrap_or("")));
    if !host.is_some_and(|host| console.guard.knows_host(host)) {
        return refuse(StatusCode::FORBIDDEN, "This host name is not allowed; see --allow-host");
    }
    if origin.is_some_and(|origin| origin.split_once("://").map(|url| url.1) != host) {
        return refuse(StatusCode::FORBIDDEN, "Requests from other sites are not allowed");
    }
    let mut response = next.run(request).await;
    response.headers_mut().extend([
        (header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY)),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    Ok(response)
}

/// Requires a login for every route that reads the cluster, and enforces `--read-only`.
pub async fn check_rights(console: State, request: Request, next: Next) -> Answer<Response> {
    if !console.guard.admits(request.headers()) {
        return refuse(StatusCode::UNAUTHORIZED, "Log in first");
    }
    if console.guard.access.read_only && !request.method().is_safe() {
        return refuse(StatusCode::FORBIDDEN, "This console is read-only");
    }
    Ok(next.run(request).await)
}

/// `null` until the browser has logged in.
pub async fn session(console: State, headers: HeaderMap) -> Json<Value> {
    let (read_only, role) =
        (console.guard.access.read_only, console.has_class.then_some("teacher"));
    let is_admitted = console.guard.admits(&headers);
    Json(is_admitted.then(|| describe_session(&console, read_only, role)).into())
}

/// Only a class has roles.
pub(super) fn describe_session(console: &Console, read_only: bool, role: Option<&str>) -> Value {
    let route = &console.observer.route;
    json!({
        "read_only": read_only,
        "role": role,
        "demo": console.demo.is_some(),
        "zookeeper": route.zookeeper,
        "protocol": route.dialer.protocol(),
        "command_config": route.command_config.as_deref().map(Path::to_string_lossy),
    })
}

/// Tells the page whether to ask for a password, or for the link.
pub async fn login_method(console: State) -> Json<Value> {
    Json(json!({"password": matches!(console.guard.access.login, Login::Password(_))}))
}

pub async fn log_in(
    console: State,
    Json(credential): Json<Credential>,
) -> Answer<impl IntoResponse> {
    let token = console.guard.open_session(&credential)?;
    Ok([(header::SET_COOKIE, set_cookie(&console.guard.cookie, &token))])
}
