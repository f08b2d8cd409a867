//! Reads each broker's trace, and publishes the messages once they are in order.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use zurau_wire::trace::Batch;

use super::probe::{RECONNECT_AFTER, read_stream};
use super::sequencer::Item;
use super::{BrokerClient, MessageKind, Observer};
use crate::console::until;

const PUBLISH_EVERY: Duration = Duration::from_millis(25);
/// How often a broker that does not trace is asked again, unless it registers anew.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);

/// Follows one broker's trace, through its restarts.
pub async fn follow(observer: &Observer, broker: &BrokerClient) {
    let (id, mut last_report) = (broker.id, 0);
    while broker.http.is_some() {
        let registration = observer.layout().brokers.get(&id).cloned();
        let ended = read_stream(broker, "/trace", |mut batch: Batch| {
            // A stream begins with the recent past, some of which has been read already.
            let newest = batch.reports.last().map_or(last_report, |it| it.id);
            batch.reports.retain(|it| {
                let is_event = it.report.kind == MessageKind::Event;
                it.id > last_report && !(is_event && observer.is_left_out(&it.report.fields))
            });
            last_report = last_report.max(newest);
            observer.sequencer.lock().reported(id, batch, Instant::now());
            observer.tracing.send_if_modified(|tracing| tracing.insert(id));
        })
        .await;
        // Other errors are ignored here, because the probe reports an unreachable broker.
        if ended.is_err_and(|error| format!("{error:#}").contains("zurau.trace.enable")) {
            observer.sequencer.lock().forget(id);
            observer.tracing.send_if_modified(|tracing| tracing.remove(&id));
            let restarted = until(&observer.layout, |layout| {
                (layout.brokers.get(&id) != registration.as_ref()).then_some(())
            });
            // Either way it is asked again.
            let _ = timeout(ASK_AGAIN_AFTER, restarted).await;
        } else {
            observer.sequencer.lock().disconnected(id);
            sleep(RECONNECT_AFTER).await;
        }
    }
    observer.tracing.send_if_modified(|tracing| tracing.remove(&id));
}

pub async fn publish(observer: Arc<Observer>) {
    loop {
        sleep(PUBLISH_EVERY).await;
        let mut items = observer.sequencer.lock().release(Instant::now());
        for item in &mut items {
            if let Item::Message(message) = item
                && message.kind == MessageKind::Event
            {
                Arc::make_mut(message).entry = observer.timeline.borrow().entry_of(message);
            }
        }
        observer.messages.send_if_modified(|messages| {
            let before = messages.latest_id();
            for item in &items {
                if let Item::Message(message) = item {
                    messages.push(message.clone());
                }
            }
            messages.latest_id() > before
        });
        // Sending fails only when nobody has subscribed.
        items.into_iter().for_each(|item| _ = observer.items.send(item));
    }
}
