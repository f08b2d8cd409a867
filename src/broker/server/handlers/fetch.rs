//! Fetch: asks the replicas, and frames their file ranges without touching the records.

use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use indexmap::IndexMap;
use kafka_protocol::messages::fetch_response::{AbortedTransaction, EpochEndOffset, PartitionData};
use kafka_protocol::messages::{self, FetchRequest, FetchResponse};
use tokio::time::sleep_until;
use uuid::Uuid;
use zurau_storage::{FileSlice, Log, UpTo};
use zurau_wire::ids::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, TopicId, TopicName};
use zurau_wire::protocol::{self, ErrorCode, FetchWriter, Wire, by_topic, since, text};
use zurau_wire::record::{self, Batch, Compression, Magic};
use zurau_wire::security::acl::{self, Operation};

use super::offsets::reader_of;
use crate::quota::Resource;
use crate::replication::{Fetch, FetchPosition, Fetched, FetchedPartition, Reader, SessionRequest};
use crate::server::close::CloseReason;
use crate::server::metrics::Meter;
use crate::server::outgoing::Outgoing;
use crate::server::outgoing::conversion::{self, Conversion, PIECE};
use crate::server::{Broker, Call, routes};
use crate::trace::requests;

/// The most records in one answer, so that its size fits the frame's prefix with room to spare.
const MAX_ANSWER: usize = 1 << 30;
/// The same for an old format, in which records take several times the room.
const MAX_OLD_ANSWER: usize = 64 << 20;
/// How much is read at a time in search of a record to convert.
const SEARCH_READ_BYTES: usize = 64 << 10;
/// A transaction marker converts to nothing in an old format. A consumer just before a log's last
/// marker would get an empty response at once and ask again, so the response is delayed.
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
    /// To be converted while it is sent.
    Converting {
        conversion: Conversion,
        size: usize,
        piece_bytes: usize,
    },
}

/// One partition of the response, with its records kept apart.
type Entry = (PartitionData, Option<Records>);

/// How the response names a topic, which depends on its version.
enum Topic {
    Name(messages::TopicName),
    Id(Uuid),
}

/// Later versions have the id in another field, beside the broker epoch.
pub fn replica_id(request: &FetchRequest) -> messages::BrokerId {
    if request.replica_id == BrokerId::NONE.wire() {
        request.replica_state.replica_id
    } else {
        request.replica_id
    }
}

pub async fn serve(
    broker: &Broker,
    call: &Call,
    correlation_id: i32,
    mut request: FetchRequest,
    interruption: impl Future<Output = ()>,
    meter: &mut Meter,
    outgoing: &mut Outgoing,
) -> Result<Served, CloseReason> {
    let is_by_id = call.version >= since::FETCH_TOPIC_IDS;
    let has_unknown_id = is_by_id && !resolve_topic_ids(broker, &mut request);
    call.trace(correlation_id, &request);
    let (reader, access) = admit(broker, call, &request);
    let may_read = |topic: &str| access.check(broker, call, topic);
    let (mut fetch, mut refused) = translate(broker, call, reader.clone(), may_read, request);
    if has_unknown_id {
        broker.replicas.do_without_session(&mut fetch);
    }
    let deadline = Instant::now() + fetch.max_wait;
    let (fetched, busy) = routes::timed(broker.replicas.fetch(fetch, may_read, interruption)).await;
    if has_unknown_id && fetched.is_err() {
        refused.clear();
    }
    let mut head = FetchResponse::default().with_error_code(protocol::code(&fetched));
    let Fetched { session_id, partitions: mut answers } = fetched.unwrap_or_default();
    head.session_id = session_id;

    let bytes: usize = answers.iter().map(FetchedPartition::bytes).sum();
    for answer in &answers {
        let is_consumer = matches!(reader, Reader::Consumer { .. });
        meter.fetched(&answer.partition.topic, answer.bytes(), is_consumer);
    }
    let mut throttle = Duration::ZERO;
    if !matches!(reader, Reader::Follower(_)) {
        throttle = (broker.quotas)
            .spend(Resource::FetchedBytes, call.client(), bytes as f64, Instant::now())
            .max(routes::spend_time(broker, call, busy));
        head.throttle_time_ms = routes::millis(throttle);
    }

    if zurau_wire::trace::is_on() {
        requests::fetch_answered(correlation_id, head.error_code, &answers);
    }
    let mut converted = Vec::new().into_iter();
    if Magic::for_fetch(call.version) < Magic::V2 {
        converted = Box::pin(convert_all(broker, &answers, call.version)).await.into_iter();
    }
    let entries = answers.iter_mut().map(|answer| {
        let entry = entry(broker, call.version, &reader, answer, converted.next().flatten());
        let answer = &*answer;
        let index = answer.partition.partition;
        (answer, entry.unwrap_or_else(|code| refusal(index, code, call.version)))
    });
    let topics: Vec<_> = if is_by_id {
        let mut topics = IndexMap::<_, Vec<_>>::new();
        entries.for_each(|(answer, entry)| topics.entry(answer.topic_id).or_default().push(entry));
        let topics = topics.into_iter().map(|(id, all)| (Topic::Id(TopicId::or_nil(id)), all));
        topics.chain(refused).collect()
    } else {
        let topics = by_topic(entries.map(|(answer, entry)| (&answer.partition, entry)));
        topics.map(|(name, all)| (Topic::Name(name), all)).chain(refused).collect()
    };
    let codes = topics.iter().flat_map(|(_, entries)| entries).map(|(data, _)| data.error_code);
    codes.chain([head.error_code]).for_each(|code| broker.metrics.note_error::<FetchRequest>(code));
    if found_only_markers(&topics) {
        sleep_until(deadline.min(Instant::now() + PAUSE_AT_MARKER).into()).await;
    }
    write(outgoing, call.version, correlation_id, &head, topics)?;
    let follower = if let Reader::Follower(id) = reader { Some(id) } else { None };
    Ok(Served { follower, session_id, throttle })
}

