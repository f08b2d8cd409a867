//! Conversions between our types and the fields of `kafka-protocol`'s messages.

use indexmap::IndexMap;
use kafka_protocol::messages;

use super::{ErrorCode, StrBytes};
use crate::ids::{BrokerId, ProducerId, TopicName, TopicPartition};

/// A value with a counterpart in messages.
pub trait Wire {
    type Field;

    fn wire(&self) -> Self::Field;
}

impl Wire for BrokerId {
    type Field = messages::BrokerId;

    fn wire(&self) -> Self::Field {
        messages::BrokerId(self.0)
    }
}

impl Wire for [BrokerId] {
    type Field = Vec<messages::BrokerId>;

    fn wire(&self) -> Self::Field {
        self.iter().map(Wire::wire).collect()
    }
}

impl Wire for ProducerId {
    type Field = messages::ProducerId;

    fn wire(&self) -> Self::Field {
        messages::ProducerId(self.0)
    }
}

impl Wire for TopicName {
    type Field = messages::TopicName;

    fn wire(&self) -> Self::Field {
        messages::TopicName(text(self.as_str()))
    }
}

pub fn broker_ids(field: &[messages::BrokerId]) -> Vec<BrokerId> {
    field.iter().map(|id| BrokerId(id.0)).collect()
}

/// A string field. Group and transactional ids are made from it with `into`.
pub fn text(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// The `error_code` field for a result.
pub fn code<T>(result: &Result<T, ErrorCode>) -> i16 {
    result.as_ref().err().map_or(0, ErrorCode::code)
}

/// The result that an `error_code` field stands for.
pub fn outcome(code: i16) -> Result<(), ErrorCode> {
    ErrorCode::try_from_code(code).map_or(Ok(()), Err)
}

/// Kafka 2.4.1's name for an `error_code`, such as `NONE` or `NOT_ENOUGH_REPLICAS`.
pub fn error_name(code: i16) -> String {
    let name = match outcome(code) {
        Ok(()) => return "NONE".to_owned(),
        Err(ErrorCode::Unknown(code)) => return code.to_string(),
        // Kafka renamed this code after 2.4.1.
        Err(ErrorCode::NotLeaderOrFollower) => "NotLeaderForPartition".to_owned(),
        Err(code) => format!("{code:?}"),
    };
    let words = name.as_bytes().chunk_by(|_, next| next.is_ascii_lowercase());
    words.map(|word| String::from_utf8_lossy(word).to_uppercase()).collect::<Vec<_>>().join("_")
}

/// Nests entries under their topics, as messages do, each topic once and in order of appearance.
pub fn by_topic<'a, T>(
    entries: impl IntoIterator<Item = (&'a TopicPartition, T)>,
) -> impl Iterator<Item = (messages::TopicName, Vec<T>)> {
    let mut topics: IndexMap<&TopicName, Vec<T>> = IndexMap::new();
    for (partition, entry) in entries {
        topics.entry(&partition.topic).or_default().push(entry);
    }
    topics.into_iter().map(|(topic, entries)| (topic.wire(), entries))
}
