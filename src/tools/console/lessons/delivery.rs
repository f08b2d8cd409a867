//! The network loses one message, under each of the producer's guarantees.

use anyhow::Result;
use serde_json::json;
use zurau_client::ConnectionOptions;
use zurau_client::cluster::Cluster;
use zurau_client::consumer::{Consumer, ConsumerConfig, Event};
use zurau_client::producer::{Producer, ProducerRecord};
use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_wire::record::Outcome;

use super::LessonRun;
use super::actions::{eventually, numbers, producer};
use crate::console::classroom::properties;
use crate::console::{WAIT_LIMIT, wait_for};
use crate::demo::Loss;

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [c, a, b] = run.pick_brokers().await?;
    let topic = run.topic("delivery", &[&[a, b, c][..]; 4], &[]).await?.topic;

    run.step("at_most_once").await?;
    let values = lose_third(run, a, &topic.partition(0), ("acks", "0"), Loss::Request).await?;
    run.claim("log", values == numbers([1, 2, 4, 5]), json!({"values": values}))?;

    run.step("at_least_once").await?;
    let values = lose_third(run, a, &topic.partition(1), ("acks", "all"), Loss::Answer).await?;
    run.claim("log", values == numbers([1, 2, 3, 3, 4, 5]), json!({"values": values}))?;

    run.step("idempotence").await?;
    let idempotent = ("enable.idempotence", "true");
    let values = lose_third(run, a, &topic.partition(2), idempotent, Loss::Answer).await?;
    run.claim("log", values == numbers(1..=5), json!({"values": values}))?;

    run.step("transaction").await?;
    transact(run, a, &topic.partition(3)).await
}

/// Sends the values 1 to 5, and drops the request or response of the third. Returns the leader's
/// log.
async fn lose_third(
    run: &LessonRun,
    leader: BrokerId,
    partition: &TopicPartition,
    setting: (&str, &str),
    loss: Loss,
) -> Result<Vec<String>> {
    run.focus(partition);
    let client_id = partition.to_string();
    let relayed =
        Cluster::new(run.room.relays.clone(), ConnectionOptions::new(&client_id, WAIT_LIMIT));
    let producer = producer(relayed, &[setting]).await?;
    // Under acks=0 only the log can tell that a record has passed the relay.
    let logged = |number: u32| {
        eventually("a record to reach the log", move || async move {
            let values = run.values(leader, partition).await?;
            Ok(values.contains(&number.to_string()).then_some(values))
        })
    };
    send(&producer, partition, [1, 2]).await?;
    logged(2).await?;
    let lost = run.room.faults.network.lose_next(loss, &client_id);
    send(&producer, partition, [3]).await?;
    wait_for("the message to be lost", lost).await??;
    send(&producer, partition, [4, 5]).await?;
    run.note("sent", json!({"again": producer.metrics().retried_records}));
    logged(5).await
}

async fn transact(run: &LessonRun, leader: BrokerId, partition: &TopicPartition) -> Result<()> {
    run.focus(partition);
    let cluster = run.room.observer.client(&partition.topic);
    let mut producer = producer(cluster, &[("transactional.id", &partition.topic)]).await?;
    run.commit(partition, 1..=1).await?;
    producer.begin_transaction()?;
    send(&producer, partition, [2, 3]).await?;
    let open = run.replica(leader, partition).await?;
    let facts =
        json!({"start": open.log_start, "lso": open.last_stable, "hw": open.high_watermark});
    let apart = open.log_start < open.last_stable && open.last_stable < open.high_watermark;
    run.claim("open", apart, facts)?;
    producer.end_transaction(Outcome::Abort).await?;
    producer.begin_transaction()?;
    send(&producer, partition, [4, 5]).await?;
    producer.end_transaction(Outcome::Commit).await?;

    for (level, expected) in
        [("read_uncommitted", numbers(1..=5)), ("read_committed", numbers([1, 4, 5]))]
    {
        let values = wait_for("the last record", consume(run, partition, level)).await??;
        run.claim("read", values == expected, json!({"level": level, "values": values}))?;
    }
    Ok(())
}

async fn send<const COUNT: usize>(
    producer: &Producer,
    id: &TopicPartition,
    values: [u32; COUNT],
) -> Result<()> {
    for value in numbers(values) {
        let record = ProducerRecord::new(&id.topic, value.as_bytes());
        producer
            .send(ProducerRecord { partition: Some(id.partition), ..record })
            .await?
            .wait()
            .await?;
    }
    Ok(())
}

/// What a consumer is handed, up to the value 5.
async fn consume(run: &LessonRun, partition: &TopicPartition, level: &str) -> Result<Vec<String>> {
    let settings = [("isolation.level", level), ("auto.offset.reset", "earliest")];
    let config = ConsumerConfig::take_from(&mut properties(&settings))?;
    let cluster = run.room.observer.client(level);
    let mut consumer = Consumer::assign(cluster, config, vec![partition.clone()]);
    let mut values = Vec::new();
    while values.last().is_none_or(|last| last != "5") {
        if let Event::Records(fetched) = consumer.poll().await? {
            for record in fetched.records() {
                values.extend(record?.value.map(|it| String::from_utf8_lossy(it).into_owned()));
            }
        }
    }
    Ok(values)
}