/// Adds each topic's name to a request that gives ids. Returns false if some topic is unknown, and
/// so stays without one.
fn resolve_topic_ids(broker: &Broker, request: &mut FetchRequest) -> bool {
    let wanted = request.topics.iter_mut().map(|it| (it.topic_id, &mut it.topic));
    let forgotten = request.forgotten_topics_data.iter_mut().map(|it| (it.topic_id, &mut it.topic));
    let (view, mut is_all_known) = (broker.metadata.view(), true);
    for (id, name) in wanted.chain(forgotten) {
        match TopicId::known(id).and_then(|id| view.topic_name(id)) {
            Some(known) => *name = known.wire(),
            None => is_all_known = false,
        }
    }
    is_all_known
}

/// Reading past the high watermark takes ClusterAction. Anybody else is a consumer, whatever
/// replica id it gives, and so leaves no trace in a leader's view of its followers.
fn admit(broker: &Broker, call: &Call, request: &FetchRequest) -> (Reader, Access) {
    let rack = (call.version >= 11).then(|| request.rack_id.to_string());
    let as_id = |id| reader_of(id, request.isolation_level, rack.clone());
    let (operation, cluster) = (Operation::ClusterAction, acl::Resource::Cluster);
    match as_id(replica_id(request)) {
        Reader::Follower(id) => match broker.authorize(call, operation, cluster) {
            Ok(()) => (Reader::Follower(id), Access::Everything),
            Err(_) => (as_id(BrokerId::NONE.wire()), Access::Nothing),
        },
        Reader::Inspector if !broker.allows(call, operation, cluster) => {
            (as_id(BrokerId::NONE.wire()), Access::ByTopic)
        }
        // A broker repairs its records this way, and may have no other right than a follower's.
        Reader::Inspector => (Reader::Inspector, Access::Everything),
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

/// Converts the request for replication, and returns the errors for invalid topic names and
/// unknown topic ids separately.
fn translate(
    broker: &Broker,
    call: &Call,
    reader: Reader,
    may_read: impl Fn(&str) -> Result<(), ErrorCode>,
    request: FetchRequest,
) -> (Fetch, Vec<(Topic, Vec<Entry>)>) {
    let size = |field: i32| field.max(0) as usize;
    let (mut partitions, mut refused) = (Vec::new(), Vec::new());
    let uses_topic_ids = call.version >= since::FETCH_TOPIC_IDS;
    for topic in request.topics {
        let Ok(name) = TopicName::new(&topic.topic) else {
            let (named, code) = if uses_topic_ids {
                (Topic::Id(topic.topic_id), ErrorCode::UnknownTopicId)
            } else {
                let code =
                    may_read(&topic.topic).err().unwrap_or(ErrorCode::UnknownTopicOrPartition);
                // The name is a slice of the frame, which must not be kept while the fetch waits.
                (Topic::Name(text(topic.topic.as_str()).into()), code)
            };
            let entries =
                topic.partitions.iter().map(|wanted| refusal(wanted.partition, code, call.version));
            refused.push((named, entries.collect()));
            continue;
        };
        let topic_id = TopicId::known(topic.topic_id);
        partitions.extend(topic.partitions.iter().map(|wanted| {
            let position = FetchPosition {
                topic_id,
                epoch: LeaderEpoch::known(wanted.current_leader_epoch),
                offset: Offset(wanted.fetch_offset),
                last_fetched_epoch: LeaderEpoch::known(wanted.last_fetched_epoch),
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
    let mut most = if is_old { MAX_OLD_ANSWER } else { MAX_ANSWER };
    if !matches!(reader, Reader::Follower(_)) {
        // Smaller answers keep a throttled consumer's rate even.
        let burst = broker.quotas.burst(Resource::FetchedBytes, call.client());
        most = most.min(burst.map_or(most, |burst| burst as usize / 2 + 1));
    }
    let fetch = Fetch {
        broker_epoch: BrokerEpoch::known(request.replica_state.replica_epoch),
        session: SessionRequest { id: request.session_id, epoch: request.session_epoch },
        uses_topic_ids,
        forgotten: forgotten.flatten().collect(),
        min_bytes: size(request.min_bytes),
        max_bytes: size(request.max_bytes).min(most),
        max_wait: Duration::from_millis(size(request.max_wait_ms) as u64),
        reader,
        partitions,
    };
    (fetch, refused)
}

fn entry(
    broker: &Broker,
    version: i16,
    reader: &Reader,
    answer: &mut FetchedPartition,
    converted: Option<Result<Records, ErrorCode>>,
) -> Result<Entry, ErrorCode> {
    let reading = answer.outcome.as_mut().map_err(|code| *code)?;
    let read_committed = matches!(reader, Reader::Consumer { read_committed: true, .. });
    let aborted = reading.read.aborted.iter().map(|aborted| {
        AbortedTransaction::default()
            .with_producer_id(aborted.producer_id.wire())
            .with_first_offset(aborted.first_offset.0)
    });
    let offsets = reading.read.offsets;
    let (epoch, end) = reading.diverging_epoch.unwrap_or((LeaderEpoch::NONE, Offset::NONE));
    let data = PartitionData::default()
        .with_diverging_epoch(EpochEndOffset::default().with_epoch(epoch.0).with_end_offset(end.0))
        .with_partition_index(answer.partition.partition)
        .with_high_watermark(offsets.high_watermark.0)
        .with_last_stable_offset(offsets.last_stable.0)
        .with_log_start_offset(offsets.log_start.0)
        .with_aborted_transactions(read_committed.then(|| aborted.collect()))
        .with_preferred_read_replica(reading.preferred_replica.unwrap_or(BrokerId::NONE).wire());
    if version < 10
        && broker.topic_configs.get(&answer.partition.topic).compression_type
            == Some(Compression::Zstd)
    {
        return Err(ErrorCode::UnsupportedCompressionType);
    }
    Ok((data, converted.transpose()?.or(reading.read.slice.take().map(Records::Stored))))
}

/// Gives one item for each answer, which is `None` if it has nothing that needs converting.
async fn convert_all(
    broker: &Broker,
    answers: &[FetchedPartition],
    version: i16,
) -> Vec<Option<Result<Records, ErrorCode>>> {
    let (magic, mut room, mut converted) = (Magic::for_fetch(version), PIECE, Vec::new());
    for answer in answers {
        let config = broker.topic_configs.get(&answer.partition.topic);
        let slice = answer.outcome.as_ref().ok().and_then(|reading| reading.read.slice.as_ref());
        converted.push(match slice.filter(|_| (magic as i8) < config.message_format as i8) {
            Some(slice) if config.message_downconversion_enable => {
                Some(convert(broker, answer, slice, magic, &mut room).await)
            }
            Some(_) => Some(Err(ErrorCode::UnsupportedVersion)),
            None => None,
        });
    }
    converted
}

/// `room` is how many converted bytes the answer may still keep in memory.
async fn convert(
    broker: &Broker,
    answer: &FetchedPartition,
    slice: &FileSlice,
    magic: Magic,
    room: &mut usize,
) -> Result<Records, ErrorCode> {
    let log = broker.replicas.log(&answer.partition).ok_or(ErrorCode::NotLeaderOrFollower)?;
    let (slice, from, most) = (slice.clone(), answer.from, *room);
    let begun = conversion::on_pool(move || begin_conversion(&log, slice, magic, from, most)).await;
    let records = begun.map_err(|_| ErrorCode::NotLeaderOrFollower)??;
    if let Records::Converted(bytes) = &records {
        *room -= bytes.len();
    }
    Ok(records)
}

/// Converts a slice that fits `room` at once. Of a larger one it converts only the first batch, to
/// learn its errors and its size, and keeps nothing. That batch is sent whole. Blocks.
///
/// The old formats cannot tell of offsets without records. So a slice that holds only markers, or
/// batches that the cleaner emptied, is passed over here, or its reader would ask for it for ever.
fn begin_conversion(
    log: &Log,
    mut slice: FileSlice,
    magic: Magic,
    mut from: Offset,
    room: usize,
) -> Result<Records, ErrorCode> {
    let stored = slice.len;
    if stored <= room {
        let bytes = slice.read_bytes().map_err(|_| ErrorCode::KafkaStorageError)?;
        let converted =
            record::down_convert(&bytes, magic, from, stored).map_err(|it| it.code())?;
        if (1..=room).contains(&converted.len()) {
            return Ok(Records::Converted(converted));
        }
    }
    loop {
        let conversion = Conversion::new(slice, magic, from);
        let mut rest = conversion.clone();
        let first = rest.next_piece(1, usize::MAX)?;
        if !first.is_empty() {
            let size = first.len().max(if rest.stored_bytes() > 0 { stored } else { 0 });
            let message = Batch::parse(&first).map_or(0, |it| it.size);
            let piece_bytes = message.max(PIECE).min(size);
            return Ok(Records::Converting { conversion, size, piece_bytes });
        }
        from = rest.from;
        let further = log.read(from, SEARCH_READ_BYTES, UpTo::HighWatermark, true, true);
        match further.map_err(|error| error.code())?.slice {
            Some(further) => slice = further,
            None => return Ok(Records::Converted(Bytes::new())),
        }
    }
}

fn found_only_markers(topics: &[(Topic, Vec<Entry>)]) -> bool {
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
    topics: Vec<(Topic, Vec<Entry>)>,
) -> Result<(), CloseReason> {
    let (start, before) = (outgoing.buffer.len(), outgoing.len());
    outgoing.buffer.put_i32(0);
    protocol::begin_response::<FetchRequest>(&mut outgoing.buffer, version, correlation_id);
    let writer = FetchWriter(version);
    writer.begin(&mut outgoing.buffer, head, topics.len());
    for (topic, entries) in topics {
        match topic {
            Topic::Name(name) => writer.begin_topic(&mut outgoing.buffer, &name, entries.len()),
            Topic::Id(id) => writer.begin_topic_by_id(&mut outgoing.buffer, id, entries.len()),
        }
        for (data, records) in entries {
            let mut begin = |size| writer.begin_partition(&mut outgoing.buffer, &data, size);
            match records {
                None => begin(0),
                Some(Records::Stored(slice)) => {
                    begin(slice.len);
                    outgoing.put_file(slice)?;
                }
                Some(Records::Converted(bytes)) => {
                    begin(bytes.len());
                    outgoing.buffer.put_slice(&bytes);
                }
                Some(Records::Converting { conversion, size, piece_bytes }) => {
                    begin(size);
                    outgoing.put_conversion(conversion, size, piece_bytes);
                }
            }
            writer.end_partition(&mut outgoing.buffer, &data);
        }
        writer.end(&mut outgoing.buffer);
    }
    writer.end(&mut outgoing.buffer);
    let size = i32::try_from(outgoing.len() - before - 4)
        .map_err(|cause| CloseReason::Unencodable("Fetch", cause.into()))?;
    outgoing.buffer[start..start + 4].copy_from_slice(&size.to_be_bytes());
    Ok(())
}
