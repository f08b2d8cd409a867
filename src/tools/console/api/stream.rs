//! Streams the recording as server-sent events: to a page as frames, and to a script as whole
//! parts, each once and again when it changes.

use std::convert::Infallible;

use axum::Extension;
use axum::body::Body;
use axum::extract::Query;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::stream::{self, StreamExt};
use serde::Deserialize;
use tokio::time::sleep;
use zurau_wire::ids::TopicName;

use super::{Answer, State};
use crate::console::recording::Cursor;
use crate::console::recording::sources::FAST;

/// How many of the shared pieces are copied into one write.
const PIECES_AT_ONCE: usize = 256;

/// Marks a request that may read the recording, but must not have brokers polled for it.
#[derive(Clone)]
pub struct Spectator;

#[derive(Deserialize)]
pub struct Subscription {
    /// A page's [`Cursor`]. Without it, parts are sent whole.
    recording: Option<String>,
    /// With `partition`, the partition whose replicas are wanted.
    topic: Option<TopicName>,
    #[serde(default)]
    partition: i32,
}

/// The stream needs no keep-alive, because the brokers' figures change every two seconds.
pub async fn subscribe(
    console: State,
    spectator: Option<Extension<Spectator>>,
    Query(wanted): Query<Subscription>,
) -> Answer<impl IntoResponse> {
    let cursor: Option<Cursor> = wanted.recording.map(|text| text.parse()).transpose()?;
    let partition = wanted.topic.map(|topic| topic.partition(wanted.partition));
    let prefix = partition.as_ref().map(|partition| format!("{partition}/"));
    let polling = partition.filter(|_| spectator.is_none()).map(|partition| {
        if console.demo.is_some() {
            console.observer.choose(&partition);
        }
        console.observer.watch_log(partition, None)
    });
    let reader = console.observer.recording.reader(cursor.unwrap_or_default());
    let start = (reader, prefix, polling, false);
    let news = stream::unfold(start, move |(mut reader, prefix, polling, has_sent)| async move {
        if has_sent {
            sleep(FAST).await;
        }
        let is_wanted = |key: &str| prefix.as_deref().is_some_and(|it| key.starts_with(it));
        let pieces = match cursor {
            Some(_) => reader.frames().await?,
            None => reader.parts(is_wanted).await?,
        };
        Some((stream::iter(pieces), (reader, prefix, polling, true)))
    });
    let writes = news.flatten().ready_chunks(PIECES_AT_ONCE);
    let body = Body::from_stream(writes.map(|pieces| Ok::<_, Infallible>(pieces.concat())));
    Ok(([(header::CONTENT_TYPE, "text/event-stream")], body))
}
