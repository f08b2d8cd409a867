//! `kafka-consumer-perf-test.sh`: how fast one member of a group reads a topic.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use itertools::Itertools;
use jiff::ZonedDateTime;
use tokio::time::{Instant, timeout_at};
use zurau_client::consumer::{Consumer, Event, Subscription};
use zurau_wire::ids::TopicName;

use super::clients::{ClientSettings, print_metrics};
use super::producer_perf::MEGABYTE;
use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::{say, say_error};
use crate::cli::topic_names::partition_count;

#[derive(clap::Args)]
#[command(after_help = "Example:
  zurau consumer-perf-test --bootstrap-server localhost:9092 --topic perf --messages 1000000")]
pub struct Args {
    /// Brokers to ask first, with commas
    #[arg(long, visible_alias = "broker-list", value_name = "HOST:PORT")]
    bootstrap_server: Bootstrap,
    #[arg(long)]
    topic: TopicName,
    /// Stop after the batch that reaches this many records
    #[arg(long, value_name = "COUNT")]
    messages: u64,
    /// By default, a new group
    #[arg(long)]
    group: Option<String>,
    /// Start at the end, where the group has no offset yet
    #[arg(long)]
    from_latest: bool,
    /// max.partition.fetch.bytes [default: 1048576]
    #[arg(long, value_name = "BYTES")]
    fetch_size: Option<u32>,
    /// receive.buffer.bytes [default: the kernel's choice]
    #[arg(long, value_name = "BYTES")]
    socket_buffer_size: Option<u32>,
    /// A file of consumer settings
    #[arg(long = "consumer.config", value_name = "FILE")]
    consumer_config: Option<PathBuf>,
    /// Give up once no record has come for this long
    #[arg(long, num_args = 0..=1, default_value = "10000", default_missing_value = "10000")]
    #[arg(value_name = "MS")]
    timeout: u32,
    /// Print a line for each reporting interval, in place of one for the whole run
    #[arg(long)]
    show_detailed_stats: bool,
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(value_name = "MS")]
    reporting_interval: u32,
    /// A pattern of Java's SimpleDateFormat
    #[arg(long, default_value = "yyyy-MM-dd HH:mm:ss:SSS", value_parser = strftime_pattern)]
    #[arg(value_name = "PATTERN")]
    date_format: String,
    /// Leave out the line that names the columns
    #[arg(long)]
    hide_header: bool,
    /// Print the consumer's counters at the end
    #[arg(long)]
    print_metrics: bool,
    /// Ignored, as in Kafka
    #[arg(long = "threads", value_name = "COUNT")]
    _threads: Option<u32>,
    /// Ignored, as in Kafka
    #[arg(long = "num-fetch-threads", value_name = "COUNT")]
    _fetch_threads: Option<u32>,
}

/// The totals at one moment, and how much of the time so far was spent joining the group.
#[derive(Clone, Copy)]
struct Progress {
    at: Instant,
    records: u64,
    bytes: u64,
    joining: Duration,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut settings = ClientSettings::gather(self.consumer_config.as_deref(), &[])?;
        settings
            .flag("group.id", self.group.as_ref())
            .flag("auto.offset.reset", Some(if self.from_latest { "latest" } else { "earliest" }))
            .flag("max.partition.fetch.bytes", self.fetch_size)
            .flag("receive.buffer.bytes", self.socket_buffer_size)
            .default("group.id", format!("perf-consumer-{}", fastrand::u32(..100_000)))
            .default("check.crcs", false);
        let (cluster, config) = settings.consumer(self.bootstrap_server.clone(), "consumer-1")?;
        partition_count(&cluster, &self.topic).await??;
        if !self.hide_header {
            say!(
                "{}, data.consumed.in.MB, MB.sec, data.consumed.in.nMsg, nMsg.sec, \
                 rebalance.time.ms, fetch.time.ms, fetch.MB.sec, fetch.nMsg.sec",
                if self.show_detailed_stats { "time, threadId" } else { "start.time, end.time" }
            );
        }

