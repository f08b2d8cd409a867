//! The actions that look at a replica's files: its segments, their indexes and their bytes.

use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use zurau_client::admin::{IsolationLevel, OffsetSpec};
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::record::Batches;

use super::{Action, Nature};
use crate::console::lessons::fields::{Fields, Parsed};
use crate::console::lessons::names::{Broker, Number, Partition};
use crate::console::lessons::stage::Stage;
use crate::console::observer::BrokerClient;

const POSITIONS_TOLD: usize = 12;

/// What a broker tells of a partition's files.
#[derive(Deserialize)]
struct Listing {
    directory: PathBuf,
    segments: Vec<Segment>,
    lookup: Option<Lookup>,
    unflushed_bytes: Option<u64>,
}

#[derive(Deserialize)]
struct Segment {
    base: Offset,
    bytes: u64,
}

#[derive(Deserialize)]
struct Lookup {
    base: Offset,
    index_entries: u64,
    /// An offset and a position.
    entry: Option<(Offset, u64)>,
    scanned: Vec<Value>,
    time: Option<TimeLookup>,
}

#[derive(Deserialize)]
struct TimeLookup {
    entries: u64,
    /// A timestamp and an offset.
    entry: Option<(i64, Offset)>,
}

impl Listing {
    async fn ask(holder: &BrokerClient, log: &TopicPartition, query: &str) -> Result<Self> {
        let path = format!("/partitions/{}/{}/segments?{query}", log.topic, log.partition);
        Ok(serde_json::from_slice(&holder.page(&path).await?)?)
    }

    fn oldest_and_newest(&self) -> Result<(&Segment, &Segment)> {
        self.segments.first().zip(self.segments.last()).context("The log has no segment")
    }
}

impl Segment {
    fn file(&self) -> String {
        format!("{:020}.log", self.base.0)
    }
}

pub struct Files {
    partition: Partition,
    broker: Option<Broker>,
}

impl Action for Files {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] =
        &["segments", "bases", "oldest", "file", "bytes", "unflushed", "positions", "appended"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self { partition: fields.need("partition")?, broker: fields.get("broker")? })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let log = stage.partition(&self.partition)?;
        let listing = Listing::ask(&stage.holder(&self.broker, &log)?, &log, "").await?;
        let (oldest, newest) = listing.oldest_and_newest()?;
        let path = listing.directory.join(newest.file());
        let bytes = tokio::fs::read(&path).await?;
        let sizes = Batches::new(&bytes).map_while(Result::ok).map(|batch| batch.size);
        let positions = sizes.scan(0, |next, size| Some(std::mem::replace(next, *next + size)));
        let positions = positions.tail(POSITIONS_TOLD).collect_vec();

        let mut state = stage.state.lock();
        let (seen_path, seen) = &state.segment_seen;
        let appended = *seen_path == path && bytes.len() > seen.len() && bytes.starts_with(seen);
        state.segment_seen = (path, bytes);
        Ok(json!({
            "segments": listing.segments.len(),
            "bases": listing.segments.iter().map(|segment| segment.base).collect_vec(),
            "oldest": oldest.base,
            "file": newest.file(),
            "bytes": listing.segments.iter().map(|segment| segment.bytes).sum::<u64>(),
            "unflushed": listing.unflushed_bytes,
            "positions": positions,
            "appended": appended,
        }))
    }
}

enum Sought {
    Offset(Number),
    /// A time among those that `seconds_apart` gives to records.
    Second(i64),
}

/// The leader's way through its indexes to an offset, or to a time.
pub struct LookUp {
    partition: Partition,
    sought: Sought,
}

impl Action for LookUp {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &[
        "offset",
        "base",
        "records",
        "entries",
        "entry_offset",
        "entry_second",
        "relative",
        "position",
        "scanned",
    ];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        let partition = fields.need("partition")?;
        let sought = match fields.number("second", 0..=1_000_000)? {
            Some(second) => Sought::Second(second),
            None => Sought::Offset(fields.need("offset")?),
        };
        Ok(Self { partition, sought })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let log = stage.partition(&self.partition)?;
        let leader = stage.holder(&None, &log)?;
        let (query, found) = match &self.sought {
            Sought::Offset(offset) => {
                let offset = stage.number(offset)?;
                (format!("offset={offset}"), Some(Offset(offset)))
            }
            Sought::Second(second) => {
                let time = stage.first_stamp_ms + second * 1000;
                let wanted = [(log.clone(), OffsetSpec::Time(time))].into();
                let answers = leader.admin.list_offsets(&wanted, IsolationLevel::ReadUncommitted);
                (format!("time={time}"), answers.await?.remove(&log).transpose()?.flatten())
            }
        };
        let Listing { segments, lookup, .. } = Listing::ask(&leader, &log, &query).await?;
        let lookup = lookup.context("No segment holds what is sought")?;
        let next = segments.iter().map(|segment| segment.base).find(|&base| base > lookup.base);
        let end = next.unwrap_or(leader.span(&log).await?.end);
        let (indexed, position) = lookup.entry.unwrap_or((lookup.base, 0));
        let by_time = lookup.time.as_ref().and_then(|time| time.entry);
        let entry_offset = by_time.map_or(indexed, |(_, offset)| offset);
        Ok(json!({
            "offset": found,
            "base": lookup.base,
            "records": end - lookup.base,
            "entries": lookup.time.as_ref().map_or(lookup.index_entries, |time| time.entries),
            "entry_offset": entry_offset,
            "entry_second": by_time.map(|(time, _)| (time - stage.first_stamp_ms) / 1000),
            "relative": entry_offset - lookup.base,
            "position": position,
            "scanned": lookup.scanned.len(),
        }))
    }
}

/// Fetches the leader's oldest segment over the network, and compares it with the file.
pub struct FetchSegment(Partition);

impl Action for FetchSegment {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["received", "stored", "identical", "sendfile"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        fields.need("partition").map(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let log = stage.partition(&self.0)?;
        let leader = stage.holder(&None, &log)?;
        let listing = Listing::ask(&leader, &log, "").await?;
        let (oldest, _) = listing.oldest_and_newest()?;
        let before = sent_by_sendfile(&leader).await?;
        let received = leader.read(&log, oldest.base, oldest.bytes.try_into()?).await?.bytes;
        let stored = tokio::fs::read(listing.directory.join(oldest.file())).await?;
        Ok(json!({
            "received": received.len(),
            "stored": stored.len(),
            "identical": received == stored,
            "sendfile": sent_by_sendfile(&leader).await? - before,
        }))
    }
}

async fn sent_by_sendfile(broker: &BrokerClient) -> Result<i64> {
    let (name, id) = ("sendfile_bytes_total", broker.id);
    broker
        .metrics()
        .await?
        .remove(name)
        .with_context(|| format!("Broker {id} has no metric {name}"))
}
