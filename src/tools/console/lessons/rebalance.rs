//! Consumers come and go: who reads which partition, and from which offset.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::timeout;
use zurau_client::consumer::{Consumer, ConsumerConfig, Event, Group, Start, Subscription};
use zurau_wire::ids::{Offset, TopicName, TopicPartition};

use super::LessonRun;
use super::actions::eventually;
use crate::console::classroom::properties;
use crate::console::{until, wait_for};

const PARTITIONS: usize = 6;
const ONE_POLL: Duration = Duration::from_millis(50);

/// Each partition's consumer.
type Owners = BTreeMap<TopicPartition, String>;

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [c, a, b] = run.pick_brokers().await?;
    let replicas: [&[_]; 3] = [&[a, b], &[b, c], &[c, a]];
    let second = run.topic("pay", &replicas, &[]).await?.topic;
    let topics = [run.topic("cart", &replicas, &[]).await?.topic, second];
    run.add_facts(json!({"topics": topics}));

    run.step("range").await?;
    let owners = join(run, &topics, "RangeAssignor", 2).await?;
    run.claim("shares", shares(&owners) == [4, 2], told(&owners))?;
    run.room.remove_readers(2).await;

    run.step("round_robin").await?;
    let two = join(run, &topics, "RoundRobinAssignor", 2).await?;
    run.claim("shares", shares(&two) == [3, 3], told(&two))?;
    let three = join(run, &topics, "RoundRobinAssignor", 1).await?;
    run.note("shares", told(&three));
    run.claim("joined", moved(&two, &three) == 4, json!({"moved": moved(&two, &three)}))?;
    run.room.remove_readers(3).await;

    run.step("sticky").await?;
    let two = join(run, &topics, "StickyAssignor", 2).await?;
    let three = join(run, &topics, "StickyAssignor", 1).await?;
    run.claim("shares", shares(&three) == [2, 2, 2], told(&three))?;
    run.claim("joined", moved(&two, &three) == 2, json!({"moved": moved(&two, &three)}))?;
    run.room.remove_readers(1).await;
    let two = settled(run).await?;
    run.claim("left", moved(&three, &two) == 2, json!({"moved": moved(&three, &two)}))?;
    run.room.remove_readers(2).await;

    offsets(run, &topics[0].partition(0)).await
}

async fn offsets(run: &mut LessonRun, partition: &TopicPartition) -> Result<()> {
    let group = format!("{}-billing", partition.topic);
    run.step("reset").await?;
    for number in 0..10 {
        run.commit(partition, number..=number).await?;
    }
    let mut earliest = member(run, partition, &group, "earliest")?;
    let first = next_offset(&mut earliest, partition, None).await?;
    run.claim("reset", first == Offset(0), json!({"reset": "earliest", "offset": first}))?;
    let mut latest = member(run, partition, &format!("{group}-late"), "latest")?;
    let start = start_of(&mut latest, partition).await?;
    run.claim("reset", start == Offset(10), json!({"reset": "latest", "offset": start}))?;
    latest.close().await?;

    run.step("commit").await?;
    while next_offset(&mut earliest, partition, None).await? < Offset(7) {}
    earliest.commit([(partition.clone(), Offset(6))].into()).await?;
    earliest.close().await?;
    let lag = eventually("the group's lag", || async {
        let known = run.room.observer.groups.borrow();
        Ok(known.known.get(&group).map(|group| group.lag).filter(|&lag| lag > 0))
    });
    let lag = lag.await?;
    run.claim("lag", lag == 4, json!({"lag": lag}))?;
    let mut successor = member(run, partition, &group, "earliest")?;
    let first = next_offset(&mut successor, partition, None).await?;
    run.claim("resumed", first == Offset(6), json!({"offset": first}))?;
    successor.close().await?;

    run.step("outside").await?;
    let mut seeker = member(run, partition, &group, "earliest")?;
    let first = next_offset(&mut seeker, partition, Some(Offset(8))).await?;
    seeker.close().await?;
    run.claim("resumed", first == Offset(8), json!({"offset": first}))?;
    let committed = Group::new(&run.room.observer.client(&group), &group).committed().await?;
    let committed = committed.get(partition);
    run.claim("unaware", committed == Some(&Offset(6)), json!({"offset": committed}))
}

/// Adds consumers to the group of this assignor, and waits for the rebalance.
async fn join(
    run: &LessonRun,
    topics: &[TopicName],
    assignor: &str,
    count: usize,
) -> Result<Owners> {
    let group = format!("{}-{}", topics[0], assignor.trim_end_matches("Assignor").to_lowercase());
    let settings = [("group.id", &group[..]), ("partition.assignment.strategy", assignor)];
    for _ in 0..count {
        run.room.add_reader(topics, &settings)?;
    }
    settled(run).await
}

/// Waits until every consumer has something, and every partition has exactly one.
async fn settled(run: &LessonRun) -> Result<Owners> {
    let settled = until(&run.room.scene, |scene| {
        let mut owned = Vec::new();
        for (name, reader) in &scene.readers {
            let share = reader.partitions.as_ref().filter(|share| !share.is_empty())?;
            owned.extend(share.iter().map(|partition| (partition.clone(), name.clone())));
        }
        let owners: Owners = owned.iter().cloned().collect();
        (owned.len() == PARTITIONS && owners.len() == PARTITIONS).then_some(owners)
    });
    wait_for("the group to rebalance", settled).await
}

fn shares(owners: &Owners) -> Vec<usize> {
    owners.values().sorted().dedup_with_count().map(|(count, _)| count).collect()
}

fn moved(before: &Owners, after: &Owners) -> usize {
    before.values().zip(after.values()).filter(|(before, after)| before != after).count()
}

fn told(owners: &Owners) -> Value {
    let by_owner = owners.iter().map(|(partition, owner)| (owner, partition)).into_group_map();
    let mut lines = by_owner.iter().sorted().map(|(owner, share)| {
        format!("{owner}: {}", share.iter().map(|partition| format!("`{partition}`")).join(" "))
    });
    json!({"shares": lines.join("; ")})
}

/// A consumer that commits only when it is told to.
fn member(run: &LessonRun, id: &TopicPartition, group: &str, reset: &str) -> Result<Consumer> {
    let settings =
        [("group.id", group), ("auto.offset.reset", reset), ("enable.auto.commit", "false")];
    let config = ConsumerConfig::take_from(&mut properties(&settings))?;
    let subscription = Subscription::Topics(vec![id.topic.clone()]);
    Ok(Consumer::subscribe(run.room.observer.client(group), config, subscription)?)
}

/// The offset of the next batch. `own` is where to seek when the partition is assigned.
async fn next_offset(
    consumer: &mut Consumer,
    partition: &TopicPartition,
    own: Option<Offset>,
) -> Result<Offset> {
    loop {
        match (wait_for("a record", consumer.poll()).await??, own) {
            (Event::Assigned(_), Some(own)) => consumer.seek(partition, Start::Offset(own))?,
            (Event::Records(fetched), _) => {
                return Ok(fetched.records().next().context("A batch is empty")??.offset);
            }
            _ => {}
        }
    }
}

/// Where a consumer that has nothing to read has decided to start.
async fn start_of(consumer: &mut Consumer, partition: &TopicPartition) -> Result<Offset> {
    let decided = async {
        loop {
            let _ = timeout(ONE_POLL, consumer.poll()).await;
            if let Some(&offset) = consumer.positions().get(partition) {
                return offset;
            }
        }
    };
    wait_for("the consumer's position", decided).await
}
