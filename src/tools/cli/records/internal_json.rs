//! The records of the internal topics as the JSON that Kafka 3.9's tools print. An object has the
//! fields of the version in which its record is stored.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use zurau_broker::group::{Commit, GroupRecord, OffsetsRecord};
use zurau_broker::transaction::{State, StateRecord};
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::by_topic;
use zurau_wire::protocol::fields::{Reader, Unreadable};
use zurau_wire::record::Record;

/// A record's key and value, each with its version.
pub struct Json {
    key: (i16, Value),
    value: Option<(i16, Value)>,
}

impl Json {
    /// `opens_members` shows the subscriptions and assignments of consumers as fields, not bytes.
    pub fn of_offsets(
        decoded: &OffsetsRecord,
        record: &Record,
        opens_members: bool,
    ) -> Result<Self, Unreadable> {
        match decoded {
            OffsetsRecord::Offset { group, partition, value } => {
                let (topic, index) = (partition.topic.to_string(), partition.partition);
                let key = json!({"group": group.to_string(), "topic": topic, "partition": index});
                Self::new(record, key, |version| Some(commit(value.as_ref()?, version)))
            }
            OffsetsRecord::Group { group: id, value } => {
                let value = |version| Some(group(value.as_ref()?, version, opens_members));
                Self::new(record, json!({"group": id.to_string()}), value)
            }
        }
    }

    pub fn of_transaction(decoded: &StateRecord, record: &Record) -> Result<Self, Unreadable> {
        Self::new(record, json!({"transactionalId": decoded.id.to_string()}), |_| {
            let value = decoded.value.as_ref()?;
            let partitions = topics(&value.partitions, "partitionIds");
            Some(json!({
                "producerId": value.producer_id.0,
                "producerEpoch": value.producer_epoch.0,
                "transactionTimeoutMs": value.timeout_ms,
                "transactionStatus": value.state as i8,
                "transactionPartitions": (value.state != State::Empty).then_some(partitions),
                "transactionLastUpdateTimestampMs": value.updated_at,
                "transactionStartTimestampMs": value.started_at,
            }))
        })
    }

    fn new(
        record: &Record,
        key: Value,
        value: impl FnOnce(i16) -> Option<Value>,
    ) -> Result<Self, Unreadable> {
        let key_version = Reader::new(record.key.unwrap_or_default()).i16()?;
        let version = record.value.map(|bytes| Reader::new(bytes).i16()).transpose()?;
        Ok(Self { key: (key_version, key), value: version.zip(version.and_then(value)) })
    }

    /// What the console consumer prints.
    pub fn formatted(self) -> String {
        let versioned = |(version, data): (i16, Value)| json!({"version": version, "data": data});
        json!({"key": versioned(self.key), "value": self.value.map(versioned)}).to_string()
    }

    /// The key and the payload that `dump-log --offsets-decoder` prints.
    pub fn dump(self) -> (String, String) {
        let versioned = |name: &str, (version, data): (i16, Value)| {
            json!({name: version.to_string(), "data": data}).to_string()
        };
        let payload = self.value.map_or("<DELETE>".to_owned(), |it| versioned("version", it));
        (versioned("type", self.key), payload)
    }
}

/// An object of the fields whose condition holds.
fn object<const COUNT: usize>(fields: [(&str, bool, Value); COUNT]) -> Value {
    fields.into_iter().filter(|field| field.1).map(|(name, _, value)| (name, value)).collect()
}

fn commit(commit: &Commit, version: i16) -> Value {
    object([
        ("offset", true, json!(commit.offset.0)),
        ("leaderEpoch", version >= 3, json!(commit.leader_epoch.map_or(-1, |epoch| epoch.0))),
        ("metadata", true, json!(&*commit.metadata)),
        ("commitTimestamp", true, json!(commit.committed_at)),
        ("expireTimestamp", version == 1, json!(commit.expires_at.unwrap_or(-1))),
    ])
}

fn group(group: &GroupRecord, version: i16, opens_members: bool) -> Value {
    let opens_members = opens_members && group.protocol_type == "consumer";
    let shown = |bytes: &[u8], open: fn(Reader) -> Result<Value, Unreadable>| {
        let opened = opens_members.then(|| open(Reader::new(bytes)).ok()).flatten();
        opened.unwrap_or_else(|| json!(BASE64_STANDARD.encode(bytes)))
    };
    let members = group.members.iter().map(|member| {
        object([
            ("memberId", true, json!(member.id.to_string())),
            ("groupInstanceId", version >= 3, json!(member.instance.as_deref())),
            ("clientId", true, json!(member.client_id)),
            ("clientHost", true, json!(member.client_host)),
            ("rebalanceTimeout", version >= 1, json!(member.rebalance_timeout_ms)),
            ("sessionTimeout", true, json!(member.session_timeout_ms)),
            ("subscription", true, shown(&member.subscription, subscription)),
            ("assignment", true, shown(&member.assignment, assignment)),
        ])
    });
    object([
        ("protocolType", true, json!(group.protocol_type)),
        ("generation", true, json!(group.generation.0)),
        ("protocol", true, json!(group.protocol)),
        ("leader", true, json!(group.leader.as_deref())),
        ("currentStateTimestamp", version >= 2, json!(group.state_since.unwrap_or(-1))),
        ("members", true, members.collect()),
    ])
}

fn subscription(mut fields: Reader) -> Result<Value, Unreadable> {
    let version = fields.i16()?;
    let names = fields.array(Reader::string)?;
    let mut shown = json!({"topics": names, "userData": user_data(&mut fields)?});
    if version >= 1 {
        shown["ownedPartitions"] = topics(&fields.partitions()?, "partitions");
    }
    if version >= 2 {
        shown["generationId"] = json!(fields.i32()?);
    }
    if version >= 3 {
        shown["rackId"] = json!(fields.nullable_string()?);
    }
    Ok(shown)
}

fn assignment(mut fields: Reader) -> Result<Value, Unreadable> {
    fields.i16()?;
    let partitions = topics(&fields.partitions()?, "partitions");
    Ok(json!({"assignedPartitions": partitions, "userData": user_data(&mut fields)?}))
}

fn user_data(fields: &mut Reader) -> Result<Option<String>, Unreadable> {
    let is_null = fields.clone().i32()? < 0;
    let text = BASE64_STANDARD.encode(fields.bytes()?);
    Ok((!is_null).then_some(text))
}

/// Each topic with its partitions, which go under the name `list`.
fn topics<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>, list: &str) -> Value {
    let topics = by_topic(partitions.into_iter().map(|id| (id, id.partition)));
    topics.map(|(topic, indexes)| json!({"topic": topic.as_str(), list: indexes})).collect()
}
