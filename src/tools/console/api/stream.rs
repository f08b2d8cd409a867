//! Streams the cluster's state to a page as server-sent events: each part once, and again when it
//! changes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Query;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Sse};
use futures_util::stream::{self, BoxStream, StreamExt};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{TopicName, TopicPartition};

use super::{State, details};
use crate::console::Observer;
use crate::console::observer::ClusterStats;

/// The least time between two pushes of one part. Changes meanwhile go out together.
const FAST_PUSH: Duration = Duration::from_millis(30);
const SLOW_PUSH: Duration = Duration::from_millis(400);

type Part = BoxStream<'static, Event>;

/// The partition whose replicas the page shows, if any.
#[derive(Deserialize)]
pub struct Focus {
    topic: Option<TopicName>,
    #[serde(default)]
    partition: i32,
}

pub async fn subscribe(console: State, Query(focus): Query<Focus>) -> impl IntoResponse {
    let (observer, mut seen) = (&console.observer, 0);
    let mut parts = vec![
        changes(&observer.layout, FAST_PUSH, |layout| event("layout", layout)),
        changes(&observer.stats, SLOW_PUSH, |stats| event("vitals", summary(stats))),
        changes(&observer.groups, SLOW_PUSH, |all| event("groups", details::group_summary(all))),
        changes(&observer.timeline, FAST_PUSH, move |timeline| {
            let entries = timeline.since(std::mem::replace(&mut seen, timeline.revision()));
            event("events", entries.collect_vec())
        }),
    ];
    if let Some(demo) = &console.demo {
        let conditions = &demo.classroom.faults.network.conditions;
        parts.extend([
            changes(conditions, FAST_PUSH, |conditions| event("conditions", conditions)),
            changes(&demo.classroom.scene, FAST_PUSH * 4, |scene| event("scene", scene)),
            changes(&demo.progress, FAST_PUSH, |progress| event("lesson", progress)),
        ]);
    }
    if let Some(topic) = focus.topic {
        parts.extend(replicas(observer, topic.partition(focus.partition)));
    }
    Sse::new(stream::select_all(parts).map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default())
}

fn event(name: &str, data: impl Serialize) -> Event {
    let json = serde_json::to_string(&data).expect("no map has a structure for a key");
    Event::default().event(name).data(json)
}

fn changes<T: Send + Sync + 'static>(
    state: &watch::Sender<T>,
    least_pause: Duration,
    mut describe: impl FnMut(&T) -> Event + Send + 'static,
) -> Part {
    let mut state = state.subscribe();
    let first = describe(&state.borrow_and_update());
    let later = stream::unfold((state, describe), move |(mut state, mut describe)| async move {
        sleep(least_pause).await;
        state.changed().await.ok()?;
        let news = describe(&state.borrow_and_update());
        Some((news, (state, describe)))
    });
    stream::iter([first]).chain(later).boxed()
}

fn summary(stats: &ClusterStats) -> Value {
    let extents = stats.extents.iter();
    let records = extents.map(|(id, extent)| (&id.topic, extent.high_watermark - extent.log_start));
    let rates = stats.topic_traffic.iter().map(|(topic, series)| (topic, series.latest(30)));
    json!({
        "now_ms": now_ms(),
        "brokers": stats.brokers,
        "traffic": stats.traffic,
        "records": records.into_grouping_map().sum(),
        "topic_traffic": rates.collect::<HashMap<_, _>>(),
    })
}

/// One stream for each replica, so that an unresponsive broker delays no other. Each begins with
/// the last known log end offset, which is all there is to show for a broker that is down.
fn replicas(observer: &Arc<Observer>, partition: TopicPartition) -> Vec<Part> {
    let layout = observer.layout();
    let brokers = layout.partition(&partition).into_iter().flat_map(|it| it.replicas.clone());
    let parts = brokers.map(|broker| {
        let stats = observer.stats.borrow();
        let log_end = stats.brokers.get(&broker).and_then(|it| it.log_ends.get(&partition));
        let first = event("replica", json!({"broker": broker, "log_end": log_end}));
        let start = (observer.clone(), partition.clone(), None);
        let later = stream::unfold(start, move |(observer, partition, known)| async move {
            let view = observer.next_view(broker, &partition, known.as_ref()).await;
            let news = event("replica", json!({"broker": broker, "view": view}));
            Some((news, (observer, partition, Some(view))))
        });
        stream::iter([first]).chain(later).boxed()
    });
    parts.collect()
}
