//! `kafka-producer-perf-test.sh`: throughput, and the latency from `send` to acknowledgement.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use hdrhistogram::Histogram;
use regex::Regex;
use tokio::time::{Instant, sleep_until};
use zurau_client::producer::{Delivery, Producer, ProducerMetrics, ProducerRecord};
use zurau_wire::config::properties;
use zurau_wire::ids::TopicName;
use zurau_wire::record::Outcome;

use super::clients::{ClientSettings, Pair, print_metrics};
use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::say;

const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// In records a second. The wait for a much slower record would not fit a `Duration`.
const LEAST_THROUGHPUT: f64 = 1e-9;
pub(super) const MEGABYTE: f64 = (1 << 20) as f64;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("payload").required(true))]
#[command(after_help = "Example:
  zurau producer-perf-test --topic perf --num-records 1000000 --record-size 100 --throughput -1 \\
      --producer-props bootstrap.servers=localhost:9092 acks=all")]
pub struct Args {
    #[arg(long)]
    topic: TopicName,
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..), value_name = "COUNT")]
    num_records: u64,
    /// Send random capital letters, this many in each record
    #[arg(long, group = "payload", value_name = "BYTES")]
    record_size: Option<usize>,
    /// Send entries of this UTF-8 file, chosen at random
    #[arg(long, group = "payload", value_name = "FILE")]
    payload_file: Option<PathBuf>,
    /// Send the numbers from 0 on, as text
    #[arg(long, group = "payload")]
    payload_monotonic: bool,
    /// What separates the file's entries
    #[arg(long, default_value = r"\r?\n", value_name = "REGEX")]
    payload_delimiter: Regex,
    /// Records a second, or -1 for as many as possible
    #[arg(long, allow_negative_numbers = true, value_name = "RATE")]
    throughput: f64,
    /// Producer settings, bootstrap.servers among them; they beat the file's
    #[arg(long, num_args = 1.., value_parser = properties::pair, value_name = "NAME=VALUE")]
    producer_props: Vec<Pair>,
    /// A file of producer settings
    #[arg(long = "producer.config", value_name = "FILE")]
    producer_config: Option<PathBuf>,
    /// Brokers to ask first, in place of bootstrap.servers
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<Bootstrap>,
    /// Write in transactions, committing each after this long
    #[arg(long, default_value_t = 0, value_name = "MS")]
    transaction_duration_ms: u64,
    #[arg(
        long,
        default_value = "performance-producer-default-transactional-id",
        value_name = "ID"
    )]
    transactional_id: String,
    /// Print the producer's counters at the end
    #[arg(long)]
    print_metrics: bool,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(
            self.throughput < 0.0 || self.throughput >= LEAST_THROUGHPUT,
            "--throughput {} would send nothing; -1 means no limit",
            self.throughput
        );
        let mut settings =
            ClientSettings::gather(self.producer_config.as_deref(), &self.producer_props)?;
        let transactional = self.transaction_duration_ms > 0;
        settings.flag("transactional.id", transactional.then_some(&self.transactional_id));
        let (cluster, config) = settings.producer(self.bootstrap_server.clone(), "producer-1")?;
        ensure!(
            transactional || config.transactional_id.is_none(),
            "A transactional.id needs --transaction-duration-ms"
        );
        let payloads = match (&self.payload_file, self.record_size.unwrap_or(0)) {
            (Some(path), _) => read_payloads(path, &self.payload_delimiter)?,
            (None, size) => {
                let limit = config.max_request_size;
                ensure!(size <= limit, "--record-size is above max.request.size ({limit})");
                vec![std::iter::repeat_with(|| fastrand::u8(b'A'..=b'Z')).take(size).collect()]
            }
        };
        let mut producer = Producer::connect(cluster.clone(), config).await?;
        let mut meter = Meter::new();
        self.send_all(&mut producer, &payloads, &mut meter).await?;
        meter.collect_deliveries()?;
        meter.print_total()?;

        if self.print_metrics {
            let ProducerMetrics { requests, batches, records, retried_records } =
                producer.metrics();
            let metrics = [
                ("producer-metrics:batch-total", batches),
                ("producer-metrics:record-retry-total", retried_records),
                ("producer-metrics:record-send-total", records),
                ("producer-metrics:request-total", requests),
            ];
            print_metrics(&cluster, &metrics)?;
        }
        Ok(())
    }

    async fn send_all(
        &self,
        producer: &mut Producer,
        payloads: &[Vec<u8>],
        meter: &mut Meter,
    ) -> anyhow::Result<()> {
        let transaction_length = Duration::from_millis(self.transaction_duration_ms);
        let (mut transaction_start, mut random) = (None, fastrand::Rng::new());
        for index in 1..=self.num_records {
            let now = Instant::now();
            if !transaction_length.is_zero() && transaction_start.is_none() {
                producer.begin_transaction()?;
                transaction_start = Some(now);
            }
            let number = self.payload_monotonic.then(|| (index - 1).to_string().into_bytes());
            let payload = number.as_ref().unwrap_or(&payloads[random.usize(..payloads.len())]);
            let delivery = producer.send(ProducerRecord::new(&self.topic, payload)).await?;
            meter.pending.push_back((now, payload.len(), delivery));
            meter.collect_deliveries()?;
            let is_last = index == self.num_records;
            if transaction_start
                .take_if(|start| is_last || now - *start >= transaction_length)
                .is_some()
            {
                producer.end_transaction(Outcome::Commit).await?;
            }
            if self.throughput > 0.0 && !is_last {
                let due =
                    meter.total.start + Duration::from_secs_f64(index as f64 / self.throughput);
                if due > now {
                    sleep_until(due).await;
                }
            }
        }
        producer.flush().await;
        Ok(())
    }
}

