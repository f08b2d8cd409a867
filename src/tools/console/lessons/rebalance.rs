//! Consumers come and go: who reads which partition, and from which offset.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::timeout;
use zurau_client::consumer::{Consumer, ConsumerConfig, Event, Group, Start, Subscription};
use zurau_wire::ids::{Offset, TopicName, TopicPartition};

use super::Class;
use super::acts::eventually;
use crate::console::classroom::properties;
use crate::console::{patiently, until};

const PARTITIONS: usize = 6;
const ONE_POLL: Duration = Duration::from_millis(50);

/// Each partition's consumer.
type Owners = BTreeMap<TopicPartition, String>;

pub async fn teach(class: &mut Class) -> Result<()> {
    let [c, a, b] = class.cast().await?;
    let replicas: [&[_]; 3] = [&[a, b], &[b, c], &[c, a]];
    let second = class.topic("pay", &replicas, &[]).await?.topic;
    let topics = [class.topic("cart", &replicas, &[]).await?.topic, second];
    class.know(json!({"topics": topics}));

    class.step("range").await?;
    let owners = join(class, &topics, "RangeAssignor", 2).await?;
    class.claim("shares", shares(&owners) == [4, 2], told(&owners))?;
    class.room.remove_readers(2).await;

    class.step("round_robin").await?;
    let two = join(class, &topics, "RoundRobinAssignor", 2).await?;
    class.claim("shares", shares(&two) == [3, 3], told(&two))?;
    let three = join(class, &topics, "RoundRobinAssignor", 1).await?;
    class.note("shares", told(&three));
    class.claim("joined", moved(&two, &three) == 4, json!({"moved": moved(&two, &three)}))?;
    class.room.remove_readers(3).await;

    class.step("sticky").await?;
    let two = join(class, &topics, "StickyAssignor", 2).await?;
    let three = join(class, &topics, "StickyAssignor", 1).await?;
    class.claim("shares", shares(&three) == [2, 2, 2], told(&three))?;
    class.claim("joined", moved(&two, &three) == 2, json!({"moved": moved(&two, &three)}))?;
    class.room.remove_readers(1).await;
    let two = settled(class).await?;
    class.claim("left", moved(&three, &two) == 2, json!({"moved": moved(&three, &two)}))?;
    class.room.remove_readers(2).await;

    offsets(class, &topics[0].partition(0)).await
}

async fn offsets(class: &mut Class, partition: &TopicPartition) -> Result<()> {
    let group = format!("{}-billing", partition.topic);
    class.step("reset").await?;
    for number in 0..10 {
        class.commit(partition, number..=number).await?;
    }
    let mut earliest = member(class, partition, &group, "earliest")?;
    let first = next_offset(&mut earliest, partition, None).await?;
    class.claim("reset", first == Offset(0), json!({"reset": "earliest", "offset": first}))?;
    let mut latest = member(class, partition, &format!("{group}-late"), "latest")?;
    let start = start_of(&mut latest, partition).await?;
    class.claim("reset", start == Offset(10), json!({"reset": "latest", "offset": start}))?;
    latest.close().await?;

    class.step("commit").await?;
    while next_offset(&mut earliest, partition, None).await? < Offset(7) {}
    earliest.commit([(partition.clone(), Offset(6))].into()).await?;
    earliest.close().await?;
    let lag = eventually("the group's lag", || async {
        let known = class.room.observer.groups.borrow();
        Ok(known.known.get(&group).map(|group| group.lag).filter(|&lag| lag > 0))
    });
    let lag = lag.await?;
    class.claim("lag", lag == 4, json!({"lag": lag}))?;
    let mut successor = member(class, partition, &group, "earliest")?;
    let first = next_offset(&mut successor, partition, None).await?;
    class.claim("resumed", first == Offset(6), json!({"offset": first}))?;
    successor.close().await?;

    class.step("outside").await?;
    let mut seeker = member(class, partition, &group, "earliest")?;
    let first = next_offset(&mut seeker, partition, Some(Offset(8))).await?;
    seeker.close().await?;
    class.claim("resumed", first == Offset(8), json!({"offset": first}))?;
    let committed = Group::new(&class.room.observer.client(&group), &group).committed().await?;
    let committed = committed.get(partition);
    class.claim("unaware", committed == Some(&Offset(6)), json!({"offset": committed}))
}

/// Adds consumers to the group of this assignor, and waits for the rebalance.
async fn join(class: &Class, topics: &[TopicName], assignor: &str, count: usize) -> Result<Owners> {
    let group = format!("{}-{}", topics[0], assignor.trim_end_matches("Assignor").to_lowercase());
    let settings = [("group.id", &group[..]), ("partition.assignment.strategy", assignor)];
    for _ in 0..count {
        class.room.add_reader(topics, &settings)?;
    }
    settled(class).await
}

/// Waits until every consumer has something, and every partition has exactly one.
async fn settled(class: &Class) -> Result<Owners> {
    let settled = until(&class.room.scene, |scene| {
        let mut owned = Vec::new();
        for (name, reader) in &scene.readers {
            let share = reader.partitions.as_ref().filter(|share| !share.is_empty())?;
            owned.extend(share.iter().map(|partition| (partition.clone(), name.clone())));
        }
        let owners: Owners = owned.iter().cloned().collect();
        (owned.len() == PARTITIONS && owners.len() == PARTITIONS).then_some(owners)
    });
    patiently("the group to rebalance", settled).await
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
fn member(class: &Class, id: &TopicPartition, group: &str, reset: &str) -> Result<Consumer> {
    let settings =
        [("group.id", group), ("auto.offset.reset", reset), ("enable.auto.commit", "false")];
    let config = ConsumerConfig::take_from(&mut properties(&settings))?;
    let subscription = Subscription::Topics(vec![id.topic.clone()]);
    Ok(Consumer::subscribe(class.room.observer.client(group), config, subscription)?)
}

/// The offset of the next batch. `own` is where to seek when the partition is assigned.
async fn next_offset(
    consumer: &mut Consumer,
    partition: &TopicPartition,
    own: Option<Offset>,
) -> Result<Offset> {
    loop {
        match (patiently("a record", consumer.poll()).await??, own) {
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
    patiently("the consumer's position", decided).await
}
