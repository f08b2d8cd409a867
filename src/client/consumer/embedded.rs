//! The consumer protocol: the bytes that members pass each other through JoinGroup and SyncGroup.
//!
//! Later versions only add fields at the end, so any version is read and version 0 is written.

use bytes::{BufMut, Bytes};
use zurau_wire::ids::{Generation, TopicName, TopicPartition};
use zurau_wire::protocol::by_topic;
use zurau_wire::protocol::fields::{Reader, Unreadable, Writer};

use super::Assignor;
use super::assignor::Wish;

pub const PROTOCOL_TYPE: &str = "consumer";
const VERSION: i16 = 0;

pub fn write_wish(wish: &Wish, assignor: Assignor) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(VERSION);
    bytes.put_count(wish.topics.len());
    wish.topics.iter().for_each(|topic| bytes.put_string(topic));
    let mut user_data = Vec::new();
    if assignor == Assignor::Sticky && !wish.owned.is_empty() {
        write_partitions(&mut user_data, &wish.owned);
        user_data.put_i32(wish.generation.0);
    }
    bytes.put_sized(&user_data);
    bytes.into()
}

/// A name that no topic can have, and user data that is not the sticky assignor's, are passed over.
pub fn read_wish(bytes: &[u8]) -> Result<Wish, Unreadable> {
    let mut fields = Reader(bytes);
    fields.i16()?;
    let names = fields.array(Reader::string)?;
    let mut user_data = Reader(fields.bytes()?);
    Ok(Wish {
        topics: names.into_iter().filter_map(|name| TopicName::new(name).ok()).collect(),
        owned: user_data.partitions().unwrap_or_default(),
        generation: user_data.i32().map_or(Generation::NONE, Generation),
    })
}

pub fn write_share(partitions: &[TopicPartition]) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(VERSION);
    write_partitions(&mut bytes, partitions);
    bytes.put_sized(&[]);
    bytes.into()
}

/// A member that the leader left out has no bytes at all.
pub fn read_share(bytes: &[u8]) -> Result<Vec<TopicPartition>, Unreadable> {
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
        let wish = Wish {
            owned: vec![topic.partition(2)],
            topics: [topic].into(),
            generation: Generation(9),
        };
        let bytes = write_wish(&wish, Assignor::Sticky);
        let user_data = b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02\0\0\0\x09";
        assert_eq!(bytes, [&b"\0\0\0\0\0\x01\0\x01t\0\0\0\x13"[..], user_data].concat());
        assert_eq!(read_wish(&bytes), Ok(wish));
    }
}
