//! `kafka-console-producer.sh`: each line of standard input becomes a record.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use regex::bytes::Regex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use zurau_broker::signals::StopSignals;
use zurau_client::producer::{Delivery, Producer, ProducerError, ProducerRecord};
use zurau_wire::config::properties;
use zurau_wire::ids::TopicName;
use zurau_wire::record::{Compression, Header, Outcome};

use super::clients::{ClientSettings, Pair, ToolProperties, verbatim_pair};
use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::say_error;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  zurau console-producer --bootstrap-server localhost:9092 --topic orders
  zurau console-producer --bootstrap-server localhost:9092 --topic orders \\
      --property parse.key=true --property key.separator=: < orders.txt
  zurau console-producer --bootstrap-server localhost:9092 --topic orders \\
      --producer-property transactional.id=import < orders.txt    # all lines or none")]
pub struct Args {
    /// Brokers to ask first, with commas
    #[arg(long, visible_alias = "broker-list", value_name = "HOST:PORT")]
    bootstrap_server: Bootstrap,
    #[arg(long)]
    topic: TopicName,
    /// How lines are read: parse.key, parse.headers and ignore.error (true or false);
    /// key.separator (a tab), headers.delimiter (a tab), headers.separator (,),
    /// headers.key.separator (:) and null.marker
    #[arg(long, value_parser = verbatim_pair, value_name = "NAME=VALUE")]
    property: Vec<Pair>,
    /// A file of such properties; --property beats it
    #[arg(long, value_name = "FILE")]
    reader_config: Option<PathBuf>,
    /// A producer setting; it beats the file's
    #[arg(long, value_parser = properties::pair, value_name = "NAME=VALUE")]
    producer_property: Vec<Pair>,
    /// A file of producer settings
    #[arg(long = "producer.config", value_name = "FILE")]
    producer_config: Option<PathBuf>,
    /// Wait for each record to be acknowledged before reading the next
    #[arg(long)]
    sync: bool,
    /// none, gzip (if none is named), snappy, lz4 or zstd
    #[arg(long, num_args = 0..=1, default_missing_value = "gzip", value_name = "CODEC")]
    compression_codec: Option<Compression>,
    /// acks: 0, 1 or all [default: all]
    #[arg(long, allow_negative_numbers = true, value_name = "ACKS")]
    request_required_acks: Option<String>,
    /// linger.ms: how long a record waits for others [default: 1000]
    #[arg(long, value_name = "MS")]
    timeout: Option<u64>,
    /// retries [default: until delivery.timeout.ms]
    #[arg(long, value_name = "COUNT")]
    message_send_max_retries: Option<u32>,
    /// retry.backoff.ms [default: 100]
    #[arg(long, value_name = "MS")]
    retry_backoff_ms: Option<u64>,
    /// request.timeout.ms [default: 30000]
    #[arg(long, value_name = "MS")]
    request_timeout_ms: Option<u32>,
    /// metadata.max.age.ms [default: 300000]
    #[arg(long, value_name = "MS")]
    metadata_expiry_ms: Option<u64>,
    /// max.block.ms: how long to wait for the topic, or for room in the buffer [default: 60000]
    #[arg(long, value_name = "MS")]
    max_block_ms: Option<u64>,
    /// buffer.memory [default: 33554432]
    #[arg(long, value_name = "BYTES")]
    max_memory_bytes: Option<u64>,
    /// batch.size [default: 16384]
    #[arg(long, value_name = "BYTES")]
    max_partition_memory_bytes: Option<u32>,
    /// batch.size too; --max-partition-memory-bytes beats it
    #[arg(long, value_name = "BYTES")]
    batch_size: Option<u32>,
    /// send.buffer.bytes [default: the kernel's choice]
    #[arg(long, value_name = "BYTES")]
    socket_buffer_size: Option<u32>,
    /// Only Kafka's own reader of lines exists
    #[arg(long = "line-reader", value_name = "CLASS")]
    #[arg(value_parser = ["kafka.tools.ConsoleProducer$LineMessageReader"])]
    _line_reader: Option<String>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let settings = self.settings()?;
        let idempotence_is_chosen = settings.0.contains_key("enable.idempotence");
        let (cluster, mut config) =
            settings.producer(Some(self.bootstrap_server), "console-producer")?;
        if !idempotence_is_chosen {
            config.prefer_idempotence();
        }
        let format =
            LineFormat::new(ToolProperties::gather(self.reader_config.as_deref(), self.property)?)?;
        let lines = Lines::new(config.max_request_size);
        let transactional = config.transactional_id.is_some();
        let mut producer = Producer::connect(cluster, config).await?;
        if transactional {
            producer.begin_transaction()?;
        }

