//! All that a student can ask of the console. Any other request is refused, whatever its cookies.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::extract::{DefaultBodyLimit, Query, Request};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, get_service, post};
use axum::{Extension, Json, Router};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::follow_lesson;
use crate::console::Class;
use crate::console::api::guard::{self, Secret, refuse, secret};
use crate::console::api::stream::Spectator;
use crate::console::api::{Answer, Console, page, translate_error};
use crate::console::class::{BROKERS_TOPICS, StudentId};

/// The console's routes that a student may GET, besides those that need more care below.
const READS: [&str; 5] =
    ["/api/recording", "/api/topic", "/api/topic/settings", "/api/group", "/api/znode"];
/// How many of those are worked on at once for the whole class, for most of them ask a broker.
const READS_AT_ONCE: usize = 16;
const SEARCHES_AT_ONCE: usize = 2;

/// A student may make ten requests a second, and save up for five seconds.
const REQUEST_COST: Duration = Duration::from_millis(100);
const BURST: Duration = Duration::from_secs(5);
/// A further stream ends the oldest, which a phone may have left behind.
const STREAMS_EACH: u64 = 3;
const LONGEST_BODY: usize = 1024;
const LONGEST_REQUEST: Duration = Duration::from_secs(60);
/// A phone may close its browser during a lesson.
const COOKIE_SECONDS: u32 = 24 * 3600;

struct Students {
    class: Arc<Class>,
    console: Arc<Console>,
    cookie: String,
    sessions: Mutex<HashMap<Secret, Session>>,
    reads: Semaphore,
    searches: Arc<Semaphore>,
}

struct Session {
    caller: Caller,
    /// When the requests so far will have been paid for.
    paid_at: Instant,
}

/// The student who has sent a request.
#[derive(Clone)]
struct Caller {
    student: StudentId,
    streams_opened: watch::Sender<u64>,
    /// Its only permit is held while a topic is being created for the student.
    adding: Arc<Semaphore>,
}

type State = axum::extract::State<Arc<Students>>;

pub(super) fn routes(
    class: Arc<Class>,
    console: Arc<Console>,
    cluster: Router,
    port: u16,
) -> Router {
    let students = Arc::new(Students {
        class,
        console: console.clone(),
        cookie: format!("zurau-student-{port}="),
        sessions: Mutex::default(),
        reads: Semaphore::new(READS_AT_ONCE),
        searches: Semaphore::new(SEARCHES_AT_ONCE).into(),
    });
    let stream = get_service(cluster.clone())
        .route_layer(from_fn_with_state(students.clone(), bound_stream));
    let messages =
        get_service(cluster.clone()).route_layer(from_fn_with_state(students.clone(), search));
    let read = get_service(cluster).route_layer(from_fn_with_state(students.clone(), take_turn));
    (READS.iter().fold(Router::new(), |routes, path| routes.route(path, read.clone())))
        .route("/api/stream", stream)
        .route("/api/messages", messages)
        .route("/api/topic/segments", read.route_layer(from_fn(hide_directory)))
        .route("/api/class", get(describe))
        .route("/api/class/vote", post(vote))
        .route("/api/class/topic", post(add_topic))
        .route_layer(from_fn_with_state(students.clone(), identify))
        .route("/api/session", get(session).post(join))
        .route("/api/login", get(async || Json(json!({"class": true}))))
        .route("/api/words", get(page::words))
        .method_not_allowed_fallback(async || forbidden())
        .fallback(file)
        .with_state(students)
        .layer(DefaultBodyLimit::max(LONGEST_BODY))
        .layer(from_fn(limit_time))
        .layer(from_fn_with_state(console, guard::check_origin))
        .layer(from_fn(translate_error))
}

fn forbidden() -> Answer<Response> {
    refuse(StatusCode::FORBIDDEN, "Only the teacher may do that")
}

async fn file(method: Method, uri: Uri) -> Answer<Response> {
    if !method.is_safe() || uri.path().starts_with("/api/") {
        return forbidden();
    }
    Ok(page::file(uri).await)
}

impl Students {
    /// Finds the session of a request, if its student is still in the class.
    fn with_session<T>(
        &self,
        headers: &HeaderMap,
        act: impl FnOnce(&mut Session) -> T,
    ) -> Option<T> {
        let mut sessions = self.sessions.lock();
        let mut keys = guard::cookies(headers, &self.cookie).map(secret);
        let key = keys.find(|key| sessions.contains_key(key))?;
        sessions.get_mut(&key).filter(|session| self.has(session.caller.student)).map(act)
    }

    fn has(&self, student: StudentId) -> bool {
        self.class.roster.borrow().names().contains_key(&student)
    }
}

