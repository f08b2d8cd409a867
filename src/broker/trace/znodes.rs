//! Reports this broker's writes to ZooKeeper, the reads that decide a failover, and watch events.

use serde_json::{Value, json};
use zurau_wire::ids::BrokerId;
use zurau_wire::trace::{self, Budget, Kind, Moment, Party, Report};
use zurau_zk::trace::{Change, SentWrite};

use super::{clip, with_partitions};

/// Writes elsewhere are left out. They are zurau's own bookkeeping, or concern users and ACLs.
const TRACED: [&str; 9] = [
    "/controller",
    "/brokers/",
    "/admin/",
    "/isr_change_notification/",
    "/log_dir_event_notification/",
    "/latest_producer_id_block",
    "/config/topics/",
    "/config/brokers/",
    "/config/changes/",
];

pub struct Tracer;

impl zurau_zk::trace::Tracer for Tracer {
    fn sending(&self, changes: &[Change]) -> Option<Box<dyn SentWrite>> {
        let (name, fields) = describe(changes)?;
        trace::admit(Budget::Control).then(|| {
            let report = Some(Report::new(Kind::Znode, name, Some(Party::Zookeeper), fields));
            Box::new(Write { report, sent: Moment::now() }) as _
        })
    }

    /// Only the tasks that act on ZooKeeper's news have causes. The others keep zurau's copy of it.
    fn watch_fired(&self, event: &'static str, path: &str) {
        if trace::has_causes() {
            trace::set_cause(None);
            report(Kind::Watch, event, json!({"path": path}));
        }
    }
}

/// A broker has found `/controller` taken.
pub fn controller_read(holder: BrokerId) {
    if trace::is_on() {
        report(Kind::Znode, "read", json!({"path": "/controller", "controller": holder}));
    }
}

/// A new controller has read the cluster's state, which takes several requests.
pub fn cluster_read(brokers: impl Iterator<Item = BrokerId>, states: usize) {
    if trace::is_on() {
        let brokers = Vec::from_iter(brokers);
        report(
            Kind::Znode,
            "read",
            json!({"path": "/brokers", "brokers": brokers, "states": states}),
        );
    }
}

fn report(kind: Kind, name: &str, fields: Value) {
    if trace::admit(Budget::Control) {
        trace::set_cause(Some(Report::new(kind, name, Some(Party::Zookeeper), fields).record()));
    }
}

struct Write {
    report: Option<Report>,
    sent: Moment,
}

impl SentWrite for Write {
    /// A write takes effect between its sending and its answer. One that succeeds gets the earlier
    /// time, and one that is refused the later. So a write comes before the watch events that it
    /// causes, and the winner of a race before the losers.
    fn answered(mut self: Box<Self>, refusal: Option<(&str, &'static str)>) {
        let Some(mut report) = self.report.take() else { return };
        report.fields.insert("error".to_owned(), refusal.map_or("NONE", |it| it.1).into());
        trace::set_cause(Some(match refusal {
            None => self.sent.record(&report),
            Some((path, _)) => {
                if is_traced(path) {
                    report.fields.insert("refused_at".to_owned(), path.into());
                }
                report.record()
            }
        }));
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        if let Some(mut report) = self.report.take() {
            report.fields.insert("error".to_owned(), "UNANSWERED".into());
            report.record();
        }
    }
}

fn is_traced(path: &str) -> bool {
    TRACED.iter().any(|start| path.starts_with(start))
}

/// The first operation of a multi, and the numbers that it stores of controllers and leaders.
fn describe(changes: &[Change]) -> Option<(&'static str, Value)> {
    let is_folder =
        |it: &Change| it.action == "create" && it.data.is_empty() && !it.path.starts_with("/admin");
    let changes = Vec::from_iter(changes.iter().filter(|it| is_traced(it.path) && !is_folder(it)));
    let first = changes.first()?;
    let (mut fields, mut states) = (json!({"path": clip(first.path)}), Vec::new());
    for change in changes.iter().filter(|it| it.action != "delete") {
        let data = || serde_json::from_slice::<Value>(change.data).unwrap_or_default();
        match change.path.split('/').collect::<Vec<_>>()[1..] {
            ["controller"] => fields["controller"] = data()["brokerid"].clone(),
            ["controller_epoch"] => fields["controller_epoch"] = data(),
            ["brokers", "topics", topic, "partitions", partition, "state"] => {
                let state = data();
                let facts = json!({
                    "leader": state["leader"],
                    "leader_epoch": state["leader_epoch"],
                    "isr": state["isr"],
                });
                states.extend(partition.parse().ok().map(|partition| (topic, partition, facts)));
            }
            _ => {}
        }
    }
    let states = Vec::from_iter(states.into_iter().map(|(topic, id, facts)| (topic, id, || facts)));
    Some((first.action, if states.is_empty() { fields } else { with_partitions(fields, states) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(action: &'static str, path: &str, data: &str) -> Option<Value> {
        describe(&[Change { action, path, data: data.as_bytes() }]).map(|(_, fields)| fields)
    }

    #[test]
    fn a_state_is_told_and_a_setting_or_a_credential_is_not() {
        let path = "/brokers/topics/orders/partitions/2/state";
        let state = described("set", path, r#"{"leader":3,"leader_epoch":1,"isr":[3,1]}"#).unwrap();
        let partition = json!({"topic": "orders", "partition": 2, "leader": 3, "leader_epoch": 1, "isr": [3, 1]});
        assert_eq!(state, json!({"path": path, "partitions": [partition]}));

        let secret = r#"{"config":{"ssl.key.password":"hunter2"}}"#;
        let path = "/config/brokers/1";
        assert_eq!(described("set", path, secret), Some(json!({"path": path})));
        assert_eq!(described("set", "/config/users/alice", secret), None);
        assert_eq!(described("create", "/brokers/topics/orders/partitions", ""), None);
    }
}
