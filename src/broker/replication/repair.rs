//! The task that replaces this broker's damaged records by another replica's.
//!
//! It works the same for leaders and followers, and changes no role: it fetches as Kafka's
//! debugging consumer, which any replica answers. Storage finds the damage and judges the copy.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use tokio::task::block_in_place;
use zurau_client::{ClientError, Connection, ConnectionOptions, flatten};
use zurau_storage::{DamagedRange, Log, LogManager, Repair, RepairError, StorageError};
use zurau_wire::config::LiveSettings;
use zurau_wire::ids::{Address, BrokerId, Offset, TopicPartition};
use zurau_wire::protocol::{ErrorCode, InterBrokerVersion, Wire, outcome, since, text};
use zurau_wire::security::Dialer;

use super::MetadataCache;

const DEBUGGING_REPLICA: BrokerId = BrokerId(-2);
const FETCH_BYTES: i32 = 1 << 20;
/// Readers wait meanwhile, so a replica that is slower than this makes way for the next.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between attempts doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Repairer {
    pub me: BrokerId,
    pub settings: Arc<LiveSettings>,
    pub logs: Arc<LogManager>,
    pub metadata: Arc<MetadataCache>,
    pub dialer: Dialer,
}

/// Why a replica gave no copy.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Unreachable(#[from] ClientError),
    #[error("it answers {0}")]
    Refused(#[from] ErrorCode),
    #[error("it does not yet know the records to be committed")]
    Uncommitted,
    #[error("it has the records, but answers {0} for the later ones that may replace them")]
    LaterRecordsRefused(ErrorCode),
    #[error(transparent)]
    Copy(#[from] RepairError),
}

impl Failure {
    /// Whether the replica has shown that it has no sound copy.
    fn is_final(&self) -> bool {
        use ErrorCode::{CorruptMessage, KafkaStorageError, OffsetOutOfRange};
        match self {
            Self::Refused(code) => {
                matches!(code, CorruptMessage | KafkaStorageError | OffsetOutOfRange)
            }
            Self::Copy(error) => !matches!(error, RepairError::Storage(_)),
            Self::Unreachable(_) | Self::Uncommitted | Self::LaterRecordsRefused(_) => false,
        }
    }
}

impl Repairer {
    pub async fn run(self) {
        let found = self.logs.watch_damage();
        let (mut settings, mut cluster) = (self.settings.watch(), self.metadata.watch());
        let mut pause = FIRST_PAUSE;
        loop {
            let mut logs = self.logs.all();
            // A log whose check fails is closed, or its directory has been reported.
            block_in_place(|| logs.iter().for_each(|log| _ = log.check_suspects()));
            logs.retain(|log| !log.damage().is_empty());
            for log in &logs {
                for range in log.damage() {
                    self.repair(log, &range, pause == FIRST_PAUSE).await;
                }
            }
            let is_unfinished = logs.into_iter().any(|log| !log.damage().is_empty());
            pause = tokio::select! {
                () = found.notified() => FIRST_PAUSE,
                _ = settings.changed(), if is_unfinished => FIRST_PAUSE,
                _ = cluster.changed(), if is_unfinished => 2 * FIRST_PAUSE,
                () = tokio::time::sleep(pause), if is_unfinished => LONGEST_PAUSE.min(2 * pause),
            };
        }
    }

    async fn repair(&self, log: &Arc<Log>, range: &DamagedRange, explains: bool) {
        let (id, first) = (log.partition(), range.offsets.start);
        let begin = || block_in_place(|| Repair::begin(log, range));
        let explain = |what: &str, why: &dyn std::fmt::Display| {
            if explains && !range.only_epoch {
                tracing::warn!(
                    "{id}: cannot {what} the damaged records from offset {first}: {why}"
                );
            }
        };
        if range.offsets.is_empty() {
            let removed = begin().map_err(RepairError::from);
            let removed = removed.and_then(|repair| block_in_place(|| repair.finish(None)));
            return removed.unwrap_or_else(|error| explain("remove", &error));
        }
        let Some(sources) = self.sources(id) else { return };
        let mut all_answered = true;
        for (source, address) in sources {
            let Some(address) = address else {
                all_answered = false;
                continue;
            };
            let copied = match begin() {
                Ok(repair) => self.copy(repair, id, source, &address).await,
                Err(StorageError::Closed) => return,
                Err(error) => Err(RepairError::from(error).into()),
            };
            let Err(failure) = copied else { return };
            explain(&format!("take from broker {source}"), &failure);
            all_answered &= failure.is_final();
        }
        log.note_no_copy(range, all_answered);
        if !range.only_epoch && self.settings.current().discards_damage(id, first) {
            let discarded = begin().and_then(|repair| block_in_place(|| repair.discard()));
            discarded.unwrap_or_else(|error| explain("discard", &error));
        }
    }

    /// The other replicas, those in sync first, each with its address if it is online. `None`
    /// until a controller has told of the partition.
    fn sources(&self, id: &TopicPartition) -> Option<Vec<(BrokerId, Option<Address>)>> {
        let (view, settings) = (self.metadata.view(), self.settings.current());
        let partition = view.partition(&id.topic, id.partition)?;
        let others = partition.replicas.iter().copied().filter(|&replica| replica != self.me);
        let sources = others.sorted_by_key(|it| !partition.isr.contains(it)).map(|replica| {
            let address = view.address(replica, &settings.inter_broker_listener());
            (replica, address.filter(|_| !partition.offline_replicas.contains(&replica)).cloned())
        });
        Some(sources.collect())
    }

    async fn copy(
        &self,
        mut repair: Repair,
        id: &TopicPartition,
        source: BrokerId,
        address: &Address,
    ) -> Result<(), Failure> {
        let options = ConnectionOptions::new(format!("broker-{}-repair", self.me), TIMEOUT)
            .secured(self.dialer.clone())
            .between_brokers(InterBrokerVersion::of(&self.settings.current()));
        let mut connection = Connection::open(address, &options).await?;
        while let Some(wanted) = repair.wanted() {
            let has_range = repair.has_range();
            let refused = if has_range { Failure::LaterRecordsRefused } else { Failure::Refused };
            let answer = fetch(&mut connection, id, wanted.start).await?;
            outcome(answer.error_code).map_err(refused)?;
            if Offset(answer.high_watermark) < wanted.end {
                // A follower that has stopped at this very damage will never know them committed.
                let at_end = fetch(&mut connection, id, wanted.end).await?;
                return Err(match outcome(at_end.error_code) {
                    Err(code @ ErrorCode::OffsetOutOfRange) => refused(code),
                    _ => Failure::Uncommitted,
                });
            }
            block_in_place(|| repair.add(&answer.records.unwrap_or_default()))?;
        }
        Ok(block_in_place(|| repair.finish(Some(source)))?)
    }
}

async fn fetch(
    connection: &mut Connection,
    id: &TopicPartition,
    offset: Offset,
) -> Result<PartitionData, Failure> {
    let version = connection.version_of::<FetchRequest>()?.min(since::FETCH_TOPIC_IDS - 1);
    let response = connection.call_at(version, &request(id, offset)).await?;
    outcome(response.error_code)?;
    let topics = response.responses.iter().map(|it| (it.topic.as_str(), &it.partitions));
    let answer = flatten(topics, |it| (it.partition_index, it.clone())).next();
    // A Java broker leaves the partition out while it throttles.
    Ok(answer.ok_or(ErrorCode::RequestTimedOut)?.1)
}

fn request(id: &TopicPartition, offset: Offset) -> FetchRequest {
    let partition = FetchPartition::default()
        .with_partition(id.partition)
        .with_fetch_offset(offset.0)
        .with_partition_max_bytes(FETCH_BYTES);
    let topic = FetchTopic::default().with_topic(text(id.topic.as_str()).into());
    FetchRequest::default()
        .with_replica_id(DEBUGGING_REPLICA.wire())
        .with_max_bytes(FETCH_BYTES)
        .with_topics(vec![topic.with_partitions(vec![partition])])
}
