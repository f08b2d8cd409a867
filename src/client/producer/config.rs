//! The producer's settings.

use std::num::NonZeroUsize;
use std::time::Duration;

use zurau_wire::config::Properties;
use zurau_wire::record::Compression;

use super::partitioner::{self, DefaultPartitioner, Partitioner, UniformSticky};
use crate::settings::{InvalidSetting, Settings};

/// A broker detects duplicates among only this many of a producer's latest batches.
const IDEMPOTENT_WINDOW: usize = 5;

/// Which replicas must have a batch before it is acknowledged. The numbers are the protocol's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    None = 0,
    Leader = 1,
    All = -1,
}

pub struct ProducerConfig {
    pub acks: Acks,
    pub retries: i32,
    pub retry_backoff: Duration,
    /// Counted before compression.
    pub batch_size: usize,
    pub linger: Duration,
    pub compression: Compression,
    pub buffer_memory: usize,
    pub max_request_size: usize,
    pub max_in_flight: usize,
    pub max_block: Duration,
    pub delivery_timeout: Duration,
    pub metadata_max_age: Duration,
    pub send_buffer: Option<usize>,
    pub idempotent: bool,
    /// Whether to go on without idempotence where the cluster or a topic does not allow it.
    pub idempotence_is_optional: bool,
    pub transactional_id: Option<String>,
    pub transaction_timeout_ms: i32,
    pub partitioner: Box<dyn Partitioner>,
}

impl ProducerConfig {
    /// Takes the settings that it knows out of `properties`. The defaults are those of Java's.
    pub fn take_from(properties: &mut Properties) -> Result<Self, InvalidSetting> {
        let mut settings = Settings(properties);
        let transactional_id = settings.id("transactional.id")?;
        let idempotent = settings.take("enable.idempotence", transactional_id.is_some())?;
        let acks = settings.take_with("acks", |text| match text {
            "0" => Ok(Acks::None),
            "1" => Ok(Acks::Leader),
            "all" | "-1" => Ok(Acks::All),
            _ => Err("expected 0, 1 or all"),
        })?;
        let max_in_flight = settings
            .take_with("max.in.flight.requests.per.connection", str::parse::<NonZeroUsize>)?;
        let partitioner = settings.take_with("partitioner.class", partitioner::named)?;
        let default_partitioner: Box<dyn Partitioner> =
            match settings.take("partitioner.ignore.keys", false)? {
                true => Box::new(UniformSticky),
                false => Box::new(DefaultPartitioner),
            };
        let config = Self {
            acks: acks.unwrap_or(if idempotent { Acks::All } else { Acks::Leader }),
            retries: settings.count("retries", i32::MAX)?,
            retry_backoff: settings.millis("retry.backoff.ms", 100)?,
            batch_size: settings.take("batch.size", 16 << 10)?,
            linger: settings.millis("linger.ms", 0)?,
            compression: settings.take("compression.type", Compression::None)?,
            buffer_memory: settings.take("buffer.memory", 32 << 20)?,
            max_request_size: settings.count("max.request.size", 1 << 20)? as usize,
            max_in_flight: max_in_flight.map_or(IDEMPOTENT_WINDOW, usize::from),
            max_block: settings.millis("max.block.ms", 60_000)?,
            delivery_timeout: settings.millis("delivery.timeout.ms", 120_000)?,
            metadata_max_age: settings.millis("metadata.max.age.ms", 300_000)?,
            send_buffer: settings.buffer_size("send.buffer.bytes")?,
            idempotent,
            idempotence_is_optional: false,
            transactional_id,
            transaction_timeout_ms: settings.count("transaction.timeout.ms", 60_000)?,
            partitioner: partitioner.unwrap_or(default_partitioner),
        };
        config.conflict().map_or(Ok(config), |conflict| Err(InvalidSetting::Conflict(conflict)))
    }

    /// Turns idempotence on as far as the other settings, the user's ACLs and each topic's message
    /// format allow it.
    pub fn prefer_idempotence(&mut self) {
        if !self.idempotent {
            self.idempotent = true;
            self.idempotent = self.conflict().is_none();
            self.idempotence_is_optional = true;
        }
    }

    fn conflict(&self) -> Option<&'static str> {
        match self.idempotent {
            _ if self.delivery_timeout <= self.linger => {
                Some("delivery.timeout.ms must be longer than linger.ms")
            }
            false if self.transactional_id.is_some() => {
                Some("transactional.id needs enable.idempotence=true")
            }
            true if self.acks != Acks::All => Some("idempotence needs acks=all"),
            true if self.retries == 0 => Some("idempotence needs retries above 0"),
            true if self.max_in_flight > IDEMPOTENT_WINDOW => {
                Some("idempotence allows max.in.flight.requests.per.connection up to 5")
            }
            _ => None,
        }
    }
}
