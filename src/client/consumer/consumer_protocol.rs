//! The consumer protocol: the bytes that members pass each other through JoinGroup and SyncGroup.
//!
//! Later versions only add fields at the end, so any version is read and version 0 is written.

use bytes::{BufMut, Bytes};
use zurau_wire::ids::{Generation, TopicName, TopicPartition};
use zurau_wire::protocol::by_topic;
use zurau_wire::protocol::fields::{Reader, Unreadable, Writer};

use super::Assignor;
use super::assignor::MemberSubscription;

pub const PROTOCOL_TYPE: &str = "consumer";
const VERSION: i16 = 0;

pub fn write_subscription(subscription: &MemberSubscription, assignor: Assignor) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(VERSION);
    bytes.put_count(subscription.topics.len());
    subscription.topics.iter().for_each(|topic| bytes.put_string(topic));
    let mut user_data = Vec::new();
    if assignor == Assignor::Sticky && !subscription.owned.is_empty() {
        write_partitions(&mut user_data, &subscription.owned);
        user_data.put_i32(subscription.generation.0);
    }
    bytes.put_sized(&user_data);
    bytes.into()
}

/// Skips invalid topic names, and user data that is not in the sticky assignor's format.
pub fn read_subscription(bytes: &[u8]) -> Result<MemberSubscription, Unreadable> {
    let mut fields = Reader(bytes);
    fields.i16()?;
    let names = fields.array(Reader::string)?;
    let mut user_data = Reader(fields.bytes()?);
    Ok(MemberSubscription {
        topics: names.into_iter().filter_map(|name| TopicName::new(name).ok()).collect(),
        owned: user_data.partitions().unwrap_or_default(),
        generation: user_data.i32().map_or(Generation::NONE, Generation),
    })
}

pub fn write_assignment(partitions: &[TopicPartition]) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(VERSION);
    write_partitions(&mut bytes, partitions);
    bytes.put_sized(&[]);
    bytes.into()
}

/// Empty bytes are an empty assignment, which a member gets if the leader left it out.
pub fn read_assignment(bytes: &[u8]) -> Result<Vec<TopicPartition>, Unreadable> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let mut fields = Reader(bytes);
    fields.i16()?;
    fields.partitions()
}

fn write_partitions(bytes: &mut Vec<u8>, partitions: &[TopicPartition]) {
    let topics: Vec<_> = by_topic(partitions.iter().map(|id| (id, id.partition))).collect();
    bytes.put_count(topics.len());
    for (topic, indexes) in topics {
        bytes.put_string(&topic);
        bytes.put_count(indexes.len());
        indexes.into_iter().for_each(|index| bytes.put_i32(index));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sticky_member_tells_its_partitions_and_generation_as_java_does() {
        let topic = TopicName::new("t").unwrap();
        let subscription = MemberSubscription {
            owned: vec![topic.partition(2)],
            topics: [topic].into(),
            generation: Generation(9),
        };
        let bytes = write_subscription(&subscription, Assignor::Sticky);
        let user_data = b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02\0\0\0\x09";
        assert_eq!(bytes, [&b"\0\0\0\0\0\x01\0\x01t\0\0\0\x13"[..], user_data].concat());
        assert_eq!(read_subscription(&bytes), Ok(subscription));
    }
}
