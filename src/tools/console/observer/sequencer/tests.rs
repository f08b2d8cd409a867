//! Reports go in as brokers write them, and the order comes out as one line for each message.

use itertools::Itertools;
use zurau_wire::ids::{ControllerEpoch, TopicName};

use super::super::layout::{ActiveController, Change};
use super::*;

struct Cluster {
    sequencer: Sequencer,
    now: Instant,
}

impl Cluster {
    fn new() -> Self {
        Self { sequencer: Sequencer::default(), now: Instant::now() }
    }

    /// Each report has its time in milliseconds for its id.
    fn report(&mut self, broker: i32, until_ms: i64, reports: Vec<(i64, Value)>) {
        let reports = reports.into_iter().map(|(time_ms, mut report)| {
            report.as_object_mut().unwrap().entry("fields").or_insert(json!({}));
            json!({"id": time_ms, "time_us": time_ms * 1000, "report": report})
        });
        let batch =
            json!({"until_us": until_ms * 1000, "omitted": 0, "reports": reports.collect_vec()});
        self.sequencer.reported(BrokerId(broker), serde_json::from_value(batch).unwrap(), self.now);
    }

    fn messages_after(&mut self, wait: Duration) -> Vec<Arc<Message>> {
        self.now += wait;
        let items = self.sequencer.release(self.now).into_iter();
        items.filter_map(|it| if let Item::Message(it) = it { Some(it) } else { None }).collect()
    }

    fn told_after(&mut self, wait: Duration) -> Vec<String> {
        let line = |it: Arc<Message>| {
            let cause = it.cause.map_or(String::new(), |id| format!(", by {id}"));
            let folded = if it.folded > 0 { format!(", {} folded", it.folded) } else { "".into() };
            format!("{} {} from {}{cause}{folded}", it.id, it.name, it.from)
        };
        self.messages_after(wait).into_iter().map(line).collect()
    }
}

fn request(api: &str, peer: &str, fields: Value) -> Value {
    json!({"kind": "request", "name": api, "peer": peer, "correlation_id": 7, "fields": fields})
}

fn answer(api: &str, peer: &str, request: i64, fields: Value) -> Value {
    json!({"kind": "answer", "name": api, "peer": peer, "cause": {"report": request}, "fields": fields})
}

#[test]
fn a_cause_comes_first_though_its_brokers_clock_is_ahead() {
    let mut cluster = Cluster::new();
    let write = json!({"kind": "znode", "name": "set", "peer": "zookeeper"});
    let sent = json!({"kind": "sent", "name": "", "correlation_id": 7, "cause": {"report": 900}});
    cluster.report(1, 1000, vec![(900, write), (901, sent)]);
    let leading = json!({"kind": "event", "name": "leading", "cause": {"report": 10}});
    cluster.report(
        2,
        20,
        vec![(10, request("LeaderAndIsr", "broker:1", json!({}))), (11, leading)],
    );

    let story = [
        "1 set from broker:1",
        "2 LeaderAndIsr from broker:1, by 1",
        "3 leading from broker:2, by 2",
    ];
    assert_eq!(cluster.told_after(LEAST_WAIT), story);
}

#[test]
fn a_session_ends_before_the_watch_fires_though_the_observer_saw_it_later() {
    let mut cluster = Cluster::new();
    let fields = json!({"path": "/controller"});
    let watch = json!({"kind": "watch", "name": "deleted", "peer": "zookeeper", "fields": fields});
    cluster.report(2, 100, vec![(10, watch)]);
    cluster.sequencer.reading_zookeeper(cluster.now);
    assert!(cluster.told_after(LEAST_WAIT).is_empty());

    for change in [Change::RegistrationGone { broker: BrokerId(1) }, Change::ControllerVacant] {
        cluster.sequencer.observed(Lane::Zookeeper, &Event::at(50, &change), cluster.now);
    }
    cluster.sequencer.zookeeper_read([(50, Arc::default())], cluster.now);

    let story = [
        "1 registration_gone from zookeeper",
        "2 controller_vacant from zookeeper",
        "3 deleted from zookeeper, by 2",
    ];
    assert_eq!(cluster.told_after(LEAST_WAIT), story);
}

