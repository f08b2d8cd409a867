//! Reads records from one replica, leader or follower, and prepares them for display.

use std::ops::{ControlFlow, Range};

use anyhow::{Context, ensure};
use bytes::Bytes;
use itertools::Itertools;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use serde::Serialize;
use zurau_client::admin::{DEBUGGING_REPLICA, IsolationLevel, OffsetSpec};
use zurau_wire::ids::{BrokerId, LeaderEpoch, Offset, ProducerId, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Wire, outcome};
use zurau_wire::record::{BatchHeader, Batches, Corrupt, Marker, Outcome, Record};

use super::BrokerClient;

const RECORDS_SHOWN: i64 = 24;
const PREVIEW_BYTES: usize = 120;
const FETCH_BYTES: i32 = 128 << 10;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ReplicaView {
    pub log_start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
    pub log_end: Offset,
    /// Whether it acts as the leader, whatever ZooKeeper says.
    leads: bool,
    /// Offsets before this one that are missing from `records` were removed by compaction.
    pub read_until: Offset,
    pub records: Vec<RecordView>,
}

impl BrokerClient {
    /// Has the records around an offset, or else the last ones.
    pub async fn replica_around(
        &self,
        partition: &TopicPartition,
        around: Option<Offset>,
    ) -> anyhow::Result<ReplicaView> {
        let Range { start: log_start, end: log_end } = self.span(partition).await?;
        let end = around.map_or(log_end, |offset| log_end.min(offset + RECORDS_SHOWN / 2));
        let from = log_start.max(end - RECORDS_SHOWN).min(log_end);
        let (mut records, mut read_until, mut budget) = (Vec::new(), from, FETCH_BYTES);
        // One fetch never crosses a segment boundary, so several may be needed.
        let chunk = loop {
            let chunk = self.read(partition, read_until, budget).await?;
            budget -= i32::try_from(chunk.bytes.len())?;
            read_until = chunk.visit(|batch, record| {
                if record.offset >= from + 2 * RECORDS_SHOWN {
                    return ControlFlow::Break(());
                }
                records.push(RecordView::new(batch, record, PREVIEW_BYTES));
                ControlFlow::Continue(())
            })?;
            if read_until >= end || budget <= 0 || chunk.bytes.is_empty() {
                break chunk;
            }
        };

        let (positions, isolation) =
            ([(partition.clone(), OffsetSpec::Earliest)].into(), IsolationLevel::ReadUncommitted);
        let as_consumer = self.admin.list_offsets_at(self.id, positions, isolation, BrokerId::NONE);
        let refusal = as_consumer.await?.remove(partition).and_then(Result::err);
        Ok(ReplicaView {
            log_start,
            last_stable: chunk.last_stable,
            high_watermark: chunk.high_watermark,
            log_end: log_end.max(read_until).max(chunk.high_watermark),
            leads: refusal.is_none_or(|code| code == ErrorCode::OffsetNotAvailable),
            read_until,
            records,
        })
    }
}

const HEADERS_SHOWN: usize = 32;
const SCAN_BYTES: i32 = 1 << 20;

/// One fetch's worth of a replica's log.
pub struct Chunk {
    log_start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
    /// Whole batches, but for the last. The first may begin before `from`.
    pub bytes: Bytes,
    from: Offset,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RecordView {
    pub offset: Offset,
    pub timestamp: i64,
    pub epoch: LeaderEpoch,
    producer: Option<ProducerId>,
    /// `commit` or `abort`, if the record ends a transaction.
    marker: Option<&'static str>,
    key: Option<Payload>,
    value: Option<Payload>,
    headers: Vec<(Payload, Option<Payload>)>,
    headers_left_out: usize,
}

/// Bytes from a record or znode, as text if they are printable UTF-8, or else in hexadecimal.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Payload {
    text: String,
    hex: bool,
    /// Whether `text` is only the beginning of the `size` bytes.
    cut: bool,
    size: usize,
}

impl BrokerClient {
    /// Reads up to about `max_bytes`, committed or not, without waiting for more.
    pub async fn read(
        &self,
        partition: &TopicPartition,
        from: Offset,
        max_bytes: i32,
    ) -> anyhow::Result<Chunk> {
        let wanted = FetchPartition::default()
            .with_partition(partition.partition)
            .with_fetch_offset(from.0)
            .with_partition_max_bytes(max_bytes);
        let topic = FetchTopic::default().with_topic(partition.topic.wire());
        let request = FetchRequest::default()
            .with_replica_id(DEBUGGING_REPLICA.wire())
            .with_topics(vec![topic.with_partitions(vec![wanted])]);
        let response = self.admin.cluster().call(self.id, &request).await?;
        let answer = response.responses.into_iter().flat_map(|topic| topic.partitions).next();
        let answer = answer.context("The broker's answer lacks the partition")?;
        outcome(answer.error_code)
            .with_context(|| format!("Cannot read {partition} at offset {from}"))?;
        Ok(Chunk {
            log_start: Offset(answer.log_start_offset),
            last_stable: Offset(answer.last_stable_offset),
            high_watermark: Offset(answer.high_watermark),
            bytes: answer.records.unwrap_or_default(),
            from,
        })
    }

