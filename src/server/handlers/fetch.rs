//! Fetch: asks the replicas, and frames their file ranges without touching the records.

use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::{self, FetchRequest, FetchResponse};
use kafka_protocol::protocol::Encodable;
use tokio::task::block_in_place;
use tokio::time::sleep_until;

use super::offsets::reader_of;
use crate::config::CompressionType;
use crate::ids::{BrokerId, LeaderEpoch, Offset, TopicName};
use crate::log::{FileSlice, UpTo};
use crate::protocol::{self, ErrorCode, Wire, by_topic, text};
use crate::quota::Resource;
use crate::record::{self, Batches, Magic};
use crate::replica::{Answer, Fetch, Fetched, Position, Reader, SessionRequest};
use crate::security::acl::{self, Operation};
use crate::server::connection::Hangup;
use crate::server::outgoing::Outgoing;
use crate::server::{Broker, Call, routes};

/// The most records in one answer, so that its size fits the frame's prefix with room to spare.
const LARGEST_ANSWER: usize = 1 << 30;
/// The most that is converted for one fetcher of an old format, beyond the first batch.
const LARGEST_CONVERSION: usize = 4 << 20;
/// How much is read at a time in search of a record to convert.
const READ_ON: usize = 64 << 10;
/// A fetcher of an old format that stands before a log's last marker finds that marker at once,
/// gets nothing, and asks again. This keeps the two of them from spinning.
const PAUSE_AT_MARKER: Duration = Duration::from_millis(50);

pub struct Served {
    /// The follower that fetched, if it was let in as one.
    pub follower: Option<BrokerId>,
    pub session_id: i32,
    pub throttle: Duration,
}

/// Which topics a fetch may read.
#[derive(Clone, Copy)]
enum Access {
    Everything,
    ByTopic,
    Nothing,
}

enum Records {
    Stored(FileSlice),
    Converted(Bytes),
}

/// One partition of the response, with its records kept apart.
type Entry = (PartitionData, Option<Records>);

pub async fn serve(
    broker: &Broker,
    call: &Call,
    correlation_id: i32,
    request: FetchRequest,
    interruption: impl Future<Output = ()>,
    outgoing: &mut Outgoing,
) -> Result<Served, Hangup> {
    let (reader, access) = admit(broker, call, &request);
    let may_read = |topic: &str| access.check(broker, call, topic);
    let (fetch, misnamed) = translate(broker, call, reader.clone(), may_read, request);
    let deadline = Instant::now() + fetch.max_wait;
    let (fetched, busy) = routes::timed(broker.replicas.fetch(fetch, may_read, interruption)).await;
    let mut head = FetchResponse::default().with_error_code(protocol::code(&fetched));
    let Fetched { session_id, mut answers } = fetched.unwrap_or_default();
    head.session_id = session_id;

    let bytes: usize = answers.iter().map(Answer::bytes).sum();
    let mut throttle = Duration::ZERO;
    if !matches!(reader, Reader::Follower(_)) {
        throttle = (broker.quotas)
            .spend(Resource::FetchedBytes, call.client(), bytes as f64, Instant::now())
            .max(routes::spend_time(broker, call, busy));
        head.throttle_time_ms = routes::millis(throttle);
        if let (Some(metrics), Reader::Consumer { .. }) = (&broker.metrics, &reader) {
            metrics.fetched_bytes.inc_by(bytes as u64);
        }
    }

    let entries = answers.iter_mut().map(|answer| {
        let entry = entry(broker, call.version, &reader, answer);
        let answer = &*answer;
        let index = answer.partition.partition;
        (&answer.partition, entry.unwrap_or_else(|code| refusal(index, code, call.version)))
    });
    let topics: Vec<_> = by_topic(entries).chain(misnamed).collect();
    if found_only_markers(&topics) {
        sleep_until(deadline.min(Instant::now() + PAUSE_AT_MARKER).into()).await;
    }
    write(outgoing, call.version, correlation_id, &head, topics)?;
    let follower = if let Reader::Follower(id) = reader { Some(id) } else { None };
    Ok(Served { follower, session_id, throttle })
}