#[test]
fn a_layout_follows_its_write_at_once_though_the_writer_acts_within_that_millisecond() {
    let mut cluster = Cluster::new();
    let fields = json!({"path": "/controller", "controller_epoch": 2, "error": "NONE"});
    let write = json!({"kind": "znode", "name": "create", "peer": "zookeeper", "fields": fields});
    cluster.report(2, 100, vec![(10, write), (12, json!({"kind": "event", "name": "won"}))]);
    let controller = Some(ActiveController { broker: BrokerId(2), epoch: ControllerEpoch(2) });
    let layout = Arc::new(Layout { controller, ..Layout::default() });
    cluster.sequencer.zookeeper_read([(12, layout)], cluster.now);

    let items = cluster.sequencer.release(cluster.now + LEAST_WAIT);

    assert!(matches!(items[..], [Item::Message(_), Item::Layout { time_ms: 10, .. }, _]));
}

#[test]
fn a_slow_broker_is_waited_for_and_a_frozen_one_is_not() {
    let mut cluster = Cluster::new();
    let event = |name| json!({"kind": "event", "name": name});
    cluster.report(1, 5, vec![]);
    cluster.report(2, 100, vec![(20, event("second")), (90, event("third"))]);
    assert!(cluster.told_after(LEAST_WAIT).is_empty());

    cluster.report(1, 50, vec![(10, event("first"))]);
    assert_eq!(cluster.told_after(LEAST_WAIT), ["1 first from broker:1", "2 second from broker:2"]);
    assert_eq!(cluster.told_after(LONGEST_WAIT), ["3 third from broker:2"]);
}

#[test]
fn repeats_are_folded_until_an_answer_brings_news() {
    let mut cluster = Cluster::new();
    let exchange = |api, time_ms, fields| {
        let request = request(api, "client:c", json!({"partitions": [{"offset": 4}]}));
        [(time_ms, request), (time_ms + 1, answer(api, "client:c", time_ms, fields))]
    };
    let (nothing, records) = (json!({"partitions": []}), json!({"partitions": [{"bytes": 70}]}));
    let fetches = [&nothing, &nothing, &records].into_iter().zip([10, 20, 30]);
    let mut reports = fetches.flat_map(|(it, at)| exchange("Fetch", at, it.clone())).collect_vec();
    for (leader, time_ms) in [(1, 40), (1, 50), (1, 60), (2, 70)] {
        reports.extend(exchange("Metadata", time_ms, json!({"partitions": [{"leader": leader}]})));
    }
    cluster.report(1, 100, reports);

    let story = [
        "1 Fetch from client:c",
        "2 Fetch from broker:1, 2 folded",
        "3 Metadata from client:c",
        "4 Metadata from broker:1, by 3",
        "5 Metadata from client:c, 2 folded",
        "6 Metadata from broker:1, by 5, 2 folded",
    ];
    assert_eq!(cluster.told_after(LEAST_WAIT), story);
}

#[test]
fn traffic_is_steady_again_after_the_first_write_that_a_new_leader_acknowledges() {
    let mut cluster = Cluster::new();
    let fields = json!({"partitions": [{"topic": "t", "partition": 0, "error": "NONE"}]});
    let write = |time_ms| {
        let request = request("Produce", "client:c", fields.clone());
        [(time_ms, request), (time_ms + 1, answer("Produce", "client:c", time_ms, fields.clone()))]
    };
    let place = json!({"topic": "t", "partition": 0, "epoch": 1});
    let mut reports = (1..=30).flat_map(|it| write(it * 10)).collect_vec();
    reports.push((500, json!({"kind": "event", "name": "leading", "fields": place})));
    reports.extend([510, 520, 3000].into_iter().flat_map(write));
    cluster.report(1, 4000, reports);

    let steady = cluster.messages_after(LEAST_WAIT).into_iter().map(|it| it.steady);

    let runs = [(40, false), (20, true), (3, false), (2, true), (2, false)];
    assert_eq!(steady.dedup_with_count().collect_vec(), runs);
}

#[test]
fn a_flood_is_counted_and_does_not_hide_the_lessons_topic() {
    let mut cluster = Cluster::new();
    cluster.sequencer.folder.prefer(&TopicName::new("orders").unwrap());
    let produce = |topic| request("Produce", "client:c", json!({"partitions": [{"topic": topic}]}));
    let mut reports = (1..=900).map(|time_ms| (time_ms, produce("flood"))).collect_vec();
    reports.extend([(950, produce("orders")), (1950, produce("orders"))]);
    cluster.report(1, 2000, reports);

    let messages = cluster.messages_after(LEAST_WAIT);

    let count = |topic: &str| {
        messages.iter().flat_map(|it| it.partitions()).filter(|it| it["topic"] == topic).count()
    };
    assert_eq!((count("flood"), count("orders")), (100, 2));
    let omitted = messages.iter().filter(|it| it.kind == MessageKind::Omitted);
    assert_eq!(omitted.map(|it| it.field("count")).collect_vec(), [800]);
}
