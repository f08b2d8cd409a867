//! The console's HTTP server: the page's files, and the JSON behind its views.
//!
//! A GET changes nothing. Every request passes the [`guard`] first. The students of a [`class`]
//! reach only the routes that are listed there.

mod class;
mod demo;
mod details;
mod guard;
mod messages;
mod page;
mod saved;
mod stream;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, body, middleware};
use futures_util::future::OptionFuture;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use self::class::ClassSocket;
use self::demo::Demo;
use self::guard::Guard;
pub use self::guard::{Access, Login};
pub use self::saved::save_page;
use super::{Class, Classroom, Language, Observer};

/// A port that is held, but not yet served.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    access: Access,
}

struct Console {
    observer: Arc<Observer>,
    guard: Guard,
    demo: Option<Arc<Demo>>,
    has_class: bool,
}

type State = axum::extract::State<Arc<Console>>;
type Answer<T = Json<Value>> = Result<T, ApiError>;

/// A request that has failed, with a sentence that says why.
struct ApiError(StatusCode, String);

impl<Error: Into<anyhow::Error>> From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(StatusCode::UNPROCESSABLE_ENTITY, format!("{:#}", error.into()))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

/// Puts the reason for a failure into the language that the request asks for.
async fn translate_error(request: Request, next: Next) -> Response {
    let accepted = request.headers().get(header::ACCEPT_LANGUAGE).and_then(|it| it.to_str().ok());
    let language = Language::first_of(accepted.unwrap_or_default().split(','));
    let response = next.run(request).await;
    if language == Language::En || !response.status().is_client_error() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    head.headers.remove(header::CONTENT_LENGTH);
    let reason = body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    Response::from_parts(head, language.error(&String::from_utf8_lossy(&reason)).into())
}

impl Listener {
    pub async fn bind(address: SocketAddr, access: Access) -> anyhow::Result<Self> {
        ensure!(
            address.ip().is_loopback() || matches!(access.login, Login::Password(_)),
            "A console on {address} can be reached from other machines, so it needs a password; \
             give one with --password-file"
        );
        let socket = TcpListener::bind(address).await;
        let socket =
            socket.with_context(|| format!("Cannot listen on {address} (choose with --listen)"))?;
        Ok(Self { address: socket.local_addr()?, socket, access })
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The token that lets the next browser in, if that is how browsers log in.
    pub fn tokens(&self) -> Option<watch::Receiver<String>> {
        match &self.access.login {
            Login::Link(token) => Some(token.subscribe()),
            Login::Open | Login::Password(_) => None,
        }
    }

    /// Only with a classroom are there faults and lessons, and can there be a class.
    pub async fn serve(
        self,
        observer: Arc<Observer>,
        classroom: Option<Arc<Classroom>>,
        class: Option<(Arc<Class>, ClassSocket)>,
    ) -> anyhow::Result<()> {
        let guard = Guard::new(self.access, self.address.port());
        let (demo, has_class) = (classroom.map(Demo::new), class.is_some());
        let console = Arc::new(Console { observer, guard, demo, has_class });
        let mut cluster = Router::new()
            .route("/api/stream", get(stream::subscribe))
            .route("/api/recording", get(saved::download))
            .route("/api/topic", get(details::describe))
            .route("/api/topic/settings", get(details::settings).post(details::configure))
            .route("/api/topic/segments", get(details::segments))
            .route("/api/topic/create", post(details::create))
            .route("/api/topic/grow", post(details::grow))
            .route("/api/topic/delete", post(details::delete))
            .route("/api/topic/elect", post(details::elect))
            .route("/api/messages", get(messages::find).post(messages::send))
            .route("/api/group", get(details::describe_group))
            .route("/api/znode", get(details::describe_znode));
        if let Some(demo) = &console.demo {
            cluster = cluster.nest("/api/demo", demo.routes());
        }
        let mut students = None;
        if let Some((class, socket)) = class {
            let unguarded = cluster.clone().with_state(console.clone());
            cluster = cluster.merge(class::teacher::routes(class.clone()));
            students = Some(class::serve(socket, class, console.clone(), unguarded));
        }
        let routes = cluster
            .route_layer(middleware::from_fn_with_state(console.clone(), guard::check_rights))
            .route("/api/session", get(guard::session).post(guard::log_in))
            .route("/api/login", get(guard::login_method))
            .route("/api/words", get(page::words))
            .fallback(page::file)
            .layer(middleware::from_fn_with_state(console.clone(), guard::check_origin))
            .layer(middleware::from_fn(translate_error));
        // Pushed events are small, and Nagle's algorithm would delay them.
        let socket = self.socket.tap_io(|connection| drop(connection.set_nodelay(true)));
        tokio::select! {
            ended = axum::serve(socket, routes.with_state(console)).into_future() => Ok(ended?),
            Some(failure) = OptionFuture::from(students) => match failure? {},
        }
    }
}