        let start_time = self.clock();
        let start = Progress { at: Instant::now(), records: 0, bytes: 0, joining: Duration::ZERO };
        let subscription = Subscription::Topics(vec![self.topic.clone()]);
        let mut consumer = Consumer::subscribe(cluster.clone(), config, subscription)?;
        let end = self.consume(&mut consumer, start).await?;
        if !self.show_detailed_stats {
            say!("{start_time}, {}, {}", self.clock(), end.columns(&start));
        }
        if self.print_metrics {
            let metrics = [
                ("consumer-fetch-manager-metrics:bytes-consumed-total", end.bytes),
                ("consumer-fetch-manager-metrics:fetch-total", consumer.fetch_count()),
                ("consumer-fetch-manager-metrics:records-consumed-total", end.records),
            ];
            print_metrics(&cluster, &metrics)?;
        }
        consumer.close().await?;
        ensure!(
            end.records >= self.messages,
            "Only {} of {} records came; --timeout allows a longer wait",
            end.records,
            self.messages
        );
        Ok(())
    }

    async fn consume(&self, consumer: &mut Consumer, start: Progress) -> anyhow::Result<Progress> {
        let [backoff, interval] =
            [self.timeout, self.reporting_interval].map(|ms| Duration::from_millis(ms.into()));
        let (mut progress, mut reported) = (start, start);
        let (mut last_record, mut join_start) = (start.at, Some(start.at));
        while progress.records < self.messages {
            let event = timeout_at(last_record + backoff, consumer.poll()).await;
            progress.at = Instant::now();
            match event.ok().transpose()? {
                None => break,
                Some(Event::Revoked(_) | Event::Lost(_)) => join_start = Some(progress.at),
                Some(Event::Assigned(_)) => {
                    progress.joining += progress.at - join_start.take().unwrap_or(progress.at);
                }
                Some(Event::Delayed(error)) => say_error!("Warning: {error}"),
                Some(Event::Records(batch)) => {
                    last_record = progress.at;
                    for record in batch.records() {
                        let (key, value) = record.map(|record| (record.key, record.value))?;
                        progress.records += 1;
                        progress.bytes +=
                            key.into_iter().chain(value).map(<[u8]>::len).sum::<usize>() as u64;
                    }
                }
            }
            let is_due = progress.at - reported.at >= interval || progress.records >= self.messages;
            if self.show_detailed_stats && is_due {
                say!("{}, 0, {}", self.clock(), progress.columns(&reported));
                reported = progress;
            }
        }
        Ok(progress)
    }

    fn clock(&self) -> String {
        ZonedDateTime::now().strftime(&self.date_format).to_string()
    }
}

impl Progress {
    /// The totals so far, and the rates since `earlier`.
    fn columns(&self, earlier: &Self) -> String {
        let (elapsed, joining) = (self.at - earlier.at, self.joining - earlier.joining);
        let fetching = elapsed.saturating_sub(joining);
        let rates = |time: Duration| {
            let per_second = if time.is_zero() { 0.0 } else { time.as_secs_f64().recip() };
            let (bytes, records) = (self.bytes - earlier.bytes, self.records - earlier.records);
            (bytes as f64 / MEGABYTE * per_second, records as f64 * per_second)
        };
        let ((megabytes, records), (fetched_megabytes, fetched_records)) =
            (rates(elapsed), rates(fetching));
        format!(
            "{:.4}, {megabytes:.4}, {}, {records:.4}, {}, {}, {fetched_megabytes:.4}, \
             {fetched_records:.4}",
            self.bytes as f64 / MEGABYTE,
            self.records,
            joining.as_millis(),
            fetching.as_millis(),
        )
    }
}

/// Translates the numeric fields of a `SimpleDateFormat` pattern.
fn strftime_pattern(java: &str) -> anyhow::Result<String> {
    let (mut pattern, mut quoted) = (String::new(), false);
    for (count, symbol) in java.chars().dedup_with_count() {
        let field = match (symbol, count) {
            ('\'', _) => {
                quoted ^= count % 2 == 1;
                &"'".repeat(count / 2)
            }
            ('%', _) => &"%%".repeat(count),
            _ if quoted || !symbol.is_ascii_alphabetic() => &symbol.to_string().repeat(count),
            ('y', 4) => "%Y",
            ('y', 2) => "%y",
            ('M', 2) => "%m",
            ('d', 2) => "%d",
            ('H', 2) => "%H",
            ('m', 2) => "%M",
            ('s', 2) => "%S",
            ('S', 3) => "%3f",
            ('Z', 1) => "%z",
            _ => {
                return Err(anyhow!(
                    "the known fields are yyyy, yy, MM, dd, HH, mm, ss, SSS and Z"
                ));
            }
        };
        pattern.push_str(field);
    }
    Ok(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_follow_javas_patterns() {
        let moment = jiff::civil::date(2020, 3, 9).at(7, 5, 1, 20_000_000);
        let shown =
            |java| strftime_pattern(java).map(|pattern| moment.strftime(&pattern).to_string());
        assert_eq!(shown("yyyy-MM-dd HH:mm:ss:SSS").unwrap(), "2020-03-09 07:05:01:020");
        assert_eq!(shown("dd'T'HH 'o''clock' %").unwrap(), "09T07 o'clock %");
        assert!(shown("G").is_err());
    }
}
