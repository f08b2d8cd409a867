//! `kafka-console-consumer.sh`: prints the records of some topics, or of one partition.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use tokio::time::{Instant, sleep_until};
use zurau_broker::coordinator::InternalRecord;
use zurau_broker::group::OffsetsRecord;
use zurau_broker::signals::StopSignals;
use zurau_broker::transaction::StateRecord;
use zurau_client::admin::OffsetSpec;
use zurau_client::cluster::{Cluster, Topics};
use zurau_client::consumer::{Consumer, ConsumerConfig, Event, Fetched, Start, Subscription};
use zurau_client::settings::simple_name;
use zurau_wire::config::properties;
use zurau_wire::ids::{Offset, TopicName};
use zurau_wire::record::{Magic, Record};

use super::clients::{ClientSettings, Pair, ToolProperties, verbatim_pair};
use super::internal_json::Json;
use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::{ignore_closed_pipe, say, say_error};
use crate::cli::topic_names::{TopicPattern, partition_count};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
#[command(after_help = "Examples:
  zurau console-consumer --bootstrap-server localhost:9092 --topic orders --from-beginning
  zurau console-consumer --bootstrap-server localhost:9092 --topic orders --group billing \\
      --property print.key=true
  zurau console-consumer --bootstrap-server localhost:9092 --topic orders --partition 0 --offset 42
  zurau console-consumer --bootstrap-server localhost:9092 --topic __consumer_offsets \\
      --from-beginning --formatter OffsetsMessageFormatter")]
pub struct Args {
    /// Brokers to ask first, with commas
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Bootstrap,
    #[arg(long, group = "source")]
    topic: Option<TopicName>,
    /// Read every topic whose whole name matches
    #[arg(long, visible_alias = "whitelist", group = "source", value_name = "REGEX")]
    include: Option<TopicPattern>,
    /// Read this partition alone, outside any group
    #[arg(long, conflicts_with = "include", value_name = "NUMBER")]
    partition: Option<i32>,
    /// Where to start in the partition: a number, earliest or latest [default: latest]
    #[arg(long, requires = "partition", conflicts_with = "from_beginning", value_parser = start)]
    offset: Option<Start>,
    /// Start at the oldest record, where the group has no offset yet
    #[arg(long)]
    from_beginning: bool,
    /// Share the partitions with this group, and resume where it stopped
    #[arg(long)]
    group: Option<String>,
    /// read_committed hides aborted and open transactions [default: read_uncommitted]
    #[arg(long, value_name = "LEVEL")]
    isolation_level: Option<String>,
    /// Exit after this many records
    #[arg(long, allow_negative_numbers = true, value_name = "COUNT")]
    max_messages: Option<i64>,
    /// Exit once no record has come for this long
    #[arg(long, allow_negative_numbers = true, value_name = "MS")]
    timeout_ms: Option<i64>,
    /// Also NoOpMessageFormatter, and for the internal topics OffsetsMessageFormatter,
    /// GroupMetadataMessageFormatter and TransactionLogMessageFormatter, which print JSON if named
    /// with the package org.apache.kafka.tools.consumer
    #[arg(long, default_value = "DefaultMessageFormatter", value_name = "CLASS")]
    formatter: String,
    /// What is printed: print.timestamp, print.partition, print.offset, print.headers, print.key
    /// and print.value (true or false); key.separator, line.separator, headers.separator,
    /// null.literal and headers.deserializer
    #[arg(long, value_parser = verbatim_pair, value_name = "NAME=VALUE")]
    property: Vec<Pair>,
    /// A file of such properties; --property beats it
    #[arg(long, value_name = "FILE")]
    formatter_config: Option<PathBuf>,
    /// How keys are printed, such as LongDeserializer [default: their bytes]
    #[arg(long, value_name = "CLASS")]
    key_deserializer: Option<String>,
    /// How values are printed, such as LongDeserializer [default: their bytes]
    #[arg(long, value_name = "CLASS")]
    value_deserializer: Option<String>,
    /// Go on after a record that the formatter cannot read
    #[arg(long)]
    skip_message_on_error: bool,
    /// A consumer setting; it beats the file's
    #[arg(long, value_parser = properties::pair, value_name = "NAME=VALUE")]
    consumer_property: Vec<Pair>,
    /// A file of consumer settings
    #[arg(long = "consumer.config", value_name = "FILE")]
    consumer_config: Option<PathBuf>,
    /// Print shutdown_complete at the end
    #[arg(long)]
    enable_systest_events: bool,
}

