//! Which partition gets a record that names none.

use std::collections::HashMap;

use zurau_wire::ids::TopicName;

use super::record::ProducerRecord;
use crate::settings::simple_name;

pub trait Partitioner: Send + Sync {
    /// `available` says for each partition of the topic whether it has a leader. `None` takes the
    /// sticky partition, which changes with every batch.
    fn partition(&mut self, record: &ProducerRecord, available: &[bool]) -> Option<i32>;
}

/// The partitioner for a value of `partitioner.class`.
pub(super) fn named(class: &str) -> Result<Box<dyn Partitioner>, &'static str> {
    match simple_name(class) {
        "DefaultPartitioner" => Ok(Box::new(DefaultPartitioner)),
        "RoundRobinPartitioner" => Ok(Box::<RoundRobin>::default()),
        "UniformStickyPartitioner" => Ok(Box::new(UniformSticky)),
        _ => Err("expected DefaultPartitioner, RoundRobinPartitioner or UniformStickyPartitioner"),
    }
}

/// The key's hash, and the sticky partition for a record without a key.
pub(super) struct DefaultPartitioner;

impl Partitioner for DefaultPartitioner {
    fn partition(&mut self, record: &ProducerRecord, available: &[bool]) -> Option<i32> {
        record.key.map(|key| (murmur2(key) & i32::MAX) % available.len() as i32)
    }
}

/// The sticky partition, whatever the key.
pub(super) struct UniformSticky;

impl Partitioner for UniformSticky {
    fn partition(&mut self, _: &ProducerRecord, _: &[bool]) -> Option<i32> {
        None
    }
}

/// Each available partition in turn, whatever the key.
#[derive(Default)]
struct RoundRobin {
    next: HashMap<TopicName, usize>,
}

impl Partitioner for RoundRobin {
    fn partition(&mut self, record: &ProducerRecord, available: &[bool]) -> Option<i32> {
        let next = self.next.entry(record.topic.clone()).or_default();
        let chosen = first_available(available, *next);
        *next = chosen + 1;
        Some(chosen as i32)
    }
}

/// The first partition with a leader, going round from `from`. If none has one, `from` itself.
pub(super) fn first_available(available: &[bool], from: usize) -> usize {
    let mut round = (from..from + available.len()).map(|index| index % available.len());
    round.find(|&index| available[index]).unwrap_or(from % available.len())
}

/// The 32-bit MurmurHash2 with the seed that Kafka's clients use.
fn murmur2(bytes: &[u8]) -> i32 {
    const SEED: u32 = 0x9747_b28c;
    const MIX: u32 = 0x5bd1_e995;
    let (words, tail) = bytes.as_chunks();
    let mut hash = SEED ^ bytes.len() as u32;
    for &word in words {
        let word = u32::from_le_bytes(word).wrapping_mul(MIX);
        hash = hash.wrapping_mul(MIX) ^ (word ^ word >> 24).wrapping_mul(MIX);
    }
    if !tail.is_empty() {
        let word = tail.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
        hash = (hash ^ word).wrapping_mul(MIX);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MIX);
    (hash ^ hash >> 15) as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_default_partitioner_looks_at_the_key() {
        let topic = TopicName::new("t").unwrap();
        let keyed = ProducerRecord { key: Some(b"k"), ..ProducerRecord::new(&topic, b"") };
        let chosen = |class| named(class).unwrap().partition(&keyed, &[true]);
        assert_eq!(chosen("DefaultPartitioner"), Some(0));
        assert_eq!(chosen("UniformStickyPartitioner"), None);

        let mut settings = [("partitioner.ignore.keys".into(), "true".into())].into();
        let mut config = crate::producer::ProducerConfig::take_from(&mut settings).unwrap();
        assert_eq!(config.partitioner.partition(&keyed, &[true]), None);
    }

    #[test]
    fn round_robin_passes_over_a_partition_without_a_leader() {
        let topic = TopicName::new("t").unwrap();
        let mut partitioner =
            named("org.apache.kafka.clients.producer.RoundRobinPartitioner").unwrap();
        let mut next =
            || partitioner.partition(&ProducerRecord::new(&topic, b""), &[true, false, true]);
        assert_eq!([next(), next(), next()], [Some(0), Some(2), Some(0)]);
    }
}
