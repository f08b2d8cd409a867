//! A Fetch request, as a follower makes it and a leader serves it.

use std::time::Duration;

use zurau_storage::UpTo;
use zurau_wire::ids::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, TopicId, TopicPartition};
use zurau_wire::protocol::ErrorCode;

/// The newest epoch that a log holds at or below the one asked for, and where it ends there.
pub type EpochEnd = (LeaderEpoch, Offset);

pub struct Fetch {
    pub reader: Reader,
    /// The registration of the follower's broker, if the request's version tells it.
    pub broker_epoch: Option<BrokerEpoch>,
    pub session: SessionRequest,
    /// Whether topics are named by id. Every position then has one. A session keeps to one way.
    pub uses_topic_ids: bool,
    /// Every partition, or in an incremental fetch those whose position has changed.
    pub partitions: Vec<(TopicPartition, FetchPosition)>,
    pub forgotten: Vec<TopicPartition>,
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub max_wait: Duration,
}

/// Who asks, which decides what may be seen and on which replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reader {
    Follower(BrokerId),
    Consumer {
        read_committed: bool,
        /// Present if the consumer understands being sent to a follower, and so may read from one.
        rack: Option<String>,
    },
    /// A tool that looks at whichever replica this broker has: Kafka's debugging consumer.
    Inspector,
}

impl Reader {
    pub fn sees(&self) -> UpTo {
        match self {
            Self::Consumer { read_committed: true, .. } => UpTo::LastStable,
            Self::Consumer { .. } => UpTo::HighWatermark,
            Self::Follower(_) | Self::Inspector => UpTo::LogEnd,
        }
    }
}

/// Where a reader stands in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchPosition {
    /// The topic that the reader means, if it says so. A name may pass to a later topic.
    pub topic_id: Option<TopicId>,
    pub epoch: Option<LeaderEpoch>,
    pub offset: Offset,
    /// The leader epoch of the record before `offset`, if the reader wants that checked.
    pub last_fetched_epoch: Option<LeaderEpoch>,
    /// A follower's own log start offset.
    pub log_start: Offset,
    pub max_bytes: usize,
}

impl FetchPosition {
    /// Where the reader's records part from a log's, if they do. `end_of` looks an epoch up there.
    pub fn divergence(
        &self,
        log_start: impl FnOnce() -> Offset,
        end_of: impl FnOnce(LeaderEpoch) -> Option<EpochEnd>,
    ) -> Result<Option<EpochEnd>, ErrorCode> {
        let Some(theirs) = self.last_fetched_epoch else { return Ok(None) };
        let found = end_of(theirs).filter(|_| self.offset >= log_start());
        let (ours, end) = found.ok_or(ErrorCode::OffsetOutOfRange)?;
        Ok((ours < theirs || end < self.offset).then_some((ours, end)))
    }
}

/// The session fields of a Fetch request.
#[derive(Clone, Copy, Debug)]
pub struct SessionRequest {
    pub id: i32,
    pub epoch: i32,
}

impl SessionRequest {
    pub const NO_ID: i32 = 0;
    /// Closes the named session, if any, and asks for a new one.
    pub const OPEN: i32 = 0;
    /// Closes the named session, if any, and fetches without one.
    pub const CLOSE: i32 = -1;

    pub fn is_incremental(self) -> bool {
        !matches!(self.epoch, Self::OPEN | Self::CLOSE)
    }

    pub fn next_epoch(self) -> i32 {
        self.epoch.checked_add(1).unwrap_or(1)
    }
}
