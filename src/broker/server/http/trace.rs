//! Serves the trace as server-sent events, each of them one batch.

use std::convert::Infallible;

use axum::http::StatusCode;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response, Sse};
use futures_util::stream;
use zurau_wire::trace::{self, Watcher};

pub async fn stream() -> Response {
    if !trace::is_on() {
        return (StatusCode::NOT_FOUND, "tracing is off (zurau.trace.enable)\n").into_response();
    }
    let batches = stream::unfold(Watcher::default(), |mut watcher| async {
        Some((Ok::<_, Infallible>(Event::default().data(watcher.next().await)), watcher))
    });
    Sse::new(batches).into_response()
}