        let mut stop = StopSignals::install()?;
        let mut sent = Sent::default();
        let pump = sent.pump(lines, &format, &producer, &self.topic, self.sync);
        let mut shortage = Box::pin(warn_of_too_few_replicas(&producer));
        let read = tokio::select! {
            read = pump => read.map(|()| Outcome::Commit),
            _ = stop.received() => Ok(Outcome::Abort),
            never = &mut shortage => match never {},
        };
        tokio::select! {
            () = producer.flush() => {}
            _ = stop.received() => bail!("Interrupted before every line was acknowledged"),
            never = shortage => match never {},
        }
        let finish = async {
            sent.collect_deliveries();
            let complete = matches!(read, Ok(Outcome::Commit)) && sent.failed == 0;
            if transactional {
                let outcome = if complete { Outcome::Commit } else { Outcome::Abort };
                let ended = producer.end_transaction(outcome).await;
                // Left open, it would hold up read_committed consumers until it times out.
                if let Err(ProducerError::MustAbort(_)) = ended {
                    producer.end_transaction(Outcome::Abort).await?;
                }
                ended?;
            }
            read?;
            ensure!(sent.failed == 0, "{} of the lines could not be sent", sent.failed);
            ensure!(complete || !transactional, "Interrupted; the transaction was aborted");
            // At a terminal, Ctrl-C is the usual way to end the input.
            let was_typed = io::stdin().is_terminal() && !sent.holds_line;
            ensure!(
                complete || was_typed,
                "Interrupted before the end of the input; {} of its lines were sent",
                sent.delivered
            );
            Ok(())
        };
        tokio::select! {
            finished = finish => finished,
            _ = stop.received() => bail!("Interrupted before the transaction had ended"),
        }
    }

    fn settings(&self) -> anyhow::Result<ClientSettings> {
        let mut settings =
            ClientSettings::gather(self.producer_config.as_deref(), &self.producer_property)?;
        settings
            .flag("compression.type", self.compression_codec.map(Compression::name))
            .flag("acks", self.request_required_acks.as_ref())
            .flag("linger.ms", self.timeout)
            .flag("retries", self.message_send_max_retries)
            .flag("retry.backoff.ms", self.retry_backoff_ms)
            .flag("request.timeout.ms", self.request_timeout_ms)
            .flag("metadata.max.age.ms", self.metadata_expiry_ms)
            .flag("max.block.ms", self.max_block_ms)
            .flag("buffer.memory", self.max_memory_bytes)
            .flag("batch.size", self.max_partition_memory_bytes.or(self.batch_size))
            .flag("send.buffer.bytes", self.socket_buffer_size)
            .default("acks", "all")
            .default("linger.ms", 1000);
        Ok(settings)
    }
}

/// Says once why lines are held up, which would otherwise show only after `delivery.timeout.ms`.
async fn warn_of_too_few_replicas(producer: &Producer) -> Infallible {
    say_error!("Warning: still trying. {}", producer.not_enough_replicas().await);
    std::future::pending().await
}

/// The records on their way, each with the number of its line.
#[derive(Default)]
struct Sent {
    pending: VecDeque<(u64, Delivery)>,
    delivered: u64,
    failed: u64,
    /// Whether a line has been read that the producer has not taken yet.
    holds_line: bool,
}

impl Sent {
    async fn pump(
        &mut self,
        mut lines: Lines,
        format: &LineFormat,
        producer: &Producer,
        topic: &TopicName,
        sync: bool,
    ) -> anyhow::Result<()> {
        loop {
            lines.prompt();
            // A failure is reported when it happens, also while nobody types.
            let more = loop {
                self.collect_deliveries();
                let oldest = async { Some(self.pending.front()?.1.wait().await) };
                tokio::select! {
                    biased;
                    more = lines.read() => break more?,
                    Some(_) = oldest => {}
                }
            };
            if !more {
                return Ok(());
            }
            let number = lines.number;
            let Fields { headers, key, value } = format.split(lines.current(), number)?;
            let record =
                ProducerRecord { key, value, headers: &headers, ..ProducerRecord::new(topic, b"") };
            self.holds_line = true;
            let delivery = producer.send(record).await;
            self.holds_line = false;
            let delivery = delivery.with_context(|| format!("Line {number} was not sent"))?;
            self.pending.push_back((number, delivery));
            if sync {
                producer.flush().await;
                self.collect_deliveries();
                ensure!(self.failed == 0, "Because of --sync, no line after it was read");
            }
        }
    }

    fn collect_deliveries(&mut self) {
        while let Some((line, delivery)) = self.pending.front()
            && let Some(outcome) = delivery.outcome()
        {
            match outcome {
                Ok(_) => self.delivered += 1,
                Err(error) => {
                    say_error!("Line {line} was not sent: {error}");
                    self.failed += 1;
                }
            }
            self.pending.pop_front();
        }
    }
}

/// By default a whole line is `name:value,name:value<TAB>key<TAB>value`.
struct LineFormat {
    /// What ends the headers, if lines begin with them.
    headers_delimiter: Option<String>,
    /// What stands between two headers. As in Kafka, it is a regular expression.
    headers_separator: Regex,
    headers_key_separator: String,
    /// What ends the key, if lines have one.
    key_separator: Option<String>,
    null_marker: Option<String>,
    /// Whether a part whose separator is missing is left out, rather than being an error.
    ignores_errors: bool,
}

