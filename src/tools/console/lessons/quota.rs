//! A producer and then a consumer are held to a rate, and a backlog builds and drains.

use std::convert::Infallible;
use std::iter::repeat_n;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use tokio::time::sleep;
use zurau_client::producer::Acks;
use zurau_zk::{ConfigEntity, EntityConfig, QuotaName};

use super::LessonRun;
use super::actions::RawProducer;
use crate::console::{until, wait_for};

/// A record has one kilobyte, so that records per second equal kilobytes per second.
const RECORD_BYTES: usize = 1000;
const BATCH: u64 = 10;
const PRODUCER_QUOTA: u64 = 50;
const CONSUMER_QUOTA: u64 = 20;
const MEASURING: Duration = Duration::from_secs(3);

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [_, broker, _] = run.pick_brokers().await?;
    run.add_facts(json!({"producer_quota": PRODUCER_QUOTA, "consumer_quota": CONSUMER_QUOTA}));
    let partition = run.topic("flood", &[&[broker]], &[]).await?;

    run.step("producer").await?;
    let mut raw_producer = run.raw_producer(broker, &partition).await?;
    let began = Instant::now();
    for _ in 0..20 {
        write(&mut raw_producer).await?;
    }
    run.note("free", json!({"rate": rate(20 * BATCH, began)}));
    limit(run, &partition.topic, "producer_byte_rate", Some(PRODUCER_QUOTA)).await?;
    let burst = wait_for("the producer to be throttled", spend_burst(&mut raw_producer)).await??;
    run.note("burst", json!({"burst": burst}));
    let (began, mut written) = (Instant::now(), 0);
    while began.elapsed() < MEASURING {
        written += write(&mut raw_producer).await?;
    }
    let held = rate(written, began);
    let facts = json!({"rate": held, "ms": raw_producer.throttle_ms});
    run.claim("producer", held <= PRODUCER_QUOTA * 3 / 2, facts)?;
    limit(run, &partition.topic, "producer_byte_rate", None).await?;

    run.step("consumer").await?;
    let partition = run.topic("backlog", &[&[broker]], &[]).await?;
    let (topics, client) = ([partition.topic.clone()], format!("{}-reader", partition.topic));
    limit(run, &client, "consumer_byte_rate", Some(CONSUMER_QUOTA)).await?;
    let settings = [("client.id", &client[..]), ("group.id", &client), ("fetch.max.bytes", "1")];
    run.room.add_reader(&topics, &settings)?;
    let (mut raw_producer, mut written) = (run.raw_producer(broker, &partition).await?, 0);
    let read =
        |run: &LessonRun| run.room.scene.borrow().readers.get(&client).map_or(0, |it| it.records);
    // The consumer may first burst through some seconds' worth of unused quota.
    while written < 30 * CONSUMER_QUOTA {
        written += write(&mut raw_producer).await?;
    }
    until_read(run, &client, 12 * CONSUMER_QUOTA).await?;
    let (began, read_before) = (Instant::now(), read(run));
    let lag_before = written - read_before;
    while began.elapsed() < MEASURING {
        written += write(&mut raw_producer).await?;
        sleep(Duration::from_millis(100)).await;
    }
    let held = rate(read(run) - read_before, began);
    run.claim("consumer", held <= CONSUMER_QUOTA * 3 / 2, json!({"rate": held}))?;
    let lag = written - read(run);
    run.claim("backlog", lag > lag_before, json!({"before": lag_before, "lag": lag}))?;

    run.step("drain").await?;
    let (began, lag) = (Instant::now(), written - read(run));
    limit(run, &client, "consumer_byte_rate", None).await?;
    until_read(run, &client, written).await?;
    run.note("drained", json!({"lag": lag, "ms": began.elapsed().as_millis()}));
    run.claim("complete", read(run) == written, json!({"written": written, "read": read(run)}))?;
    run.room.remove_readers(1).await;
    Ok(())
}

/// Writes one batch, which must be taken, and gives the number of its records.
async fn write(raw_producer: &mut RawProducer) -> Result<u64> {
    raw_producer.write(Acks::Leader, repeat_n("x".repeat(RECORD_BYTES), BATCH as usize)).await??;
    Ok(BATCH)
}

/// Writes until the broker first throttles, and returns the number of records written.
async fn spend_burst(raw_producer: &mut RawProducer) -> Result<u64> {
    let mut written = 0;
    while raw_producer.throttle_ms == 0 {
        written += write(raw_producer).await?;
    }
    Ok(written)
}

async fn until_read(run: &LessonRun, client: &str, records: u64) -> Result<()> {
    let enough = until(&run.room.scene, |scene| {
        scene.readers.get(client).is_some_and(|reader| reader.records >= records).then_some(())
    });
    wait_for("the consumer to read on", enough).await
}

fn rate(records: u64, began: Instant) -> u64 {
    (records as f64 / began.elapsed().as_secs_f64()).round() as u64
}

/// Sets a client's quota, in kilobytes each second, as `kafka-configs` does; or lifts it.
async fn limit(run: &LessonRun, client: &str, quota: &str, rate: Option<u64>) -> Result<()> {
    let entity = ConfigEntity::Client(QuotaName::Named(client.to_owned()));
    let edit = |config: &mut EntityConfig| {
        config.remove(quota);
        config
            .extend(rate.map(|rate| (quota.to_owned(), (rate * RECORD_BYTES as u64).to_string())));
        Ok::<_, Infallible>(())
    };
    Ok(run.room.observer.zookeeper()?.edit_config(&entity, edit).await??)
}