fn start(text: &str) -> Result<Start, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "earliest" => Ok(Start::At(OffsetSpec::Earliest)),
        "latest" => Ok(Start::At(OffsetSpec::Latest)),
        number => (number.parse().ok().and_then(Offset::known).map(Start::Offset))
            .ok_or("expected earliest, latest or a number from 0"),
    }
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut printer = Printer {
            formatter: Formatter::new(&self.formatter, self.formatter_properties()?)?,
            skips_errors: self.skip_message_on_error,
            limit: self.max_messages.and_then(|count| count.try_into().ok()).unwrap_or(u64::MAX),
            count: 0,
            text: Vec::new(),
        };
        let settings = self.settings()?;
        let reset_is_chosen = settings.0.contains_key("auto.offset.reset");
        let (cluster, mut config) =
            settings.consumer(self.bootstrap_server.clone(), "console-consumer")?;
        let awaited = self.awaited_topic(&cluster, &config).await?;
        if awaited.is_some() && !reset_is_chosen {
            // The topic does not exist yet, so all its records will be new and none should be
            // skipped.
            config.auto_offset_reset = Some(OffsetSpec::Earliest);
        }
        let mut consumer = self.consumer(cluster.clone(), config).await?;

        let mut stop = StopSignals::install()?;
        let timeout = self.timeout_ms.and_then(|ms| ms.try_into().ok()).map(Duration::from_millis);
        let printed = tokio::select! {
            printed = printer.pump(&mut consumer, timeout) => printed,
            _ = stop.received() => Ok(()),
        };
        let closed = tokio::select! {
            closed = consumer.close() => closed.context("The offsets were not committed"),
            _ = stop.received() => Ok(()),
        };
        say_error!("Processed a total of {} messages", printer.count);
        if self.enable_systest_events {
            say!("shutdown_complete");
        }
        if let Some(topic) = awaited.filter(|_| printer.count == 0) {
            partition_count(&cluster, topic).await??;
        }
        ignore_closed_pipe(printed).and(closed)
    }

    fn formatter_properties(&self) -> anyhow::Result<ToolProperties> {
        let mut properties = ClientSettings(self.property.iter().cloned().collect());
        properties
            .flag("key.deserializer", self.key_deserializer.as_ref())
            .flag("value.deserializer", self.value_deserializer.as_ref());
        ToolProperties::gather(self.formatter_config.as_deref(), properties.0)
    }

    fn settings(&self) -> anyhow::Result<ClientSettings> {
        let mut settings = ClientSettings::gather(self.consumer_config.as_deref(), &[])?;
        let paired = self.consumer_property.iter().filter(|pair| pair.0 == "group.id");
        let groups =
            self.group.iter().chain(settings.0.get("group.id")).chain(paired.map(|pair| &pair.1));
        let groups: BTreeSet<String> = groups.cloned().collect();
        ensure!(
            groups.len() <= 1,
            "The group ids {} conflict; give one",
            groups.iter().join(" and ")
        );
        ensure!(
            groups.is_empty() || self.partition.is_none(),
            "--partition reads outside any group; drop it or the group id"
        );
        settings.0.extend(self.consumer_property.iter().cloned());
        settings
            .flag("group.id", groups.first())
            .flag("isolation.level", self.isolation_level.as_ref())
            .default("allow.auto.create.topics", false);
        if groups.is_empty() && self.partition.is_none() {
            let throwaway = format!("console-consumer-{}", fastrand::u32(..100_000));
            settings.default("group.id", throwaway).default("enable.auto.commit", false);
        }
        if self.from_beginning {
            let reset = &settings.default("auto.offset.reset", "earliest").0["auto.offset.reset"];
            ensure!(
                reset == "earliest",
                "--from-beginning conflicts with auto.offset.reset={reset}"
            );
        }
        Ok(settings)
    }

    /// The topic, if it does not exist. A consumer may well be started before its producer.
    async fn awaited_topic(
        &self,
        cluster: &Cluster,
        config: &ConsumerConfig,
    ) -> anyhow::Result<Option<&TopicName>> {
        let Some(topic) = self.topic.as_ref().filter(|_| self.partition.is_none()) else {
            return Ok(None);
        };
        let Err(missing) = partition_count(cluster, topic).await? else { return Ok(None) };
        let plan = if config.allow_auto_create_topics { "Creating" } else { "Waiting for" };
        say_error!("{missing}\n{plan} '{topic}'.");
        Ok(Some(topic))
    }

    async fn consumer(&self, cluster: Cluster, config: ConsumerConfig) -> anyhow::Result<Consumer> {
        let subscription = match (self.topic.clone(), self.partition, self.include.clone()) {
            (Some(topic), Some(index), _) => {
                let count = partition_count(&cluster, &topic).await??;
                ensure!(
                    (0..count).contains(&index),
                    "Topic '{topic}' has the partitions 0 to {}",
                    count - 1
                );
                let end =
                    if self.from_beginning { OffsetSpec::Earliest } else { OffsetSpec::Latest };
                let partition = topic.partition(index);
                let mut consumer = Consumer::assign(cluster, config, vec![partition.clone()]);
                consumer.seek(&partition, self.offset.unwrap_or(Start::At(end)))?;
                return Ok(consumer);
            }
            (.., Some(pattern)) => {
                // A wrong address fails here, rather than being waited for.
                cluster.metadata(Topics::Named(&[])).await?;
                Subscription::Matching(Box::new(move |topic| pattern.matches(topic)))
            }
            (topic, ..) => Subscription::Topics(topic.into_iter().collect()),
        };
        Ok(Consumer::subscribe(cluster, config, subscription)?)
    }
}

