//! Kafka clients, for brokers and tools alike.

pub mod admin;
pub mod cluster;
mod connection;
pub mod consumer;
mod coordinator;
pub mod producer;
pub mod settings;

pub use connection::{ClientError, Connection, ConnectionOptions, Failure, Sent};
use zurau_wire::ids::{TopicName, TopicPartition};

/// Turns a response's partitions, nested under topics, into one sequence. Entries with an invalid
/// topic name cannot have been requested, and are dropped.
pub fn flatten<'a, Entry: 'a, T>(
    topics: impl IntoIterator<Item = (&'a str, &'a Vec<Entry>)>,
    read: impl Fn(&Entry) -> (i32, T) + Copy,
) -> impl Iterator<Item = (TopicPartition, T)> {
    let named =
        topics.into_iter().filter_map(|(name, entries)| Some((name.parse().ok()?, entries)));
    named.flat_map(move |(topic, entries): (TopicName, _)| {
        entries.iter().map(read).map(move |(index, value)| (topic.partition(index), value))
    })
}

#[cfg(any(test, fuzzing))]
zurau_wire::fuzz_targets! {
    consumer: consumer_protocol, consumer_protocol_seeds;
}