/// Lets through only a student who has joined, and who keeps to the rate.
async fn identify(students: State, mut request: Request, next: Next) -> Answer<Response> {
    let now = Instant::now();
    let caller = students.with_session(request.headers(), |session| {
        let paid_at = session.paid_at.max(now) + REQUEST_COST;
        if paid_at > now + BURST {
            return refuse(StatusCode::TOO_MANY_REQUESTS, "Too many requests; wait a little");
        }
        session.paid_at = paid_at;
        Ok(session.caller.clone())
    });
    let caller =
        caller.unwrap_or_else(|| refuse(StatusCode::UNAUTHORIZED, "Join the class first"))?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// A stream is not held to this, because its answer begins at once.
async fn limit_time(request: Request, next: Next) -> Answer<Response> {
    timeout(LONGEST_REQUEST, next.run(request)).await.or_else(|_| {
        refuse(StatusCode::UNPROCESSABLE_ENTITY, "The cluster did not answer in time; try again")
    })
}

async fn take_turn(students: State, request: Request, next: Next) -> Response {
    let _turn = students.reads.acquire().await;
    next.run(request).await
}

#[derive(Deserialize)]
struct About {
    topic: String,
}

/// Serves a search of any topic that the student's client could read. It runs on another thread,
/// because it decompresses batches, and the votes and streams of the class must not wait for that.
async fn search(
    students: State,
    about: Query<About>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    if about.topic.starts_with(BROKERS_TOPICS) {
        return forbidden();
    }
    let (turn, runtime) = (students.searches.clone().acquire_owned().await?, Handle::current());
    let searching = spawn_blocking(move || {
        let _turn = turn;
        runtime.block_on(next.run(request))
    });
    Ok(searching.await?)
}

/// Where the teacher's machine keeps a replica's files is nothing to a student.
async fn hide_directory(request: Request, next: Next) -> Answer<Response> {
    let response = next.run(request).await;
    if !response.status().is_success() {
        return Ok(response);
    }
    let body = to_bytes(response.into_body(), usize::MAX).await?;
    let mut listing: Map<String, Value> = serde_json::from_slice(&body)?;
    listing.remove("directory");
    Ok(Json(listing).into_response())
}

/// Serves the stream, until its student is removed or has opened too many others.
async fn bound_stream(
    students: State,
    Extension(Caller { student, streams_opened, .. }): Extension<Caller>,
    mut request: Request,
    next: Next,
) -> Response {
    streams_opened.send_modify(|opened| *opened += 1);
    let (mut opened, mut roster) = (streams_opened.subscribe(), students.class.roster.subscribe());
    let ousted_by = *opened.borrow() + STREAMS_EACH;
    let ended = async move {
        tokio::select! {
            _ = opened.wait_for(|&opened| opened >= ousted_by) => {}
            _ = roster.wait_for(|roster| !roster.names().contains_key(&student)) => {}
        }
    };
    request.extensions_mut().insert(Spectator);
    let response = next.run(request).await;
    response.map(|body| Body::from_stream(body.into_data_stream().take_until(ended)))
}

/// `null` until the browser has joined.
async fn session(students: State, headers: HeaderMap) -> Json<Value> {
    let describe = |_: &mut _| guard::describe_session(&students.console, true, Some("student"));
    Json(students.with_session(&headers, describe).into())
}

#[derive(Deserialize)]
struct Joining {
    code: String,
    name: String,
}

/// Wrong codes are not counted. One has 40 bits, and a limit would let one student lock out all who
/// are behind the same router.
async fn join(
    students: State,
    headers: HeaderMap,
    Json(joining): Json<Joining>,
) -> Answer<Response> {
    if secret(&joining.code.trim().to_lowercase()) != secret(&students.class.code) {
        return refuse(StatusCode::UNAUTHORIZED, "That is not the code of this class");
    }
    // A second tab is not a second voter.
    if students.with_session(&headers, |_| ()).is_some() {
        return Ok(().into_response());
    }
    let student = students.class.change(|roster| roster.join(&joining.name))?;
    let (token, mut sessions) = (guard::random_token(), students.sessions.lock());
    sessions.retain(|_, session| students.has(session.caller.student));
    let (streams_opened, adding) = (watch::Sender::default(), Semaphore::new(1).into());
    let caller = Caller { student, streams_opened, adding };
    sessions.insert(secret(&token), Session { caller, paid_at: Instant::now() });
    let cookie = guard::set_cookie(&students.cookie, &token);
    Ok([(header::SET_COOKIE, format!("{cookie}; Max-Age={COOKIE_SECONDS}"))].into_response())
}

async fn describe(
    students: State,
    Extension(Caller { student, .. }): Extension<Caller>,
) -> Json<Value> {
    let account = students.class.accounts.describe(student);
    let roster = students.class.roster.borrow();
    let name = roster.names().get(&student);
    Json(json!({"name": name, "votes": roster.votes_of(student), "account": account}))
}

#[derive(Deserialize)]
struct Ballot {
    question: u64,
    /// Counted from 1.
    choice: usize,
}

async fn vote(
    students: State,
    Extension(caller): Extension<Caller>,
    Json(ballot): Json<Ballot>,
) -> Answer<()> {
    // A page may hear of a question before the roster does.
    students.console.demo.iter().for_each(|demo| follow_lesson(&students.class, demo));
    Ok(students
        .class
        .change(|roster| roster.vote(caller.student, ballot.question, ballot.choice))?)
}

#[derive(Deserialize)]
struct NewTopic {
    partitions: i32,
}

async fn add_topic(
    axum::extract::State(students): State,
    Extension(Caller { student, adding, .. }): Extension<Caller>,
    Json(NewTopic { partitions }): Json<NewTopic>,
) -> Answer<()> {
    let Ok(turn) = adding.try_acquire_owned() else {
        return refuse(StatusCode::TOO_MANY_REQUESTS, "Too many requests; wait a little");
    };
    // A task of its own goes on when the student hangs up. Otherwise the next look at the limits
    // could miss a topic that is being created.
    let task = tokio::spawn(async move {
        let _turn = turn;
        students.class.accounts.add_topic(student, partitions, || students.has(student)).await
    });
    Ok(task.await??)
}
