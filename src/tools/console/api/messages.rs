//! Finding committed messages by place, time and content, and sending one.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use axum::Json;
use axum::extract::Query;
use itertools::Itertools;
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};
use serde_json::json;
use zurau_client::admin::{IsolationLevel, OffsetSpec};
use zurau_client::producer::{Producer, ProducerConfig, ProducerRecord};
use zurau_wire::ids::{Offset, TopicName, TopicPartition};
use zurau_wire::record::{Header, Record};

use super::{Answer, State};
use crate::console::classroom::properties;
use crate::console::observer::RecordView;
use crate::console::{Observer, Phrase};

const PAGE: usize = 100;
const SHOWN_BYTES: usize = 2048;
const LONGEST_FILTER: usize = 1000;
/// How far back from each partition's end a filter looks for the newest matches.
const FILTER_DEPTH: i64 = 100_000;
const LONGEST_SEARCH: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
pub struct Search {
    topic: TopicName,
    /// `None` is all of them.
    partition: Option<i32>,
    /// With neither `offset` nor `time`, the search finds the newest messages.
    offset: Option<Offset>,
    time: Option<i64>,
    /// Text that the key, the value or a header must hold, in either case.
    #[serde(default)]
    filter: String,
}

#[derive(Deserialize)]
pub struct Message {
    topic: TopicName,
    partition: Option<i32>,
    key: Option<String>,
    value: Option<String>,
    #[serde(default)]
    headers: Vec<(String, String)>,
}

#[derive(Default, Serialize)]
pub struct Found {
    /// Each with its partition.
    messages: Vec<(i32, RecordView)>,
    scanned: u64,
    /// Whether records that might have matched were left unread, for lack of time or depth.
    cut_short: bool,
    /// The offset at which to continue, for each partition that was not read to its end.
    next: BTreeMap<i32, Offset>,
    /// The partitions that could not be read, and why.
    unread: BTreeMap<i32, Phrase>,
}

struct Scan<'a> {
    observer: &'a Observer,
    search: &'a Search,
    filter: Option<Regex>,
    deadline: Instant,
    found: Found,
}

pub async fn find(console: State, Query(search): Query<Search>) -> Answer<Json<Found>> {
    let (observer, filter) = (&console.observer, filter(&search.filter)?);
    let partitions = partitions_of(observer, &search.topic, search.partition)?;
    let admin = observer.admin();
    let at = |position| partitions.iter().map(|id| (id.clone(), position)).collect();
    let (starts, ends) =
        (at(search.time.map_or(OffsetSpec::Earliest, OffsetSpec::Time)), at(OffsetSpec::Latest));
    let starts = admin.list_offsets(&starts, IsolationLevel::ReadUncommitted).await?;
    let ends = admin.list_offsets(&ends, IsolationLevel::ReadUncommitted).await?;

    let deadline = Instant::now() + LONGEST_SEARCH;
    let mut scan = Scan { observer, search: &search, filter, deadline, found: Found::default() };
    for ((partition, start), end) in starts.into_iter().zip(ends.into_values()) {
        let outcome = match (start, end) {
            (Ok(Some(start)), Ok(Some(end))) => scan.read(&partition, start..end).await,
            (start, end) => start.and(end).map(drop).map_err(anyhow::Error::from),
        };
        if let Err(why) = outcome {
            scan.found.unread.insert(partition.partition, Phrase::of_error(&format!("{why:#}")));
        }
    }
    Ok(Json(scan.found))
}

fn filter(text: &str) -> anyhow::Result<Option<Regex>> {
    ensure!(text.len() <= LONGEST_FILTER, "A filter may have {LONGEST_FILTER} bytes");
    let literal = RegexBuilder::new(&regex::escape(text)).case_insensitive(true).build()?;
    Ok((!text.is_empty()).then_some(literal))
}