struct Fields<'a> {
    headers: Vec<Header<'a>>,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
}

impl LineFormat {
    fn new(mut properties: ToolProperties) -> anyhow::Result<Self> {
        let mut separator = |name, default| {
            let text = properties.text(name, default)?;
            ensure!(!text.is_empty(), "{name} is empty");
            Ok(text)
        };
        let key_separator = separator("key.separator", "\t")?;
        let delimiter = separator("headers.delimiter", "\t")?;
        let between = separator("headers.separator", ",")?;
        let within = separator("headers.key.separator", ":")?;
        ensure!(
            [&delimiter, &between, &within].into_iter().all_unique(),
            "headers.delimiter, headers.separator and headers.key.separator must all differ"
        );
        let null_marker: Option<String> = properties.take("null.marker")?;
        let separators = [&key_separator, &delimiter, &between, &within];
        ensure!(
            null_marker.as_ref().is_none_or(|marker| !separators.contains(&marker)),
            "null.marker must differ from every separator"
        );
        let headers_separator = Regex::new(&between).ok().filter(|regex| !regex.is_match(b""));
        let format = Self {
            headers_delimiter: properties.flag("parse.headers", false)?.then_some(delimiter),
            headers_separator: headers_separator.with_context(|| {
                let escaped = regex::escape(&between);
                format!("headers.separator is a regular expression; write {between} as {escaped}")
            })?,
            headers_key_separator: within,
            key_separator: properties.flag("parse.key", false)?.then_some(key_separator),
            null_marker,
            ignores_errors: properties.flag("ignore.error", false)?,
        };
        properties.refuse_others("--producer-property")?;
        Ok(format)
    }

    fn split<'a>(&self, line: &'a [u8], number: u64) -> anyhow::Result<Fields<'a>> {
        let tolerate_missing = |what: &str| {
            ensure!(
                self.ignores_errors,
                "No {what} found on line {number}: {}",
                String::from_utf8_lossy(line)
            );
            Ok(())
        };
        let mut rest = line;
        let mut take_until = |separator: &Option<String>, what| {
            let Some(separator) = separator else { return Ok(None) };
            let Some((field, after)) = split_once(rest, separator) else {
                return tolerate_missing(what).map(|()| None);
            };
            rest = after;
            Ok(self.unless_null(field))
        };
        let list = take_until(&self.headers_delimiter, "headers delimiter")?;
        let key = take_until(&self.key_separator, "key")?;

        let mut headers = Vec::new();
        let pairs = list.into_iter().flat_map(|list| self.headers_separator.split(list));
        for pair in pairs.filter(|pair| !pair.is_empty()) {
            let (name, value) = match split_once(pair, &self.headers_key_separator) {
                Some((name, value)) => (name, self.unless_null(value)),
                None => tolerate_missing("header key separator").map(|()| (pair, None))?,
            };
            let name = self.unless_null(name).with_context(|| {
                format!("A header's key cannot be null, as it is on line {number}")
            })?;
            headers.push(Header { key: name, value });
        }
        Ok(Fields { headers, key, value: self.unless_null(rest) })
    }

    fn unless_null<'a>(&self, field: &'a [u8]) -> Option<&'a [u8]> {
        self.null_marker.as_ref().is_none_or(|marker| marker.as_bytes() != field).then_some(field)
    }
}

fn split_once<'a>(text: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let at = text.windows(separator.len()).position(|window| window == separator.as_bytes())?;
    Some((&text[..at], &text[at + separator.len()..]))
}

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

struct Lines {
    input: BufReader<tokio::io::Stdin>,
    prompts: io::BufWriter<io::Stdout>,
    line: Vec<u8>,
    number: u64,
    longest: usize,
}

impl Lines {
    fn new(longest: usize) -> Self {
        let input = BufReader::with_capacity(256 << 10, tokio::io::stdin());
        let prompts = io::BufWriter::new(io::stdout());
        Self { input, prompts, line: Vec::new(), number: 0, longest }
    }

    /// Prints the prompt and begins the next line. A closed standard output does not stop the
    /// input.
    fn prompt(&mut self) {
        self.line.clear();
        self.number += 1;
        let _ = self.prompts.write_all(b">");
        if self.input.buffer().is_empty() {
            let _ = self.prompts.flush();
        }
    }

    /// False at the end of the input. Cancel-safe.
    async fn read(&mut self) -> anyhow::Result<bool> {
        let Self { input, line, number, longest, .. } = self;
        let room = (*longest + 1).saturating_sub(line.len());
        input.take(room as u64).read_until(b'\n', line).await.context("Cannot read the input")?;
        ensure!(
            line.len() <= *longest,
            "Line {number} is longer than max.request.size ({longest})"
        );
        Ok(!line.is_empty())
    }

    /// The line that was read last, without its line end.
    fn current(&self) -> &[u8] {
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        line.strip_prefix(BYTE_ORDER_MARK).filter(|_| self.number == 1).unwrap_or(line)
    }
}
