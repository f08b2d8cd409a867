//! The consumer protocol: the bytes that members pass each other through JoinGroup and SyncGroup.
//!
//! Later versions only add fields at the end, so any version is read. A subscription has its owned
//! partitions since version 1, their generation since 2, and a rack since 3. An assignment has not
//! changed since version 0.

use bytes::{BufMut, Bytes};
use zurau_wire::ids::{Generation, TopicName, TopicPartition};
use zurau_wire::protocol::by_topic;
use zurau_wire::protocol::fields::{Reader, Unreadable, Writer};

use super::Assignor;
use super::assignor::MemberSubscription;

pub const PROTOCOL_TYPE: &str = "consumer";
const SUBSCRIPTION_VERSION: i16 = 3;
const ASSIGNMENT_VERSION: i16 = 0;

pub fn write_subscription(
    subscription: &MemberSubscription,
    assignor: Assignor,
    rack: Option<&str>,
) -> Bytes {
    let MemberSubscription { topics, owned, generation } = subscription;
    let mut user_data = Vec::new();
    match assignor {
        Assignor::Sticky if !owned.is_empty() => {
            write_partitions(&mut user_data, owned);
            user_data.put_i32(generation.0);
        }
        // Java leaders that do not know version 2 look for the generation here.
        Assignor::CooperativeSticky => user_data.put_i32(generation.0),
        _ => {}
    }
    // Old versions of sarama and kafka-go refuse fields that they do not know when they lead.
    let needs_later_fields = assignor == Assignor::CooperativeSticky || rack.is_some();
    let mut bytes = Vec::new();
    bytes.put_i16(if needs_later_fields { SUBSCRIPTION_VERSION } else { 0 });
    bytes.put_count(topics.len());
    topics.iter().for_each(|topic| bytes.put_string(topic));
    bytes.put_sized(&user_data);
    if needs_later_fields {
        write_partitions(&mut bytes, if assignor == Assignor::Sticky { &[] } else { owned });
        bytes.put_i32(generation.0);
        bytes.put_nullable_string(rack);
    }
    bytes.into()
}

/// Skips invalid topic names and user data of an unknown format. The fields after the user data
/// may be missing, because some clients name a version whose fields they do not write.
pub fn read_subscription(
    bytes: &[u8],
    assignor: Assignor,
) -> Result<MemberSubscription, Unreadable> {
    let mut fields = Reader::new(bytes);
    let version = fields.i16()?;
    let names = fields.array(Reader::string)?;
    let topics = names.into_iter().filter_map(|name| TopicName::new(name).ok()).collect();
    // Java's cooperative members put the generation alone here. Those of librdkafka, and all sticky
    // members, put their partitions before it.
    let mut user_data = Reader::new(fields.bytes()?);
    let has_partitions = user_data.remaining() != size_of::<i32>() || assignor == Assignor::Sticky;
    let previous = if has_partitions { user_data.partitions().ok() } else { None };
    let owned = if version >= 1 { fields.partitions().ok() } else { None };
    let generation = if version >= 2 { fields.i32().ok().filter(|&it| it >= 0) } else { None };
    let (owned, generation) = match assignor {
        Assignor::Sticky => (previous, user_data.i32().ok()),
        _ => (owned, generation.or(user_data.i32().ok())),
    };
    let generation = generation.map_or(Generation::NONE, Generation);
    Ok(MemberSubscription { topics, owned: owned.unwrap_or_default(), generation })
}

pub fn write_assignment(partitions: &[TopicPartition]) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(ASSIGNMENT_VERSION);
    write_partitions(&mut bytes, partitions);
    bytes.put_sized(&[]);
    bytes.into()
}

/// Empty bytes are an empty assignment, which a member gets if the leader left it out.
pub fn read_assignment(bytes: &[u8]) -> Result<Vec<TopicPartition>, Unreadable> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let mut fields = Reader::new(bytes);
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

    const TOPICS: &[u8] = b"\0\0\0\x01\0\x01t";
    const OWNED: &[u8] = b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02";
    const GENERATION: &[u8] = b"\0\0\0\x09";

    fn subscription() -> MemberSubscription {
        let topic = TopicName::new("t").unwrap();
        MemberSubscription {
            owned: vec![topic.partition(2)],
            topics: [topic].into(),
            generation: Generation(9),
        }
    }

    #[test]
    fn a_subscription_has_version_0_unless_it_needs_a_later_field() {
        for assignor in [Assignor::Range, Assignor::RoundRobin] {
            let bytes = write_subscription(&subscription(), assignor, None);
            assert_eq!(bytes, [b"\0\0", TOPICS, &[0; 4]].concat());
        }
        let bytes = write_subscription(&subscription(), Assignor::CooperativeSticky, None);
        assert!(bytes.starts_with(b"\0\x03"));
    }

    #[test]
    fn a_sticky_member_tells_its_partitions_and_generation_as_java_does() {
        let start = [TOPICS, b"\0\0\0\x13", OWNED, GENERATION].concat();
        let newest = [b"\0\x03", &start[..], &[0; 4], GENERATION, b"\0\x01r"].concat();
        for (rack, bytes) in [(Some("r"), newest), (None, [b"\0\0", &start[..]].concat())] {
            assert_eq!(write_subscription(&subscription(), Assignor::Sticky, rack), bytes);
            assert_eq!(read_subscription(&bytes, Assignor::Sticky), Ok(subscription()));
        }
    }

    #[test]
    fn a_cooperative_member_is_understood_wherever_it_puts_its_generation() {
        let java = [b"\0\0\0\x04", GENERATION].concat();
        let librdkafka = [b"\0\0\0\x13", OWNED, GENERATION].concat();
        let newest = [b"\0\x03", TOPICS, &java, OWNED, GENERATION, b"\0\x01r"].concat();
        let assignor = Assignor::CooperativeSticky;
        assert_eq!(write_subscription(&subscription(), assignor, Some("r")), newest);
        for bytes in [
            newest,
            [b"\0\x01", TOPICS, &java, OWNED].concat(),
            [b"\0\x01", TOPICS, &librdkafka, OWNED].concat(),
            [b"\0\x02", TOPICS, &[0xff; 4], OWNED, GENERATION].concat(),
            [b"\0\x02", TOPICS, &java, OWNED, &[0xff; 4]].concat(),
        ] {
            assert_eq!(read_subscription(&bytes, assignor), Ok(subscription()));
        }
    }
}