/// Reading past the high watermark takes ClusterAction. Anybody else is a consumer, whatever
/// replica id it gives, and so leaves no trace in a leader's view of its followers.
fn admit(broker: &Broker, call: &Call, request: &FetchRequest) -> (Reader, Access) {
    let rack = (call.version >= 11).then(|| request.rack_id.to_string());
    let as_id = |id| reader_of(id, request.isolation_level, rack.clone());
    let (operation, cluster) = (Operation::ClusterAction, acl::Resource::Cluster);
    match as_id(request.replica_id) {
        Reader::Follower(id) => match broker.authorize(call, operation, cluster) {
            Ok(()) => (Reader::Follower(id), Access::Everything),
            Err(_) => (as_id(BrokerId::NONE.wire()), Access::Nothing),
        },
        Reader::Inspector if !broker.allows(call, operation, cluster) => {
            (as_id(BrokerId::NONE.wire()), Access::ByTopic)
        }
        reader => (reader, Access::ByTopic),
    }
}

impl Access {
    fn check(self, broker: &Broker, call: &Call, topic: &str) -> Result<(), ErrorCode> {
        match self {
            Self::Everything => Ok(()),
            Self::ByTopic => broker.authorize(call, Operation::Read, acl::Resource::Topic(topic)),
            Self::Nothing => Err(ErrorCode::TopicAuthorizationFailed),
        }
    }
}

/// Also gives the answers for topics that cannot exist under their names.
fn translate(
    broker: &Broker,
    call: &Call,
    reader: Reader,
    may_read: impl Fn(&str) -> Result<(), ErrorCode>,
    request: FetchRequest,
) -> (Fetch, Vec<(messages::TopicName, Vec<Entry>)>) {
    let size = |field: i32| field.max(0) as usize;
    let (mut partitions, mut misnamed) = (Vec::new(), Vec::new());
    for topic in request.topics {
        let Ok(name) = TopicName::new(&topic.topic) else {
            let code = may_read(&topic.topic).err().unwrap_or(ErrorCode::UnknownTopicOrPartition);
            let entries =
                topic.partitions.iter().map(|wanted| refusal(wanted.partition, code, call.version));
            // The name is a slice of the frame, which must not be kept while the fetch waits.
            misnamed.push((text(topic.topic.as_str()).into(), entries.collect()));
            continue;
        };
        partitions.extend(topic.partitions.iter().map(|wanted| {
            let position = Position {
                epoch: LeaderEpoch::known(wanted.current_leader_epoch),
                offset: Offset(wanted.fetch_offset),
                log_start: Offset(wanted.log_start_offset),
                max_bytes: size(wanted.partition_max_bytes),
            };
            (name.partition(wanted.partition), position)
        }));
    }
    let forgotten = request.forgotten_topics_data.iter().filter_map(|topic| {
        let name = TopicName::new(&topic.topic).ok()?;
        Some(topic.partitions.iter().map(move |&index| name.partition(index)))
    });

    let is_old = Magic::for_fetch(call.version) < Magic::V2;
    let mut most = if is_old { LARGEST_CONVERSION } else { LARGEST_ANSWER };
    if !matches!(reader, Reader::Follower(_)) {
        // Smaller answers keep a throttled consumer's rate even.
        let burst = broker.quotas.burst(Resource::FetchedBytes, call.client());
        most = most.min(burst.map_or(most, |burst| burst as usize / 2 + 1));
    }
    let fetch = Fetch {
        session: SessionRequest { id: request.session_id, epoch: request.session_epoch },
        forgotten: forgotten.flatten().collect(),
        min_bytes: size(request.min_bytes),
        max_bytes: size(request.max_bytes).min(most),
        max_wait: Duration::from_millis(size(request.max_wait_ms) as u64),
        reader,
        partitions,
    };
    (fetch, misnamed)
}

fn entry(
    broker: &Broker,
    version: i16,
    reader: &Reader,
    answer: &mut Answer,
) -> Result<Entry, ErrorCode> {
    let reading = answer.outcome.as_mut().map_err(|code| *code)?;
    let read_committed = matches!(reader, Reader::Consumer { read_committed: true, .. });
    let aborted = reading.read.aborted.iter().map(|aborted| {
        AbortedTransaction::default()
            .with_producer_id(aborted.producer_id.wire())
            .with_first_offset(aborted.first_offset.0)
    });
    let offsets = reading.read.offsets;
    let data = PartitionData::default()
        .with_partition_index(answer.partition.partition)
        .with_high_watermark(offsets.high_watermark.0)
        .with_last_stable_offset(offsets.last_stable.0)
        .with_log_start_offset(offsets.log_start.0)
        .with_aborted_transactions(read_committed.then(|| aborted.collect()))
        .with_preferred_read_replica(reading.preferred_replica.unwrap_or(BrokerId::NONE).wire());
    let slice = reading.read.slice.take();
    if version >= 10 {
        return Ok((data, slice.map(Records::Stored)));
    }

    let (config, magic) =
        (broker.topic_configs.get(&answer.partition.topic), Magic::for_fetch(version));
    if config.compression_type == CompressionType::Zstd {
        return Err(ErrorCode::UnsupportedCompressionType);
    }
    let records = match slice {
        Some(slice) if (magic as i8) < config.message_format as i8 => {
            if !config.message_downconversion_enable {
                return Err(ErrorCode::UnsupportedVersion);
            }
            Some(Records::Converted(block_in_place(|| convert(broker, answer, slice, magic))?))
        }
        other => other.map(Records::Stored),
    };
    Ok((data, records))
}

