//! A producer and then a consumer are held to a rate, and a backlog builds and drains.

use std::convert::Infallible;
use std::iter::repeat_n;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use tokio::time::sleep;
use zurau_client::producer::Acks;
use zurau_zk::{ConfigEntity, EntityConfig, QuotaName};

use super::Class;
use super::acts::Pen;
use crate::console::{patiently, until};

/// Records have a kilobyte each, so that both are counted in one number.
const RECORD_BYTES: usize = 1000;
const BATCH: u64 = 10;
const PRODUCER_QUOTA: u64 = 50;
const CONSUMER_QUOTA: u64 = 20;
const MEASURING: Duration = Duration::from_secs(3);

pub async fn teach(class: &mut Class) -> Result<()> {
    let [_, broker, _] = class.cast().await?;
    class.know(json!({"producer_quota": PRODUCER_QUOTA, "consumer_quota": CONSUMER_QUOTA}));
    let partition = class.topic("flood", &[&[broker]], &[]).await?;

    class.step("producer").await?;
    let mut pen = class.pen(broker, &partition).await?;
    let began = Instant::now();
    for _ in 0..20 {
        write(&mut pen).await?;
    }
    class.note("free", json!({"rate": rate(20 * BATCH, began)}));
    limit(class, &partition.topic, "producer_byte_rate", Some(PRODUCER_QUOTA)).await?;
    let burst = patiently("the producer to be throttled", spend_burst(&mut pen)).await??;
    class.note("burst", json!({"burst": burst}));
    let (began, mut written) = (Instant::now(), 0);
    while began.elapsed() < MEASURING {
        written += write(&mut pen).await?;
    }
    let held = rate(written, began);
    let facts = json!({"rate": held, "ms": pen.throttle_ms});
    class.claim("producer", held <= PRODUCER_QUOTA * 3 / 2, facts)?;
    limit(class, &partition.topic, "producer_byte_rate", None).await?;

    class.step("consumer").await?;
    let partition = class.topic("backlog", &[&[broker]], &[]).await?;
    let (topics, client) = ([partition.topic.clone()], format!("{}-reader", partition.topic));
    limit(class, &client, "consumer_byte_rate", Some(CONSUMER_QUOTA)).await?;
    let settings = [("client.id", &client[..]), ("group.id", &client), ("fetch.max.bytes", "1")];
    class.room.add_reader(&topics, &settings)?;
    let (mut pen, mut written) = (class.pen(broker, &partition).await?, 0);
    let read =
        |class: &Class| class.room.scene.borrow().readers.get(&client).map_or(0, |it| it.records);
    // The consumer may first use up what it has saved: some seconds' worth of its quota.
    while written < 30 * CONSUMER_QUOTA {
        written += write(&mut pen).await?;
    }
    until_read(class, &client, 12 * CONSUMER_QUOTA).await?;
    let (began, read_before) = (Instant::now(), read(class));
    let lag_before = written - read_before;
    while began.elapsed() < MEASURING {
        written += write(&mut pen).await?;
        sleep(Duration::from_millis(100)).await;
    }
    let held = rate(read(class) - read_before, began);
    class.claim("consumer", held <= CONSUMER_QUOTA * 3 / 2, json!({"rate": held}))?;
    let lag = written - read(class);
    class.claim("backlog", lag > lag_before, json!({"before": lag_before, "lag": lag}))?;

    class.step("drain").await?;
    let (began, lag) = (Instant::now(), written - read(class));
    limit(class, &client, "consumer_byte_rate", None).await?;
    until_read(class, &client, written).await?;
    class.note("drained", json!({"lag": lag, "ms": began.elapsed().as_millis()}));
    class.claim(
        "complete",
        read(class) == written,
        json!({"written": written, "read": read(class)}),
    )?;
    class.room.remove_readers(1).await;
    Ok(())
}

/// Writes one batch, which must be taken, and gives the number of its records.
async fn write(pen: &mut Pen) -> Result<u64> {
    pen.write(Acks::Leader, repeat_n("x".repeat(RECORD_BYTES), BATCH as usize)).await??;
    Ok(BATCH)
}

/// Writes until the broker first asks for a pause, and gives how much that took.
async fn spend_burst(pen: &mut Pen) -> Result<u64> {
    let mut written = 0;
    while pen.throttle_ms == 0 {
        written += write(pen).await?;
    }
    Ok(written)
}

async fn until_read(class: &Class, client: &str, records: u64) -> Result<()> {
    let enough = until(&class.room.scene, |scene| {
        scene.readers.get(client).is_some_and(|reader| reader.records >= records).then_some(())
    });
    patiently("the consumer to read on", enough).await
}

fn rate(records: u64, began: Instant) -> u64 {
    (records as f64 / began.elapsed().as_secs_f64()).round() as u64
}

/// Sets a client's quota, in kilobytes each second, as `kafka-configs` does; or lifts it.
async fn limit(class: &Class, client: &str, quota: &str, rate: Option<u64>) -> Result<()> {
    let entity = ConfigEntity::Client(QuotaName::Named(client.to_owned()));
    let edit = |config: &mut EntityConfig| {
        config.remove(quota);
        config
            .extend(rate.map(|rate| (quota.to_owned(), (rate * RECORD_BYTES as u64).to_string())));
        Ok::<_, Infallible>(())
    };
    Ok(class.room.observer.zookeeper()?.edit_config(&entity, edit).await??)
}
