//! How a producer finds a leader, and how it chooses a partition.

use anyhow::Result;
use itertools::Itertools;
use serde_json::json;
use zurau_client::ConnectionOptions;
use zurau_client::cluster::{Cluster, Topics};
use zurau_client::producer::{Acks, Partitioner, Producer, ProducerConfig, ProducerRecord};
use zurau_wire::config::Properties;
use zurau_wire::ids::TopicName;

use super::LessonRun;
use super::actions::{error_name, producer};
use crate::console::WAIT_LIMIT;

const NAMES: [&str; 6] = ["ann", "bob", "eve", "ann", "bob", "eve"];

/// Partition 0 for keys that begin with `vip`, and the last one for everybody else.
struct VipsFirst;

impl Partitioner for VipsFirst {
    fn partition(&mut self, record: &ProducerRecord, available: &[bool]) -> Option<i32> {
        let is_vip = record.key.is_some_and(|key| key.starts_with(b"vip"));
        if is_vip { Some(0) } else { (available.len() - 1).try_into().ok() }
    }
}

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [c, a, b] = run.pick_brokers().await?;
    let first = run.topic("keys", &[&[a, b], &[b, c], &[c, a]], &[]).await?;
    let topic = &first.topic;
    let options = ConnectionOptions::new(topic.as_str(), WAIT_LIMIT);
    let only_b = Cluster::new(vec![run.broker_client(b)?.address], options);

    run.step("metadata").await?;
    let answer = run.raw_producer(b, &first).await?.write(Acks::Leader, ["x"]).await?;
    run.claim("not_leader", answer.is_err(), json!({"answer": error_name(&answer)}))?;
    let metadata = run.broker_client(b)?.admin.metadata_at(b, Topics::All).await?;
    let leader = metadata.leader(&first)?;
    let address = metadata.brokers.get(&leader).map(|broker| broker.address.to_string());
    run.claim("metadata", leader == a, json!({"leader": leader, "address": address}))?;
    let plain = producer(only_b.clone(), &[]).await?;
    let placed = place(&plain, topic, Some(0), &[None]).await?;
    let stored = run.values(a, &first).await?.len();
    run.claim("found", placed == [0] && stored == 1, json!({"count": stored}))?;

    run.step("explicit").await?;
    let mut config = ProducerConfig::take_from(&mut Properties::new())?;
    config.partitioner = Box::new(VipsFirst);
    let custom = Producer::connect(only_b.clone(), config).await?;
    let keys = ["vip-ann", "bob", "vip-eve"].map(Some);
    let placed = place(&custom, topic, None, &keys).await?;
    run.claim("keys", placed == [0, 2, 0], json!({"keys": keys, "placed": placed}))?;
    let placed = place(&custom, topic, Some(1), &keys).await?;
    run.claim("explicit", placed == [1, 1, 1], json!({"placed": placed}))?;

    run.step("sticky").await?;
    let lingering = producer(only_b.clone(), &[("linger.ms", "60000")]).await?;
    let placed = place(&lingering, topic, None, &[None; 6]).await?;
    let batches = lingering.metrics().batches;
    let facts = json!({"placed": placed, "batches": batches});
    run.claim("sticky", placed.iter().all_equal() && batches == 1, facts)?;
    let settings = [("linger.ms", "60000"), ("partitioner.class", "RoundRobinPartitioner")];
    let dealing = producer(only_b.clone(), &settings).await?;
    let placed = place(&dealing, topic, None, &[None; 6]).await?;
    let facts = json!({"placed": placed, "batches": dealing.metrics().batches});
    run.claim("round_robin", placed.iter().counts().values().eq(&[2; 3]), facts)?;

    run.step("hash").await?;
    let keys = NAMES.map(Some);
    let before = place(&plain, topic, None, &keys).await?;
    run.claim("keys", before[..3] == before[3..], json!({"keys": keys, "placed": before}))?;
    run.room.observer.admin().grow_topic(topic, 4, Some(&[vec![a, b]])).await?;
    run.until_known(topic, 4).await?;
    let after = place(&producer(only_b, &[]).await?, topic, None, &keys).await?;
    run.claim("grown", after != before, json!({"placed": after}))
}

/// Sends a record for each key, all at once, and gives the partitions that they went to.
async fn place(
    producer: &Producer,
    topic: &TopicName,
    partition: Option<i32>,
    keys: &[Option<&str>],
) -> Result<Vec<i32>> {
    let mut deliveries = Vec::new();
    for key in keys {
        let record = ProducerRecord::new(topic, key.unwrap_or("x").as_bytes());
        let key = key.map(str::as_bytes);
        deliveries.push(producer.send(ProducerRecord { partition, key, ..record }).await?);
    }
    producer.flush().await;
    let mut partitions = Vec::new();
    for delivery in deliveries {
        partitions.push(delivery.wait().await?.partition);
    }
    Ok(partitions)
}