fn read_payloads(path: &Path, delimiter: &Regex) -> anyhow::Result<Vec<Vec<u8>>> {
    say!("Reading payloads from: {}", std::path::absolute(path)?.display());
    let text =
        std::fs::read_to_string(path).with_context(|| format!("Cannot read {}", path.display()))?;
    let entries =
        delimiter.split(text.trim_start_matches('\u{feff}')).filter(|entry| !entry.is_empty());
    let payloads: Vec<Vec<u8>> = entries.map(Vec::from).collect();
    ensure!(!payloads.is_empty(), "{} holds no payload", path.display());
    say!("Number of messages read: {}", payloads.len());
    Ok(payloads)
}

struct Meter {
    /// When each unacknowledged record was sent, and its size.
    pending: VecDeque<(Instant, usize, Delivery)>,
    total: Tally,
    window: Tally,
    microseconds: Histogram<u64>,
}

/// What was acknowledged since `start`.
struct Tally {
    start: Instant,
    records: u64,
    bytes: usize,
    latency_sum: Duration,
    latency_max: Duration,
}

impl Tally {
    fn since(start: Instant) -> Self {
        let (records, bytes, latency_sum, latency_max) = Default::default();
        Self { start, records, bytes, latency_sum, latency_max }
    }

    /// Records and megabytes a second, and the mean and longest latency in milliseconds.
    fn figures(&self, end: Instant) -> [f64; 4] {
        let (seconds, records) = ((end - self.start).as_secs_f64(), self.records as f64);
        [
            records / seconds,
            self.bytes as f64 / MEGABYTE / seconds,
            self.latency_sum.as_secs_f64() * 1000.0 / records,
            self.latency_max.as_secs_f64() * 1000.0,
        ]
    }
}

impl Meter {
    fn new() -> Self {
        let now = Instant::now();
        let microseconds = Histogram::new(3).expect("three digits are within its range");
        Self {
            pending: VecDeque::new(),
            total: Tally::since(now),
            window: Tally::since(now),
            microseconds,
        }
    }

    /// Counts the records that have been acknowledged. One that failed ends the test.
    fn collect_deliveries(&mut self) -> anyhow::Result<()> {
        while let Some((sent, bytes, delivery)) = self.pending.front()
            && let Some(outcome) = delivery.outcome()
        {
            let acknowledged = outcome?.acknowledged;
            let latency = acknowledged - *sent;
            self.microseconds.record(latency.as_micros() as u64)?;
            for tally in [&mut self.total, &mut self.window] {
                tally.records += 1;
                tally.bytes += bytes;
                tally.latency_sum += latency;
                tally.latency_max = tally.latency_max.max(latency);
            }
            self.pending.pop_front();
            if acknowledged - self.window.start >= REPORT_INTERVAL {
                let window = std::mem::replace(&mut self.window, Tally::since(acknowledged));
                let [rate, megabytes, mean, max] = window.figures(acknowledged);
                say!(
                    "{} records sent, {rate:.1} records/sec ({megabytes:.2} MB/sec), \
                     {mean:.1} ms avg latency, {max:.1} ms max latency.",
                    window.records
                );
            }
        }
        Ok(())
    }

    fn print_total(&self) -> anyhow::Result<()> {
        let [rate, megabytes, mean, max] = self.total.figures(Instant::now());
        let [p50, p95, p99, p999] = [0.5, 0.95, 0.99, 0.999]
            .map(|quantile| self.microseconds.value_at_quantile(quantile) / 1000);
        say!(
            "{} records sent, {rate:.6} records/sec ({megabytes:.2} MB/sec), {mean:.2} ms avg \
             latency, {max:.2} ms max latency, {p50} ms 50th, {p95} ms 95th, {p99} ms 99th, \
             {p999} ms 99.9th.",
            self.total.records
        );
        Ok(())
    }
}
