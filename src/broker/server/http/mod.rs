//! The HTTP listener: metrics, health, a replica's state and files, and the stream of decisions.

mod listener;
mod login;
mod segments;
mod trace;

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{Path, RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::net::TcpListener;
use zurau_wire::decision;

use self::listener::{BoundedListener, Peer};
pub use self::login::endpoint;
use self::login::{Guard, IsAdmitted};
use super::Broker;
use super::metrics::{Scope, scrape};

/// The query of a scrape that wants no names, and so needs no login.
const BROKER_SCOPE: &str = "scope=broker";

pub async fn serve(socket: TcpListener, broker: Arc<Broker>) {
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/live", get(|| async { "alive\n" }))
        .route("/ready", get(ready))
        .route("/partitions/{topic}/{partition}", get(partition))
        .route("/partitions/{topic}/{partition}/segments", get(segments::describe))
        .route("/trace", get(trace::stream))
        .route("/decisions", get(decisions));
    let guard = Arc::new(Guard::new(broker.clone()));
    let routes = routes.layer(middleware::from_fn_with_state(guard.clone(), login::check));
    let service = routes.with_state(broker).into_make_service_with_connect_info::<Peer>();
    if let Err(error) = axum::serve(BoundedListener::new(socket, guard), service).await {
        tracing::warn!("the HTTP listener has failed: {error}");
    }
}

async fn metrics(
    State(broker): State<Arc<Broker>>,
    Extension(IsAdmitted(is_admitted)): Extension<IsAdmitted>,
    RawQuery(query): RawQuery,
) -> impl IntoResponse {
    let scope = match query.as_deref() {
        Some(BROKER_SCOPE) => Scope::Broker,
        _ if is_admitted => Scope::Everything,
        _ => Scope::NamesWithheld,
    };
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, content_type)], scrape(&broker, scope).await)
}

async fn ready(State(broker): State<Arc<Broker>>) -> (StatusCode, &'static str) {
    let unready = |cause| (StatusCode::SERVICE_UNAVAILABLE, cause);
    if !broker.controller.is_registered() {
        unready("not registered in ZooKeeper\n")
    } else if !broker.metadata.view().brokers.contains_key(&broker.id) {
        unready("not yet known to a controller\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn partition(
    State(broker): State<Arc<Broker>>,
    Path((topic, index)): Path<(String, i32)>,
) -> Response {
    let Ok(partition) = broker.replicas.partition(&topic, index) else {
        return (StatusCode::NOT_FOUND, "this broker has no such replica\n").into_response();
    };
    let (log, offsets) = (partition.log(), partition.log().offsets());
    let open_transactions = log.open_transactions().into_iter().map(|(producer_id, first_offset)| {
        json!({"producer_id": producer_id, "first_offset": first_offset})
    });
    Json(json!({
        "standing": partition.status(),
        "log_start_offset": offsets.log_start,
        "last_stable_offset": offsets.last_stable,
        "high_watermark": offsets.high_watermark,
        "log_end_offset": offsets.log_end,
        "bytes": log.size(),
        "open_transactions": open_transactions.collect::<Vec<_>>(),
    }))
    .into_response()
}

/// A client that falls too far behind is disconnected, so that it never silently misses a decision.
async fn decisions() -> impl IntoResponse {
    let (recent, later) = decision::watch();
    let later =
        stream::unfold(later, |mut later| async { Some((later.recv().await.ok()?, later)) });
    let events = stream::iter(recent).chain(later).map(|json| Event::default().data(json));
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default())
}
