//! One log on one broker: how it is written, searched, read and thrown away.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use zurau_client::producer::{Acks, Outgoing};
use zurau_wire::ids::{BrokerId, Offset, TopicPartition};

use super::Class;
use super::acts::{eventually, producer};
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

pub async fn teach(class: &mut Class) -> Result<()> {
    let [_, broker, _] = class.cast().await?;
    let log = class.topic("storage", &[&[broker]], &[("segment.bytes", "32768")]).await?;
    class.know(json!({"sought": SOUGHT}));
    write(class, broker, &log).await?;
    read(class, broker, &log).await?;
    delete(class, broker, &log).await?;
    compact(class, broker).await
}

async fn write(class: &mut Class, broker: BrokerId, log: &TopicPartition) -> Result<()> {
    class.step("page_cache").await?;
    let mut pen = class.pen(broker, log).await?;
    let record = |offset| [format!("{offset:<RECORD_BYTES$}")];
    for offset in 0..10 {
        pen.write(Acks::All, record(offset)).await??;
    }
    let unflushed = metric(class, broker, "unflushed_bytes").await?;
    let facts = json!({
        "bytes": unflushed,
        "limit_mb": metric(class, broker, "unflushed_limit_bytes").await? >> 20,
        "expire_ms": class.setting(broker, "zurau.flush.dirty.expire.ms").await?,
    });
    class.claim("unflushed", unflushed >= 10 * RECORD_BYTES as i64, facts)?;
    class.configure(&log.topic, "flush.ms", "200").await?;
    let synced = class.event(Lane::Broker(broker), json!({"kind": "synced", "partition": log}));
    class.note("synced", json!(synced.await?.facts));

    class.step("segments").await?;
    for offset in 10..RECORDS {
        pen.write(Acks::All, record(offset)).await??;
    }
    let segments = files(class, broker, log).await?.segments;
    let bases: Vec<_> = segments.iter().map(|segment| segment.base).collect();
    let last = bases.last().map(|base| format!("{:020}.log", base.0));
    class.claim("segments", bases.len() > 2, json!({"bases": bases, "last": last}))
}

async fn read(class: &mut Class, broker: BrokerId, log: &TopicPartition) -> Result<()> {
    class.step("index").await?;
    let Files { directory, segments, lookup } = files(class, broker, log).await?;
    let lookup = lookup.context("The offset is in no segment")?;
    let next = segments.iter().map(|segment| segment.base).find(|&base| base > SOUGHT);
    let (records, entries) = (next.unwrap_or(Offset(RECORDS)) - lookup.base, lookup.index_entries);
    let facts = json!({"base": lookup.base, "records": records, "entries": entries});
    class.claim("sparse", entries < records, facts)?;
    let (offset, position) = lookup.entry.unwrap_or((lookup.base, 0));
    let (relative, scanned) = (offset - lookup.base, lookup.scanned.len());
    let facts =
        json!({"relative": relative, "offset": offset, "position": position, "scanned": scanned});
    class.claim("entry", offset <= SOUGHT && SOUGHT - offset == scanned as i64 - 1, facts)?;

    class.step("zero_copy").await?;
    let first = segments.first().context("The log has no segment")?;
    let before = metric(class, broker, "sendfile_bytes_total").await?;
    let received =
        class.contact(broker)?.read(log, first.base, first.bytes.try_into()?).await?.bytes;
    let stored = tokio::fs::read(directory.join(format!("{:020}.log", first.base.0))).await?;
    let facts = json!({"received": received.len(), "stored": stored.len()});
    class.claim("identical", received == stored, facts)?;
    let sent = eventually("sendfile to be counted", || async {
        let sent = metric(class, broker, "sendfile_bytes_total").await? - before;
        Ok((sent >= received.len().try_into()?).then_some(sent))
    });
    class.note("sendfile", json!({"sent": sent.await?}));
    Ok(())
}

async fn delete(class: &mut Class, broker: BrokerId, log: &TopicPartition) -> Result<()> {
    class.step("delete").await?;
    let before = [(log.clone(), SOUGHT)].into();
    let answers = class.room.observer.admin().delete_records(&before).await?;
    let low_watermark =
        answers.into_values().next().context("The answer lacks the partition")??;
    let oldest = until_oldest(class, broker, log, |base| base > Offset(0)).await?;
    let facts = json!({"low": low_watermark, "base": oldest});
    class.claim("deleted", low_watermark == SOUGHT && oldest < SOUGHT, facts)?;
    class.configure(&log.topic, "retention.bytes", "32768").await?;
    let oldest = until_oldest(class, broker, log, |base| base > SOUGHT).await?;
    let start = class.replica(broker, log).await?.log_start;
    class.claim("retained", start == oldest, json!({"start": start, "base": oldest}))
}

async fn compact(class: &mut Class, broker: BrokerId) -> Result<()> {
    class.step("compaction").await?;
    // A segment holds one batch, so that all but the latest record can be compacted at once.
    let settings = [("segment.bytes", "100"), ("min.cleanable.dirty.ratio", "0")];
    let log = class.topic("prices", &[&[broker]], &settings).await?;
    let producer = producer(class.room.observer.client(&log.topic), &[]).await?;
    for price in ["tea=1", "jam=2", "tea=3", "jam=4", "tea=5", "egg=6"] {
        let key = price.split('=').next().map(str::as_bytes);
        let record = Outgoing { key, ..Outgoing::new(&log.topic, price.as_bytes()) };
        producer.send(record).await?.wait().await?;
    }
    class.note("written", json!({"values": class.values(broker, &log).await?}));
    class.configure(&log.topic, "cleanup.policy", "compact").await?;
    class.event(Lane::Broker(broker), json!({"kind": "compacted", "partition": log})).await?;
    let values = class.values(broker, &log).await?;
    let offsets: Vec<_> =
        class.replica(broker, &log).await?.records.iter().map(|it| it.offset.0).collect();
    let latest_only = values == ["jam=4", "tea=5", "egg=6"] && offsets == [3, 4, 5];
    class.claim("compacted", latest_only, json!({"values": values, "offsets": offsets}))
}

async fn metric(class: &Class, broker: BrokerId, name: &str) -> Result<i64> {
    let value = class.contact(broker)?.metrics().await?.remove(name);
    value.with_context(|| format!("Broker {broker} has no metric {name}"))
}

async fn files(class: &Class, broker: BrokerId, log: &TopicPartition) -> Result<Files> {
    let path = format!("/partitions/{}/{}/segments?offset={SOUGHT}", log.topic, log.partition);
    Ok(serde_json::from_slice(&class.contact(broker)?.page(&path).await?)?)
}

/// Waits until the base offset of the oldest segment passes a test, and gives it.
async fn until_oldest(
    class: &Class,
    broker: BrokerId,
    log: &TopicPartition,
    test: fn(Offset) -> bool,
) -> Result<Offset> {
    eventually("segments to be deleted", || async {
        let segments = files(class, broker, log).await?.segments;
        Ok(segments.first().map(|oldest| oldest.base).filter(|&base| test(base)))
    })
    .await
}