struct Printer {
    formatter: Formatter,
    skips_errors: bool,
    limit: u64,
    count: u64,
    text: Vec<u8>,
}

impl Printer {
    async fn pump(
        &mut self,
        consumer: &mut Consumer,
        timeout: Option<Duration>,
    ) -> anyhow::Result<()> {
        let (mut last_record, mut last_complaint) = (Instant::now(), String::new());
        while self.count < self.limit {
            let deadline = last_record + timeout.unwrap_or_default();
            let event = tokio::select! {
                biased;
                event = consumer.poll() => event?,
                () = sleep_until(deadline), if timeout.is_some() => {
                    say_error!("No record came within --timeout-ms");
                    break;
                }
            };
            match event {
                Event::Records(batch) => {
                    self.print(&batch, consumer)?;
                    last_record = Instant::now();
                }
                Event::Delayed(error) if error.to_string() != last_complaint => {
                    last_complaint = error.to_string();
                    say_error!("Warning: {last_complaint}");
                }
                Event::Delayed(_) | Event::Assigned(_) | Event::Revoked(_) | Event::Lost(_) => {}
            }
        }
        Ok(())
    }

    /// Prints a batch, and seeks back to the first record that was not printed. So only records
    /// that reached standard output are ever committed.
    fn print(&mut self, batch: &Fetched, consumer: &mut Consumer) -> anyhow::Result<()> {
        let mut next = batch.first_offset();
        let formatted = self.format(batch, &mut next);
        let mut out = io::stdout().lock();
        let written = out.write_all(&self.text).and_then(|()| out.flush());
        if written.is_err() {
            next = batch.first_offset();
        }
        if written.is_err() || !matches!(formatted, Ok(true)) {
            consumer.seek(&batch.partition, Start::Offset(next))?;
        }
        written?;
        formatted.map(drop)
    }

    /// Fills `text`, moving `next` along. False if the limit came before the end of the batch.
    fn format(&mut self, batch: &Fetched, next: &mut Offset) -> anyhow::Result<bool> {
        self.text.clear();
        for record in batch.records() {
            if self.count == self.limit {
                return Ok(false);
            }
            let place = |offset| format!("Cannot print offset {offset} of {}", batch.partition);
            let (record, start) = (record.with_context(|| place(*next))?, self.text.len());
            self.count += 1;
            if let Err(error) = self.formatter.write(batch, &record, &mut self.text) {
                self.text.truncate(start);
                let error = error.context(place(record.offset));
                ensure!(self.skips_errors, "{error:#}; --skip-message-on-error goes on");
                say_error!("{error:#}");
            }
            *next = record.offset.next();
        }
        Ok(true)
    }
}

