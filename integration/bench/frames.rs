//! Ready-made requests.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use zurau_client::Connection;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{Address, TopicPartition};
use zurau_wire::protocol::{self, Request, Wire, since};
use zurau_wire::record::{BatchBuilder, Compression};

use crate::tls::Trust;

pub const VALUE_BYTES: usize = 100;
/// As many records as fit in 16 KiB.
pub const FULL_BATCH: u64 = 148;
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// The newest versions that a broker serves, as its clients would choose them.
#[derive(Clone, Copy)]
pub struct Versions {
    pub produce: i16,
    pub fetch: i16,
}

impl Versions {
    pub fn of(broker: &Connection) -> Self {
        let newest = |key| {
            broker.served().iter().find(|api| api.api_key == key).map_or(0, |api| api.max_version)
        };
        let fetch = newest(FetchRequest::KEY).min(since::FETCH_TOPIC_IDS - 1);
        Self { produce: newest(ProduceRequest::KEY), fetch }
    }
}

#[derive(Clone, Copy)]
pub enum Acks {
    Leader = 1,
    All = -1,
}

/// Its values are random capital letters, as those of Kafka's `producer-perf-test` are.
pub fn random_batch(records: u64, compression: Compression) -> Bytes {
    let (mut builder, now) = (BatchBuilder::new(compression), now_ms());
    for _ in 0..records {
        builder.push(now, None, Some(&random_value()));
    }
    builder.finish()
}

pub fn random_value() -> [u8; VALUE_BYTES] {
    std::array::from_fn(|_| fastrand::u8(b'A'..=b'Z'))
}

pub fn produce_request(partition: &TopicPartition, batch: Bytes, acks: Acks) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(partition.partition);
    let topic = TopicProduceData::default()
        .with_name(partition.topic.wire())
        .with_partition_data(vec![data.with_records(Some(batch))]);
    ProduceRequest::default()
        .with_acks(acks as i16)
        .with_timeout_ms(TIMEOUT.as_millis() as i32)
        .with_topic_data(vec![topic])
}

/// What one connection sends, over and over. All of it concerns one topic.
#[derive(Clone)]
pub struct Script {
    pub address: Address,
    pub tls: Option<Trust>,
    pub in_flight: u64,
    pub frames: Vec<Bytes>,
    /// Where the first partition's error code lies in an answer.
    pub error_at: usize,
}

impl Script {
    pub fn produce(
        address: &Address,
        versions: Versions,
        client: &str,
        partition: &TopicPartition,
        batches: impl IntoIterator<Item = Bytes>,
        acks: Acks,
    ) -> Self {
        let requests = batches.into_iter().map(|batch| produce_request(partition, batch, acks));
        Self {
            address: address.clone(),
            tls: None,
            in_flight: 5,
            frames: requests.map(|request| frame(versions.produce, client, &request)).collect(),
            error_at: if versions.produce >= 9 { 12 } else { 18 } + partition.topic.len(),
        }
    }

    pub fn fetch(
        address: &Address,
        versions: Versions,
        client: &str,
        partition: &TopicPartition,
        offsets: impl IntoIterator<Item = u64>,
        max_bytes: i32,
    ) -> Self {
        let requests = offsets.into_iter().map(|offset| {
            let wanted = FetchPartition::default()
                .with_partition(partition.partition)
                .with_fetch_offset(offset.cast_signed())
                .with_partition_max_bytes(max_bytes);
            let topic = FetchTopic::default().with_topic(partition.topic.wire());
            FetchRequest::default().with_topics(vec![topic.with_partitions(vec![wanted])])
        });
        Self {
            address: address.clone(),
            tls: None,
            in_flight: 1,
            frames: requests.map(|request| frame(versions.fetch, client, &request)).collect(),
            error_at: if versions.fetch >= 12 { 22 } else { 28 } + partition.topic.len(),
        }
    }
}

pub fn frame<R: Request>(version: i16, client: &str, request: &R) -> Bytes {
    let mut frame = BytesMut::new();
    protocol::encode_request(&mut frame, version, 0, &protocol::text(client), request)
        .expect("the request sets only fields that its version has");
    frame.freeze()
}