/// The old formats cannot tell of offsets without records. So a slice that holds only markers, or
/// batches that the cleaner emptied, is passed over here, or its reader would ask for it for ever.
fn convert(
    broker: &Broker,
    answer: &Answer,
    mut slice: FileSlice,
    magic: Magic,
) -> Result<Bytes, ErrorCode> {
    let limit = slice.len;
    loop {
        let stored = slice.read_bytes().map_err(|_| ErrorCode::KafkaStorageError)?;
        let converted =
            record::down_convert(&stored, magic, answer.from, limit).map_err(|it| it.code())?;
        let passed = converted.is_empty().then(|| Batches::new(&stored).flatten().last());
        let Some(passed) = passed.flatten() else { return Ok(converted) };
        let log = broker.replicas.log(&answer.partition).ok_or(ErrorCode::NotLeaderOrFollower)?;
        let further = log.read(passed.next_offset(), READ_ON, UpTo::HighWatermark, true, true);
        match further.map_err(|error| error.code())?.slice {
            Some(further) => slice = further,
            None => return Ok(converted),
        }
    }
}

fn found_only_markers(topics: &[(messages::TopicName, Vec<Entry>)]) -> bool {
    let entries = topics.iter().flat_map(|(_, entries)| entries);
    let mut found = entries.filter_map(|(_, records)| records.as_ref()).peekable();
    found.peek().is_some() && found.all(|it| matches!(it, Records::Converted(it) if it.is_empty()))
}

fn refusal(index: i32, code: ErrorCode, version: i16) -> Entry {
    let code = match code {
        ErrorCode::KafkaStorageError if version < 6 => ErrorCode::NotLeaderOrFollower,
        code => code,
    };
    let data = PartitionData::default()
        .with_partition_index(index)
        .with_error_code(code.code())
        .with_high_watermark(Offset::NONE.0)
        .with_aborted_transactions(None);
    (data, None)
}

fn write(
    outgoing: &mut Outgoing,
    version: i16,
    correlation_id: i32,
    head: &FetchResponse,
    topics: Vec<(messages::TopicName, Vec<Entry>)>,
) -> Result<(), Hangup> {
    let (start, before) = (outgoing.buffer.len(), outgoing.len());
    outgoing.buffer.put_i32(0);
    protocol::begin_response::<FetchRequest>(&mut outgoing.buffer, version, correlation_id);
    put_ending_in(&mut outgoing.buffer, head, version, topics.len())?;
    for (name, entries) in topics {
        let topic = FetchableTopicResponse::default().with_topic(name);
        put_ending_in(&mut outgoing.buffer, &topic, version, entries.len())?;
        for (data, records) in entries {
            match records {
                None => put_ending_in(&mut outgoing.buffer, &data, version, 0)?,
                Some(Records::Stored(slice)) => {
                    put_ending_in(&mut outgoing.buffer, &data, version, slice.len)?;
                    outgoing.put_file(slice)?;
                }
                Some(Records::Converted(bytes)) => {
                    put_ending_in(&mut outgoing.buffer, &data, version, bytes.len())?;
                    outgoing.buffer.put_slice(&bytes);
                }
            }
        }
    }
    let size = (outgoing.len() - before - 4) as i32;
    outgoing.buffer[start..start + 4].copy_from_slice(&size.to_be_bytes());
    Ok(())
}

/// Each struct of the response ends in an array or in the records. This encodes one with that
/// field empty, and then sets its length, so that the content can follow separately.
fn put_ending_in(
    buffer: &mut BytesMut,
    part: &impl Encodable,
    version: i16,
    length: usize,
) -> Result<(), Hangup> {
    part.encode(buffer, version).map_err(|cause| Hangup::Unencodable("Fetch", cause))?;
    buffer.truncate(buffer.len() - 4);
    buffer.put_i32(length as i32);
    Ok(())
}
