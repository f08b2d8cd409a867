//! Creating a topic because a client needs it: any topic for Metadata, and the coordinators' own.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use zurau_wire::clock;
use zurau_wire::config::{Properties, Settings, keys};
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::ErrorCode;

use super::{Failure, spread};
use crate::controller::placement::Racks;
use crate::controller::topics::{TopicEditor, TopicError};
use crate::server::Broker;

/// Clients ask many times a second for a coordinator that cannot be had.
const SHORTAGE_WARNING_INTERVAL_MS: i64 = 10_000;

/// Creates a topic that a client asked for, and gives the error to answer with meanwhile.
pub async fn auto_create(broker: &Broker, topic: &TopicName) -> ErrorCode {
    // Until a controller has spoken, this broker cannot know that the topic is missing.
    if broker.metadata.view().brokers.is_empty() {
        return ErrorCode::LeaderNotAvailable;
    }
    let settings = broker.settings.current();
    let (layout, overrides) = match InternalTopic::named(topic, &settings) {
        Some(internal) if !internal.fits(broker, topic) => {
            return ErrorCode::InvalidReplicationFactor;
        }
        Some(internal) => (
            spread(&settings, Some(internal.partitions), Some(internal.replicas.into())),
            internal.overrides,
        ),
        None => (spread(&settings, None, None), Properties::new()),
    };
    let create = async {
        let mut editor = TopicEditor::new(&broker.zookeeper, Racks::IfAllHaveOne).await?;
        editor.create(topic, layout, &overrides).await
    };
    match create.await {
        Ok(assignment) => {
            tracing::info!(
                "Created topic {topic} on first use, with {} partitions",
                assignment.len()
            );
            ErrorCode::LeaderNotAvailable
        }
        Err(TopicError::Exists(_) | TopicError::Zookeeper(_)) => ErrorCode::LeaderNotAvailable,
        Err(error) => Failure::from(error).code,
    }
}

/// How a coordinator's topic is created.
struct InternalTopic {
    partitions: i32,
    replicas: i16,
    replicas_setting: &'static str,
    overrides: Properties,
}

impl InternalTopic {
    fn named(topic: &TopicName, settings: &Settings) -> Option<Self> {
        let compacted = |segment_bytes, others: &[(&str, &str)]| {
            let segment_bytes = i32::to_string(&settings.get(segment_bytes));
            let common = [("cleanup.policy", "compact"), ("segment.bytes", &segment_bytes)];
            common.iter().chain(others).map(|&(name, value)| (name.into(), value.into())).collect()
        };
        let (partitions, replicas, overrides) = match topic.as_str() {
            TopicName::CONSUMER_OFFSETS => (
                keys::OFFSETS_TOPIC_NUM_PARTITIONS,
                keys::OFFSETS_TOPIC_REPLICATION_FACTOR,
                compacted(keys::OFFSETS_TOPIC_SEGMENT_BYTES, &[("compression.type", "producer")]),
            ),
            TopicName::TRANSACTION_STATE => {
                let min_isr = settings.get(keys::TRANSACTION_STATE_LOG_MIN_ISR).to_string();
                let strict = [
                    ("compression.type", "uncompressed"),
                    ("unclean.leader.election.enable", "false"),
                    ("min.insync.replicas", &min_isr),
                ];
                (
                    keys::TRANSACTION_STATE_LOG_NUM_PARTITIONS,
                    keys::TRANSACTION_STATE_LOG_REPLICATION_FACTOR,
                    compacted(keys::TRANSACTION_STATE_LOG_SEGMENT_BYTES, &strict),
                )
            }
            _ => return None,
        };
        let (partitions, replicas_setting) = (settings.get(partitions), replicas.name);
        Some(Self { partitions, replicas: settings.get(replicas), replicas_setting, overrides })
    }

    /// Whether enough brokers are running. Clients only hang if not, so the log has to say why.
    fn fits(&self, broker: &Broker, topic: &TopicName) -> bool {
        static NEXT_WARNING_MS: [AtomicI64; 2] = [const { AtomicI64::new(0) }; 2];
        let running = broker.metadata.view().brokers.len();
        if running >= self.replicas as usize {
            return true;
        }
        let next = &NEXT_WARNING_MS[usize::from(topic.as_str() == TopicName::CONSUMER_OFFSETS)];
        if clock::now_ms() >= next.load(Relaxed) {
            next.store(clock::now_ms() + SHORTAGE_WARNING_INTERVAL_MS, Relaxed);
            tracing::warn!(
                "Cannot create {topic}: {} is {} but {running} brokers are running; start more \
                 brokers or lower that setting",
                self.replicas_setting,
                self.replicas
            );
        }
        false
    }
}
