//! Reports the requests that a connection receives, and its answers.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::OnceLock;

use futures_util::future::Either;
use kafka_protocol::messages::ApiKey;
use serde_json::Value;
use zurau_wire::clock::now_ms;
use zurau_wire::config::Settings;
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::Api;
use zurau_wire::trace::{self, Budget, Cause, Kind, Party, Report};

use super::{clip, fields};
use crate::replication::FetchedPartition;

/// The starts of the client ids under which the console and the demo only look at the cluster.
const UNTRACED_CLIENTS: [&str; 2] = ["zurau-console", "zurau-demo"];
/// The end of the client id under which a broker polls offsets for its metrics.
pub const LAG_MONITOR: &str = "-lag-monitor";
/// How many requests of a connection in each second count as those of a quiet client.
const QUIET_RATE: u32 = 20;
/// A Produce with `acks=0` is never answered, so the oldest are forgotten past this number.
const MOST_UNANSWERED: usize = 256;

/// The names of the listeners at which other brokers arrive.
static PEER_LISTENERS: OnceLock<Vec<String>> = OnceLock::new();

tokio::task_local! {
    static CONNECTION: RefCell<Connection>;
}

#[derive(Default)]
struct Connection {
    /// The requests that were reported, oldest first.
    unanswered: VecDeque<Request>,
    /// The causes of the batches that are about to be appended, in their order.
    produces: VecDeque<Cause>,
    /// How many requests have come in this `second`.
    requests: u32,
    second: i64,
}

struct Request {
    api: &'static Api,
    correlation_id: i32,
    peer: Party,
    /// Where a client has connected. It chooses its own id, but not this.
    listener: Option<String>,
    report: Cause,
}

pub(super) fn configure(settings: &Settings) {
    let names = [settings.control_plane_listener(), Some(settings.inter_broker_listener())];
    PEER_LISTENERS.get_or_init(|| names.into_iter().flatten().collect());
}

/// Wraps the future that serves a connection. While tracing is off it is left as it is.
pub fn of_connection<F: Future>(serving: F) -> impl Future<Output = F::Output> {
    match trace::is_on() {
        true => Either::Left(Box::pin(
            CONNECTION.scope(RefCell::default(), trace::with_causes(serving)),
        )),
        false => Either::Right(serving),
    }
}

/// Does nothing before a login has ended, when there is no [`of_connection`] yet.
fn with_connection(work: impl FnOnce(&mut Connection)) {
    let _ = CONNECTION.try_with(|connection| work(&mut connection.borrow_mut()));
}

/// Makes the request the cause of whatever the connection's task does next.
#[cold]
pub fn received(
    client_id: &str,
    listener: &str,
    api: &'static Api,
    correlation_id: i32,
    request: &dyn Any,
) {
    use ApiKey::{ApiVersions, Fetch, SaslAuthenticate, SaslHandshake};
    trace::set_cause(Some(Cause::Omitted));
    let key = ApiKey::try_from(api.key);
    if matches!(key, Ok(ApiVersions | SaslHandshake | SaslAuthenticate))
        || UNTRACED_CLIENTS.iter().any(|start| client_id.starts_with(start))
        || client_id.ends_with(LAG_MONITOR)
    {
        return;
    }
    let is_for_peers = PEER_LISTENERS.get().is_some_and(|all| all.iter().any(|it| it == listener));
    let broker = sending_broker(client_id).filter(|_| is_for_peers);
    with_connection(|connection| {
        let budget = match broker {
            Some(_) if matches!(key, Ok(Fetch)) => Budget::Replication,
            Some(_) => Budget::Control,
            None => connection.count_request(),
        };
        if !trace::admit(budget) {
            return;
        }
        let peer = broker.map_or_else(|| Party::Client(clip(client_id).to_owned()), Party::Broker);
        let report = Report {
            cause: None,
            correlation_id: broker.map(|_| correlation_id),
            ..Report::new(
                Kind::Request,
                api.name(),
                Some(peer.clone()),
                fields::of_request(request),
            )
        };
        let listener = broker.is_none().then(|| listener.to_owned());
        let report = at_listener(report, listener.clone()).record();
        trace::set_cause(Some(report));
        if connection.unanswered.len() == MOST_UNANSWERED {
            connection.unanswered.pop_front();
        }
        connection.unanswered.push_back(Request { api, correlation_id, peer, listener, report });
    });
}

fn at_listener(mut report: Report, listener: Option<String>) -> Report {
    report.fields.extend(listener.map(|name| ("listener".to_owned(), name.into())));
    report
}

/// A controller's client id is its broker id, and a fetcher's is `broker-1-fetcher-0`, as in Kafka.
fn sending_broker(client_id: &str) -> Option<BrokerId> {
    let id = client_id.strip_prefix("broker-").and_then(|rest| rest.split('-').next());
    id.unwrap_or(client_id).parse().ok()
}

#[cold]
pub fn answered(correlation_id: i32, response: &dyn Any) {
    report_answer(correlation_id, &|| fields::of_response(response));
}

#[cold]
pub fn fetch_answered(correlation_id: i32, error: i16, answers: &[FetchedPartition]) {
    report_answer(correlation_id, &|| fields::of_fetched(error, answers));
}

/// An answer is reported if its request was, and has that request as its cause.
fn report_answer(correlation_id: i32, fields: &dyn Fn() -> Value) {
    with_connection(|Connection { unanswered, .. }| {
        let place = unanswered.iter().rposition(|it| it.correlation_id == correlation_id);
        let Some(Request { api, peer, listener, report, .. }) =
            place.and_then(|it| unanswered.remove(it))
        else {
            return;
        };
        let correlation_id = matches!(peer, Party::Broker(_)).then_some(correlation_id);
        let answer = Report::new(Kind::Answer, api.name(), Some(peer), fields());
        at_listener(Report { cause: Some(report), correlation_id, ..answer }, listener).record();
    });
}

/// Names the request of each batch of the next append, which may serve several.
#[cold]
pub fn appending(correlation_ids: &mut dyn Iterator<Item = i32>) {
    with_connection(|Connection { unanswered, produces, .. }| {
        let cause = |id| {
            let request = unanswered.iter().rfind(|it| it.correlation_id == id);
            request.map_or(Cause::Omitted, |it| it.report)
        };
        *produces = correlation_ids.map(cause).collect();
    });
}

/// Makes the request of the next batch the task's cause. A coordinator's task keeps its own.
pub(super) fn attribute_next_batch() {
    with_connection(|connection| {
        if let Some(cause) = connection.produces.pop_front() {
            trace::set_cause(Some(cause));
        }
    });
}

impl Connection {
    fn count_request(&mut self) -> Budget {
        let second = now_ms() / 1000;
        if self.second != second {
            (self.second, self.requests) = (second, 0);
        }
        self.requests += 1;
        if self.requests <= QUIET_RATE { Budget::QuietClient } else { Budget::BusyClient }
    }
}
