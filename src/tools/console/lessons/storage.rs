//! One log on one broker: how it is written, searched, read and thrown away.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use zurau_client::producer::{Acks, ProducerRecord};
use zurau_wire::ids::{BrokerId, Offset, TopicPartition};

use super::LessonRun;
use super::actions::{eventually, producer};
use crate::console::Lane;

const RECORDS: i64 = 100;
const RECORD_BYTES: usize = 1000;
const SOUGHT: Offset = Offset(44);

/// What a broker tells of a partition's files.
#[derive(Deserialize)]
struct Files {
    directory: PathBuf,
    segments: Vec<Segment>,
    lookup: Option<Lookup>,
}

#[derive(Deserialize)]
struct Segment {
    base: Offset,
    bytes: usize,
}

#[derive(Deserialize)]
struct Lookup {
    base: Offset,
    index_entries: i64,
    /// An offset and a position.
    entry: Option<(Offset, u64)>,
    scanned: Vec<serde_json::Value>,
}

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [_, broker, _] = run.pick_brokers().await?;
    let log = run.topic("storage", &[&[broker]], &[("segment.bytes", "32768")]).await?;
    run.add_facts(json!({"sought": SOUGHT}));
    write(run, broker, &log).await?;
    read(run, broker, &log).await?;
    delete(run, broker, &log).await?;
    compact(run, broker).await
}

async fn write(run: &mut LessonRun, broker: BrokerId, log: &TopicPartition) -> Result<()> {
    run.step("page_cache").await?;
    let mut raw_producer = run.raw_producer(broker, log).await?;
    let record = |offset| [format!("{offset:<RECORD_BYTES$}")];
    for offset in 0..10 {
        raw_producer.write(Acks::All, record(offset)).await??;
    }
    let unflushed = metric(run, broker, "unflushed_bytes").await?;
    let facts = json!({
        "bytes": unflushed,
        "limit_mb": metric(run, broker, "unflushed_limit_bytes").await? >> 20,
        "expire_ms": run.setting::<u64>(broker, "zurau.flush.dirty.expire.ms").await?,
    });
    run.claim("unflushed", unflushed >= 10 * RECORD_BYTES as i64, facts)?;
    run.configure(&log.topic, "flush.ms", "200").await?;
    let synced = run.event(Lane::Broker(broker), json!({"kind": "synced", "partition": log}));
    run.note("synced", json!(synced.await?.facts));

    run.step("segments").await?;
    for offset in 10..RECORDS {
        raw_producer.write(Acks::All, record(offset)).await??;
    }
    let segments = files(run, broker, log).await?.segments;
    let bases: Vec<_> = segments.iter().map(|segment| segment.base).collect();
    let last = bases.last().map(|base| format!("{:020}.log", base.0));
    run.claim("segments", bases.len() > 2, json!({"bases": bases, "last": last}))
}

async fn read(run: &mut LessonRun, broker: BrokerId, log: &TopicPartition) -> Result<()> {
    run.step("index").await?;
    let Files { directory, segments, lookup } = files(run, broker, log).await?;
    let lookup = lookup.context("The offset is in no segment")?;
    let next = segments.iter().map(|segment| segment.base).find(|&base| base > SOUGHT);
    let (records, entries) = (next.unwrap_or(Offset(RECORDS)) - lookup.base, lookup.index_entries);
    let facts = json!({"base": lookup.base, "records": records, "entries": entries});
    run.claim("sparse", entries < records, facts)?;
    let (offset, position) = lookup.entry.unwrap_or((lookup.base, 0));
    let (relative, scanned) = (offset - lookup.base, lookup.scanned.len());
    let facts =
        json!({"relative": relative, "offset": offset, "position": position, "scanned": scanned});
    run.claim("entry", offset <= SOUGHT && SOUGHT - offset == scanned as i64 - 1, facts)?;

    run.step("zero_copy").await?;
    let first = segments.first().context("The log has no segment")?;
    let before = metric(run, broker, "sendfile_bytes_total").await?;
    let received =
        run.broker_client(broker)?.read(log, first.base, first.bytes.try_into()?).await?.bytes;
    let stored = tokio::fs::read(directory.join(format!("{:020}.log", first.base.0))).await?;
    let facts = json!({"received": received.len(), "stored": stored.len()});
    run.claim("identical", received == stored, facts)?;
    let sent = eventually("sendfile to be counted", || async {
        let sent = metric(run, broker, "sendfile_bytes_total").await? - before;
        Ok((sent >= received.len().try_into()?).then_some(sent))
    });
    run.note("sendfile", json!({"sent": sent.await?}));
    Ok(())
}