    /// Visits the records of a span until told to stop, and gives the offset at which to go on.
    pub async fn scan(
        &self,
        partition: &TopicPartition,
        span: Range<Offset>,
        mut visit: impl FnMut(&BatchHeader, &Record) -> ControlFlow<()>,
    ) -> anyhow::Result<Offset> {
        let (mut next, mut flow) = (span.start, ControlFlow::Continue(()));
        while next < span.end && flow.is_continue() {
            let chunk = self.read(partition, next, SCAN_BYTES).await?;
            if chunk.bytes.is_empty() {
                return Ok(span.end);
            }
            let after = chunk.visit(|batch, record| {
                flow = if record.offset < span.end {
                    visit(batch, record)
                } else {
                    ControlFlow::Break(())
                };
                flow
            })?;
            ensure!(after > next || flow.is_break(), "{partition} has no whole batch at {next}");
            next = after;
        }
        Ok(next)
    }

    /// From the log start offset to the log end offset.
    pub async fn span(&self, partition: &TopicPartition) -> anyhow::Result<Range<Offset>> {
        let end = self.log_end(partition).await?;
        Ok(self.read(partition, end, 0).await?.log_start..end)
    }

    async fn log_end(&self, partition: &TopicPartition) -> anyhow::Result<Offset> {
        let mut ends = self.admin.log_ends(self.id, [partition.clone()]).await?;
        let end = ends.remove(partition).transpose().map(Option::flatten);
        let missing = || format!("Broker {} has no log of {partition}", self.id);
        end.with_context(missing)?.with_context(missing)
    }
}

impl Chunk {
    /// Visits the records until told to stop, and gives the offset at which to go on.
    pub fn visit(
        &self,
        mut visit: impl FnMut(&BatchHeader, &Record) -> ControlFlow<()>,
    ) -> Result<Offset, Corrupt> {
        let mut next = self.from;
        for batch in Batches::new(&self.bytes) {
            let batch = batch?;
            for record in &batch.records()? {
                let record = record?;
                if record.offset >= self.from && visit(&batch, &record).is_break() {
                    return Ok(record.offset);
                }
            }
            next = next.max(batch.next_offset());
        }
        Ok(next)
    }
}

impl RecordView {
    /// Of each key, value and header, at most `limit` bytes are kept.
    pub fn new(batch: &BatchHeader, record: &Record, limit: usize) -> Self {
        let payload = |bytes| Payload::new(bytes, limit);
        let marker = batch.is_control.then(|| Marker::parse(record).ok().flatten()).flatten();
        let headers = record.headers.iter().take(HEADERS_SHOWN);
        Self {
            offset: record.offset,
            timestamp: record.timestamp,
            epoch: batch.leader_epoch,
            producer: ProducerId::known(batch.producer_id.0),
            marker: marker.map(|marker| match marker.outcome {
                Outcome::Commit => "commit",
                Outcome::Abort => "abort",
            }),
            key: record.key.map(payload),
            value: record.value.map(payload),
            headers: headers.map(|it| (payload(it.key), it.value.map(payload))).collect(),
            headers_left_out: record.headers.iter().skip(HEADERS_SHOWN).count(),
        }
    }
}

impl Payload {
    pub fn new(bytes: &[u8], limit: usize) -> Self {
        let legible = |c: char| !c.is_control() || matches!(c, '\t' | '\n' | '\r');
        let whole = str::from_utf8(bytes).ok().filter(|text| text.chars().all(legible));
        let (text, kept) = match whole {
            Some(text) => {
                let kept = text.floor_char_boundary(limit);
                (text[..kept].to_owned(), kept)
            }
            None => {
                let kept = bytes.len().min(limit / 3);
                (format!("{:02x}", bytes[..kept].iter().format(" ")), kept)
            }
        };
        Self { text, hex: whole.is_none(), cut: kept < bytes.len(), size: bytes.len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_cut_between_characters_and_anything_else_is_hexadecimal() {
        let shown = |bytes: &[u8]| {
            let Payload { text, hex, cut, .. } = Payload::new(bytes, 10);
            (text, hex, cut)
        };
        assert_eq!(shown(b"<b>\n"), ("<b>\n".to_owned(), false, false));
        assert_eq!(shown("订单订单".as_bytes()), ("订单订".to_owned(), false, true));
        assert_eq!(shown(b"\0a"), ("00 61".to_owned(), true, false));
        assert_eq!(shown(b"\xffabcd"), ("ff 61 62".to_owned(), true, true));
    }
}