fn partitions_of(
    observer: &Observer,
    topic: &TopicName,
    only: Option<i32>,
) -> anyhow::Result<Vec<TopicPartition>> {
    let layout = observer.layout();
    let indexes = layout.topics.get(topic).context("There is no such topic")?.keys();
    let wanted = indexes.filter(|&&index| only.is_none_or(|only| only == index));
    let partitions = wanted.map(|&index| topic.partition(index)).collect_vec();
    ensure!(!partitions.is_empty(), "The topic has no such partition");
    Ok(partitions)
}

impl Scan<'_> {
    /// Adds one partition's matches, and keeps the best page of all that have been found.
    async fn read(&mut self, id: &TopicPartition, held: Range<Offset>) -> anyhow::Result<()> {
        let newest_first = self.search.offset.is_none() && self.search.time.is_none();
        let depth = if self.filter.is_some() { FILTER_DEPTH } else { PAGE as i64 };
        let asked = if newest_first { Some(held.end - depth) } else { self.search.offset };
        let start = held.start.max(asked.unwrap_or_default());
        let leader = self.observer.layout().leader(id).context("It has no leader")?;

        let (mut matches, mut next) = (VecDeque::new(), start);
        if Instant::now() < self.deadline {
            let leader = self.observer.broker_client(leader)?;
            let scan = leader.scan(id, start..held.end, |batch, record| {
                if (!newest_first && matches.len() == PAGE) || Instant::now() > self.deadline {
                    return ControlFlow::Break(());
                }
                self.found.scanned += 1;
                if self.filter.as_ref().is_none_or(|filter| holds(record, filter)) {
                    matches.push_back((id.partition, RecordView::new(batch, record, SHOWN_BYTES)));
                    matches.drain(..matches.len().saturating_sub(PAGE));
                }
                ControlFlow::Continue(())
            });
            next = scan.await?;
        }
        let too_deep = newest_first && self.filter.is_some() && start > held.start;
        let out_of_time = next < held.end && Instant::now() > self.deadline;
        self.found.cut_short |= out_of_time || (too_deep && matches.len() < PAGE);
        self.found.next.extend((next < held.end).then_some((id.partition, next)));

        // Merging keeps each partition's own order, whatever its timestamps say.
        let so_far = std::mem::take(&mut self.found.messages).into_iter();
        self.found.messages = if newest_first {
            let matches = matches.into_iter().rev();
            so_far.merge_by(matches, |a, b| a.1.timestamp >= b.1.timestamp).take(PAGE).collect()
        } else {
            so_far.merge_by(matches, |a, b| a.1.timestamp <= b.1.timestamp).take(PAGE).collect()
        };
        Ok(())
    }
}

fn holds(record: &Record, filter: &Regex) -> bool {
    let headers = record.headers.iter().flat_map(|header| [Some(header.key), header.value]);
    [record.key, record.value].into_iter().chain(headers).flatten().any(|it| filter.is_match(it))
}

pub async fn send(console: State, Json(message): Json<Message>) -> Answer {
    partitions_of(&console.observer, &message.topic, message.partition)?;
    let settings = [("acks", "all"), ("delivery.timeout.ms", "10000"), ("max.block.ms", "10000")];
    let mut config = ProducerConfig::take_from(&mut properties(&settings))?;
    config.prefer_idempotence();
    let producer = Producer::connect(console.observer.admin().cluster().clone(), config).await?;
    let headers = (message.headers.iter())
        .map(|(key, value)| Header { key: key.as_bytes(), value: Some(value.as_bytes()) })
        .collect_vec();
    let record = ProducerRecord {
        topic: &message.topic,
        partition: message.partition,
        timestamp: None,
        key: message.key.as_deref().map(str::as_bytes),
        value: message.value.as_deref().map(str::as_bytes),
        headers: &headers,
    };
    let delivered = producer.send(record).await?.wait().await?;
    Ok(Json(json!({"partition": delivered.partition, "offset": delivered.offset})))
}