async fn delete(run: &mut LessonRun, broker: BrokerId, log: &TopicPartition) -> Result<()> {
    run.step("delete").await?;
    let before = [(log.clone(), SOUGHT)].into();
    let answers = run.room.observer.admin().delete_records(&before).await?;
    let low_watermark =
        answers.into_values().next().context("The answer lacks the partition")??;
    let oldest = until_oldest(run, broker, log, |base| base > Offset(0)).await?;
    let facts = json!({"low": low_watermark, "base": oldest});
    run.claim("deleted", low_watermark == SOUGHT && oldest < SOUGHT, facts)?;
    run.configure(&log.topic, "retention.bytes", "32768").await?;
    let oldest = until_oldest(run, broker, log, |base| base > SOUGHT).await?;
    let start = run.replica(broker, log).await?.log_start;
    run.claim("retained", start == oldest, json!({"start": start, "base": oldest}))
}

async fn compact(run: &mut LessonRun, broker: BrokerId) -> Result<()> {
    run.step("compaction").await?;
    // A segment holds one batch, so that all but the latest record can be compacted at once.
    let settings = [("segment.bytes", "100"), ("min.cleanable.dirty.ratio", "0")];
    let log = run.topic("prices", &[&[broker]], &settings).await?;
    let producer = producer(run.room.observer.client(&log.topic), &[]).await?;
    for price in ["tea=1", "jam=2", "tea=3", "jam=4", "tea=5", "egg=6"] {
        let key = price.split('=').next().map(str::as_bytes);
        let record = ProducerRecord { key, ..ProducerRecord::new(&log.topic, price.as_bytes()) };
        producer.send(record).await?.wait().await?;
    }
    run.note("written", json!({"values": run.values(broker, &log).await?}));
    run.configure(&log.topic, "cleanup.policy", "compact").await?;
    run.event(Lane::Broker(broker), json!({"kind": "compacted", "partition": log})).await?;
    let values = run.values(broker, &log).await?;
    let offsets: Vec<_> =
        run.replica(broker, &log).await?.records.iter().map(|it| it.offset.0).collect();
    let latest_only = values == ["jam=4", "tea=5", "egg=6"] && offsets == [3, 4, 5];
    run.claim("compacted", latest_only, json!({"values": values, "offsets": offsets}))
}

async fn metric(run: &LessonRun, broker: BrokerId, name: &str) -> Result<i64> {
    let value = run.broker_client(broker)?.metrics().await?.remove(name);
    value.with_context(|| format!("Broker {broker} has no metric {name}"))
}

async fn files(run: &LessonRun, broker: BrokerId, log: &TopicPartition) -> Result<Files> {
    let path = format!("/partitions/{}/{}/segments?offset={SOUGHT}", log.topic, log.partition);
    Ok(serde_json::from_slice(&run.broker_client(broker)?.page(&path).await?)?)
}

/// Waits until the base offset of the oldest segment passes a test, and gives it.
async fn until_oldest(
    run: &LessonRun,
    broker: BrokerId,
    log: &TopicPartition,
    test: fn(Offset) -> bool,
) -> Result<Offset> {
    eventually("segments to be deleted", || async {
        let segments = files(run, broker, log).await?.segments;
        Ok(segments.first().map(|oldest| oldest.base).filter(|&base| test(base)))
    })
    .await
}
