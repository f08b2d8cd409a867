//! Who may ask what: the Host and Origin checks, the password, and the read-only mode.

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

use super::{Answer, Refusal, State};

const SESSIONS_KEPT: usize = 1000;
const WRONG_GUESSES_ALLOWED: usize = 5;
const GUESSING_WINDOW: Duration = Duration::from_secs(10);
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

#[derive(Clone, Default)]
pub struct Access {
    pub password: Option<String>,
    pub read_only: bool,
    /// The names, besides `localhost`, by which browsers may call the console.
    pub hosts: Vec<String>,
}

/// Secrets are compared by their digests, so that the time taken tells nothing about them.
type Secret = [u8; 32];

pub struct Guard {
    access: Access,
    /// Holds the port, because a browser shares its cookies between the ports of a host.
    cookie: String,
    sessions: Mutex<VecDeque<Secret>>,
    wrong_guesses: Mutex<Vec<Instant>>,
}

#[derive(Deserialize)]
pub struct Login {
    password: String,
}

fn secret(text: &str) -> Secret {
    Sha256::digest(text).into()
}

impl Guard {
    pub fn new(access: Access, port: u16) -> Self {
        let (sessions, wrong_guesses) = Default::default();
        Self { access, cookie: format!("zurau-console-{port}="), sessions, wrong_guesses }
    }

    /// A hostile page can have its own name resolve to this machine, but cannot be an IP address.
    fn knows_host(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let mut names = self.access.hosts.iter().map(String::as_str).chain(["localhost"]);
        authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || names.any(|name| name.eq_ignore_ascii_case(authority.host()))
    }

    fn admits(&self, headers: &HeaderMap) -> bool {
        let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|it| it.to_str().ok());
        let cookies = lines.flat_map(|line| line.split(';'));
        let mut tokens = cookies.filter_map(|cookie| cookie.trim().strip_prefix(&self.cookie));
        self.access.password.is_none()
            || tokens.any(|token| self.sessions.lock().contains(&secret(token)))
    }

    fn open_session(&self, guess: &str) -> Answer<String> {
        let mut wrong_guesses = self.wrong_guesses.lock();
        wrong_guesses.retain(|made| made.elapsed() < GUESSING_WINDOW);
        if wrong_guesses.len() >= WRONG_GUESSES_ALLOWED {
            return refuse(
                StatusCode::TOO_MANY_REQUESTS,
                "Too many wrong passwords; wait a little",
            );
        }
        if self.access.password.as_deref().map(secret) != Some(secret(guess.trim())) {
            wrong_guesses.push(Instant::now());
            return refuse(StatusCode::UNAUTHORIZED, "That is not the password");
        }
        let token = uuid::Uuid::new_v4().simple().to_string();
        let mut sessions = self.sessions.lock();
        sessions.truncate(SESSIONS_KEPT - 1);
        sessions.push_front(secret(&token));
        Ok(token)
    }
}

fn refuse<T>(status: StatusCode, reason: &str) -> Answer<T> {
    Err(Refusal(status, reason.to_owned()))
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

/// Guards everything that tells of the cluster, or changes it.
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
    let route = &console.observer.route;
    let session = json!({
        "read_only": console.guard.access.read_only,
        "demo": console.demo.is_some(),
        "zookeeper": route.zookeeper,
        "protocol": route.dialer.protocol(),
        "command_config": route.command_config.as_deref().map(Path::to_string_lossy),
    });
    Json(if console.guard.admits(&headers) { session } else { Value::Null })
}

pub async fn log_in(console: State, Json(login): Json<Login>) -> Answer<impl IntoResponse> {
    let token = console.guard.open_session(&login.password)?;
    let cookie = format!("{}{token}; Path=/; HttpOnly; SameSite=Strict", console.guard.cookie);
    Ok([(header::SET_COOKIE, cookie)])
}
