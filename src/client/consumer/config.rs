//! The consumer's settings.

use std::time::Duration;

use zurau_wire::config::Properties;

use super::Assignor;
use crate::admin::{IsolationLevel, OffsetSpec};
use crate::settings::{InvalidSetting, Settings};

#[derive(Clone, Debug)]
pub struct ConsumerConfig {
    pub group_id: Option<String>,
    /// Makes the member static: it keeps its partitions across a restart.
    pub group_instance_id: Option<String>,
    /// In order of preference.
    pub assignors: Vec<Assignor>,
    /// Told to the group's leader, whose assignor may prefer partitions with a replica there.
    pub rack: Option<String>,
    pub session_timeout: Duration,
    pub heartbeat_interval: Duration,
    pub max_poll_interval: Duration,
    /// `None` leaves committing to the caller.
    pub auto_commit_interval: Option<Duration>,
    /// Where to start without a valid offset. `None` makes that an error.
    pub auto_offset_reset: Option<OffsetSpec>,
    pub isolation: IsolationLevel,
    pub fetch_min_bytes: i32,
    pub fetch_max_bytes: i32,
    pub max_partition_fetch_bytes: i32,
    pub fetch_max_wait: Duration,
    pub check_crcs: bool,
    pub exclude_internal_topics: bool,
    pub allow_auto_create_topics: bool,
    pub metadata_max_age: Duration,
    pub retry_backoff: Duration,
    pub receive_buffer: Option<usize>,
}

impl ConsumerConfig {
    /// Takes the settings that it knows out of `properties`. The defaults are those of Java's.
    pub fn take_from(properties: &mut Properties) -> Result<Self, InvalidSetting> {
        let mut settings = Settings(properties);
        let group_id = settings.id("group.id")?;
        let auto_commit = settings.take("enable.auto.commit", group_id.is_some())?;
        let commit_interval = settings.millis("auto.commit.interval.ms", 5000)?;
        let assignors = settings.take_with("partition.assignment.strategy", |list| {
            list.split(',').map(str::parse).collect()
        })?;
        let reset = settings.take_with("auto.offset.reset", |text| match text {
            "earliest" => Ok(Some(OffsetSpec::Earliest)),
            "latest" => Ok(Some(OffsetSpec::Latest)),
            "none" => Ok(None),
            _ => Err("expected earliest, latest or none"),
        })?;
        let isolation = settings.take_with("isolation.level", |text| match text {
            "read_uncommitted" => Ok(IsolationLevel::ReadUncommitted),
            "read_committed" => Ok(IsolationLevel::ReadCommitted),
            _ => Err("expected read_uncommitted or read_committed"),
        })?;
        let config = Self {
            group_id,
            group_instance_id: settings.id("group.instance.id")?,
            assignors: assignors
                .unwrap_or_else(|| vec![Assignor::Range, Assignor::CooperativeSticky]),
            rack: settings.id("client.rack")?,
            session_timeout: settings.millis("session.timeout.ms", 10_000)?,
            heartbeat_interval: settings.millis("heartbeat.interval.ms", 3000)?,
            max_poll_interval: settings.millis("max.poll.interval.ms", 300_000)?,
            auto_commit_interval: auto_commit.then_some(commit_interval),
            auto_offset_reset: reset.unwrap_or(Some(OffsetSpec::Latest)),
            isolation: isolation.unwrap_or(IsolationLevel::ReadUncommitted),
            fetch_min_bytes: settings.count("fetch.min.bytes", 1)?,
            fetch_max_bytes: settings.count("fetch.max.bytes", 50 << 20)?,
            max_partition_fetch_bytes: settings.count("max.partition.fetch.bytes", 1 << 20)?,
            fetch_max_wait: settings.millis("fetch.max.wait.ms", 500)?,
            check_crcs: settings.take("check.crcs", true)?,
            exclude_internal_topics: settings.take("exclude.internal.topics", true)?,
            allow_auto_create_topics: settings.take("allow.auto.create.topics", true)?,
            metadata_max_age: settings.millis("metadata.max.age.ms", 300_000)?,
            retry_backoff: settings.millis("retry.backoff.ms", 100)?,
            receive_buffer: settings.buffer_size("receive.buffer.bytes")?,
        };
        if auto_commit && config.group_id.is_none() {
            return Err(InvalidSetting::Conflict("enable.auto.commit needs a group.id"));
        }
        if config.heartbeat_interval >= config.session_timeout {
            let conflict = "heartbeat.interval.ms must be less than session.timeout.ms";
            return Err(InvalidSetting::Conflict(conflict));
        }
        Ok(config)
    }

    /// Whether a member keeps its partitions during a rebalance. It may do so only if the group
    /// cannot choose an assignor that would give them to others at once.
    pub(super) fn is_cooperative(&self) -> bool {
        self.assignors.iter().all(|&assignor| assignor == Assignor::CooperativeSticky)
    }
}
