//! `pipeline.py` on zurau's own consumer and producer, with the same arguments and output.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, timeout_at};
use zurau_client::ConnectionOptions;
use zurau_client::cluster::Cluster;
use zurau_client::consumer::{Consumer, ConsumerConfig, Event, Offsets, Subscription};
use zurau_client::producer::{Producer, ProducerConfig, ProducerRecord};
use zurau_wire::ids::TopicName;
use zurau_wire::record::Outcome;

const WAIT_LIMIT: Duration = Duration::from_secs(60);
const GATHERING: Duration = Duration::from_millis(50);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [bootstrap, name, source, sink] = arguments.as_array().context("expected 4 arguments")?;
    let brokers = bootstrap.split(',').map(str::parse).collect::<Result<_, _>>()?;
    let cluster = Cluster::new(brokers, ConnectionOptions::new(name, WAIT_LIMIT));
    let settings = [
        ("transactional.id", name.as_str()),
        ("group.id", name),
        ("group.instance.id", name),
        ("enable.auto.commit", "false"),
        ("auto.offset.reset", "earliest"),
    ];
    let mut settings = settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into();

    // The producer comes first: it settles its predecessor's transaction, and so the offsets.
    let config = ProducerConfig::take_from(&mut settings)?;
    let mut producer = Producer::connect(cluster.clone(), config).await?;
    let config = ConsumerConfig::take_from(&mut settings)?;
    let subscription = Subscription::Topics(vec![source.parse()?]);
    let mut consumer = Consumer::subscribe(cluster, config, subscription)?;
    let sink: TopicName = sink.parse()?;
    for round in 0.. {
        let copies = gather(&mut consumer).await?;
        let ends = consumer.positions();
        if round % 2 == 1 {
            let ahead = ends.iter().map(|(id, &end)| (id.clone(), end + 1_000_000)).collect();
            write(&mut producer, &sink, &[b"poison".into()], name, &ahead).await?;
            producer.end_transaction(Outcome::Abort).await?;
        }
        write(&mut producer, &sink, &copies, name, &ends).await?;
        producer.end_transaction(Outcome::Commit).await?;
        println!("committed");
    }
    Ok(())
}

/// The copies of at least one record.
async fn gather(consumer: &mut Consumer) -> Result<Vec<Vec<u8>>> {
    let mut copies = Vec::new();
    while copies.is_empty() {
        let deadline = Instant::now() + GATHERING;
        while let Ok(event) = timeout_at(deadline, consumer.poll()).await {
            match event? {
                Event::Records(batch) => {
                    for record in batch.records() {
                        copies.push([b"copy of ", record?.value.unwrap_or_default()].concat());
                    }
                }
                // The partitions are read again from the group's offsets.
                Event::Revoked(_) | Event::Lost(_) => copies.clear(),
                Event::Assigned(_) | Event::Delayed(_) => {}
            }
        }
    }
    Ok(copies)
}

async fn write(
    producer: &mut Producer,
    sink: &TopicName,
    values: &[Vec<u8>],
    group: &str,
    offsets: &Offsets,
) -> Result<()> {
    producer.begin_transaction()?;
    for value in values {
        producer
            .send(ProducerRecord { key: Some(value), ..ProducerRecord::new(sink, value) })
            .await?;
    }
    Ok(producer.send_offsets(group, offsets).await?)
}