/// How the console consumer prints a record. The choices go by the names of Kafka's classes.
enum Formatter {
    Columns(Columns),
    Nothing,
    Internal { kind: InternalKind, is_json: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum InternalKind {
    Offsets,
    GroupMetadata,
    TransactionLog,
}

struct Columns {
    timestamp: bool,
    partition: bool,
    offset: bool,
    headers: Option<Deserializer>,
    key: Option<Deserializer>,
    value: Option<Deserializer>,
    separator: String,
    terminator: String,
    headers_separator: String,
    null_literal: String,
}

impl Formatter {
    fn new(class: &str, mut properties: ToolProperties) -> anyhow::Result<Self> {
        // Kafka 3.9 has two classes of each name. Those in the older packages print text.
        let is_json = class.trim().starts_with("org.apache.kafka.tools.consumer.");
        let formatter = match simple_name(class) {
            "DefaultMessageFormatter" | "LoggingMessageFormatter" => {
                Self::Columns(Columns::take_from(&mut properties)?)
            }
            "NoOpMessageFormatter" => Self::Nothing,
            "OffsetsMessageFormatter" => Self::Internal { kind: InternalKind::Offsets, is_json },
            "GroupMetadataMessageFormatter" => {
                Self::Internal { kind: InternalKind::GroupMetadata, is_json }
            }
            "TransactionLogMessageFormatter" => {
                Self::Internal { kind: InternalKind::TransactionLog, is_json }
            }
            _ => bail!(
                "The formatter {class} is unknown; use DefaultMessageFormatter, \
                 NoOpMessageFormatter, OffsetsMessageFormatter, GroupMetadataMessageFormatter or \
                 TransactionLogMessageFormatter (a name with $ in it needs single quotes)"
            ),
        };
        properties.refuse_others("--consumer-property")?;
        Ok(formatter)
    }

    /// Appends the record's text. After an error, `out` may hold a part of it.
    fn write(&self, batch: &Fetched, record: &Record, out: &mut Vec<u8>) -> anyhow::Result<()> {
        let (kind, is_json, key) = match (self, record.key) {
            (Self::Columns(columns), _) => return columns.write(batch, record, out),
            (Self::Nothing, _) | (_, None) => return Ok(()),
            (&Self::Internal { kind, is_json }, Some(key)) => (kind, is_json, key),
        };
        let line = if kind == InternalKind::TransactionLog {
            let decoded = StateRecord::decode(key, record.value)?;
            if is_json {
                Json::of_transaction(&decoded, record)?.formatted()
            } else {
                decoded.formatted()
            }
        } else {
            let decoded = OffsetsRecord::decode(key, record.value)?;
            if matches!(decoded, OffsetsRecord::Offset { .. }) != (kind == InternalKind::Offsets) {
                return Ok(());
            }
            if is_json {
                Json::of_offsets(&decoded, record, false)?.formatted()
            } else {
                decoded.formatted()
            }
        };
        Ok(writeln!(out, "{line}")?)
    }
}

impl Columns {
    fn take_from(properties: &mut ToolProperties) -> anyhow::Result<Self> {
        let mut column = |switch, default, deserializer| {
            let deserializer = properties.take(deserializer)?.unwrap_or_default();
            anyhow::Ok(properties.flag(switch, default)?.then_some(deserializer))
        };
        Ok(Self {
            headers: column("print.headers", false, "headers.deserializer")?,
            key: column("print.key", false, "key.deserializer")?,
            value: column("print.value", true, "value.deserializer")?,
            timestamp: properties.flag("print.timestamp", false)?,
            partition: properties.flag("print.partition", false)?,
            offset: properties.flag("print.offset", false)?,
            separator: properties.text("key.separator", "\t")?,
            terminator: properties.text("line.separator", "\n")?,
            headers_separator: properties.text("headers.separator", ",")?,
            null_literal: properties.text("null.literal", "null")?,
        })
    }

    fn write(&self, batch: &Fetched, record: &Record, out: &mut Vec<u8>) -> anyhow::Result<()> {
        let mut has_columns = false;
        let mut begin_column = |out: &mut Vec<u8>| {
            if std::mem::replace(&mut has_columns, true) {
                out.extend_from_slice(self.separator.as_bytes());
            }
        };
        if self.timestamp {
            begin_column(out);
            match batch.header().magic {
                Magic::V0 => write!(out, "NO_TIMESTAMP")?,
                _ => write!(out, "{:?}:{}", batch.header().timestamp_type, record.timestamp)?,
            }
        }
        if self.partition {
            begin_column(out);
            write!(out, "Partition:{}", batch.partition.partition)?;
        }
        if self.offset {
            begin_column(out);
            write!(out, "Offset:{}", record.offset)?;
        }
        if let Some(deserializer) = self.headers {
            begin_column(out);
            self.write_headers(deserializer, record, out)?;
        }
        if let Some(deserializer) = self.key {
            begin_column(out);
            self.write_field("key", deserializer, record.key, out)?;
        }
        if let Some(deserializer) = self.value {
            begin_column(out);
            self.write_field("value", deserializer, record.value, out)?;
        }
        if has_columns {
            out.extend_from_slice(self.terminator.as_bytes());
        }
        Ok(())
    }

    fn write_headers(
        &self,
        deserializer: Deserializer,
        record: &Record,
        out: &mut Vec<u8>,
    ) -> anyhow::Result<()> {
        if record.headers.iter().next().is_none() {
            write!(out, "NO_HEADERS")?;
        }
        for (index, header) in record.headers.iter().enumerate() {
            let separator = if index == 0 { "" } else { &self.headers_separator };
            write!(out, "{separator}{}:", String::from_utf8_lossy(header.key))?;
            self.write_field("header", deserializer, header.value, out)?;
        }
        Ok(())
    }

    fn write_field(
        &self,
        what: &str,
        deserializer: Deserializer,
        bytes: Option<&[u8]>,
        out: &mut Vec<u8>,
    ) -> anyhow::Result<()> {
        let Some(bytes) = bytes else { return Ok(out.write_all(self.null_literal.as_bytes())?) };
        let written = deserializer.write(bytes, out);
        written.with_context(|| format!("its {what} does not fit the deserializer"))
    }
}

#[derive(Clone, Copy, Default)]
enum Deserializer {
    #[default]
    Raw,
    Text,
    Escaped,
    Boolean,
    Short,
    Integer,
    Long,
    Float,
    Double,
}

impl FromStr for Deserializer {
    type Err = &'static str;

    fn from_str(class: &str) -> Result<Self, Self::Err> {
        Ok(match simple_name(class).trim_end_matches("Deserializer") {
            "ByteArray" => Self::Raw,
            "String" | "UUID" => Self::Text,
            "Bytes" => Self::Escaped,
            "Boolean" => Self::Boolean,
            "Short" => Self::Short,
            "Integer" => Self::Integer,
            "Long" => Self::Long,
            "Float" => Self::Float,
            "Double" => Self::Double,
            _ => {
                return Err("expected the deserializer for ByteArray, Bytes, String, UUID, \
                            Boolean, Short, Integer, Long, Float or Double");
            }
        })
    }
}

impl Deserializer {
    fn write(self, bytes: &[u8], out: &mut Vec<u8>) -> anyhow::Result<()> {
        Ok(match self {
            Self::Raw => out.write_all(bytes),
            Self::Text => out.write_all(String::from_utf8_lossy(bytes).as_bytes()),
            Self::Escaped => bytes.iter().try_for_each(|&byte| match byte {
                b' '..=b'~' if byte != b'\\' => out.write_all(&[byte]),
                _ => write!(out, "\\x{byte:02X}"),
            }),
            Self::Boolean => match exactly::<1>(bytes)? {
                [byte @ (0 | 1)] => write!(out, "{}", byte == 1),
                [byte] => bail!("its byte is {byte}, not 0 or 1"),
            },
            Self::Short => write!(out, "{}", i16::from_be_bytes(exactly(bytes)?)),
            Self::Integer => write!(out, "{}", i32::from_be_bytes(exactly(bytes)?)),
            Self::Long => write!(out, "{}", i64::from_be_bytes(exactly(bytes)?)),
            Self::Float => write!(out, "{:?}", f32::from_be_bytes(exactly(bytes)?)),
            Self::Double => write!(out, "{:?}", f64::from_be_bytes(exactly(bytes)?)),
        }?)
    }
}

pub(super) fn exactly<const SIZE: usize>(bytes: &[u8]) -> anyhow::Result<[u8; SIZE]> {
    bytes.try_into().ok().with_context(|| format!("it has {} bytes, not {SIZE}", bytes.len()))
}
