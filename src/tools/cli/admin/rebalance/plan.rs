//! A plan as the user sees it, and its division into batches.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{DecimalBytes, HumanDuration};
use itertools::Itertools;
use serde::Serialize;
use zurau_client::cluster::{Metadata, PartitionMetadata};
use zurau_wire::ids::{BrokerId, TopicPartition};

use super::Goal;
use crate::cli::admin::reassign::brokers::plural;

/// How many moves the text lists.
const LISTED: usize = 20;
/// A batch gives each broker about this long to copy at the throttle. What a batch has copied is
/// lost if it is cancelled, and until its end the old and the new replicas both take up room.
const BATCH_SECONDS: u64 = 60;
/// A batch is noted in one setting, which older versions of DescribeConfigs limit to 32 kB.
const BATCH_PARTITIONS: usize = 200;
const BATCH_TOPICS: usize = 50;

/// As JSON, this is also a plan for `reassign-partitions`.
#[derive(Serialize)]
pub struct Plan {
    brokers: Vec<BrokerChange>,
    #[serde(rename = "partitions")]
    pub moves: Vec<Move>,
    /// How many partitions get another leader.
    elections: usize,
    pub bytes_to_copy: u64,
    throttle: u64,
    /// How long the busiest broker needs at the throttle.
    pub seconds: f64,
}

#[derive(Serialize)]
struct BrokerChange {
    id: BrokerId,
    rack: Option<String>,
    before: Load,
    after: Load,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Load {
    replicas: usize,
    leaders: usize,
    bytes: u64,
}

#[derive(Clone, Serialize)]
pub struct Move {
    #[serde(flatten)]
    pub id: TopicPartition,
    pub from: Vec<BrokerId>,
    #[serde(rename = "replicas")]
    pub to: Vec<BrokerId>,
    /// The size of one replica.
    bytes: u64,
    #[serde(skip)]
    leader: BrokerId,
}

impl Move {
    fn added(&self) -> impl Iterator<Item = BrokerId> {
        self.to.iter().copied().filter(|id| !self.from.contains(id))
    }

    pub fn bytes_to_copy(&self) -> u64 {
        self.bytes * self.added().count() as u64
    }
}

/// The bytes that each broker sends and receives for some moves.
#[derive(Default)]
pub struct Traffic {
    sent: BTreeMap<BrokerId, u64>,
    pub received: BTreeMap<BrokerId, u64>,
}

impl Traffic {
    pub fn of(moves: &[Move]) -> Self {
        let mut traffic = Self::default();
        moves.iter().for_each(|it| traffic.add(it));
        traffic
    }

    fn add(&mut self, next: &Move) {
        *self.sent.entry(next.leader).or_default() += next.bytes_to_copy();
        next.added().for_each(|id| *self.received.entry(id).or_default() += next.bytes);
    }

    fn has_room(&self, next: &Move, limit: u64) -> bool {
        let fits = |so_far: Option<&u64>, more| so_far.unwrap_or(&0) + more <= limit;
        fits(self.sent.get(&next.leader), next.bytes_to_copy())
            && next.added().all(|id| fits(self.received.get(&id), next.bytes))
    }

    fn busiest(&self) -> u64 {
        self.sent.values().chain(self.received.values()).copied().max().unwrap_or(0)
    }
}

/// Takes the next batch out of `moves`, in which those with most to copy come first. Copies of
/// like size thus run side by side, and no broker waits long for another.
pub fn take_batch(moves: &mut Vec<Move>, throttle: u64) -> Vec<Move> {
    let largest = moves.first().map_or(0, Move::bytes_to_copy);
    let limit = throttle.saturating_mul(BATCH_SECONDS).max(largest);
    let (mut traffic, mut topics) = (Traffic::default(), BTreeSet::new());
    let batch = moves.extract_if(.., |next| {
        let is_taken = (topics.len() < BATCH_TOPICS || topics.contains(&next.id.topic))
            && traffic.has_room(next, limit);
        if is_taken {
            traffic.add(next);
            topics.insert(next.id.topic.clone());
        }
        is_taken
    });
    batch.take(BATCH_PARTITIONS).collect()
}

impl Plan {
    /// `placed` has every partition, with its size and the replicas that it is to have.
    pub fn new<'a>(
        goal: &Goal,
        metadata: &Metadata,
        throttle: u64,
        placed: impl Iterator<Item = ((TopicPartition, &'a PartitionMetadata), u64, Vec<BrokerId>)>,
    ) -> Self {
        let idle = |&id| (id, [Load::default(); 2]);
        let mut loads: BTreeMap<_, _> = metadata.brokers.keys().map(idle).collect();
        let (mut moves, mut elections) = (Vec::new(), 0);
        for ((id, now), bytes, to) in placed {
            let next_leader = if goal.covers(&id.topic) { to.first().copied() } else { now.leader };
            let states = [(&now.replicas, now.leader), (&to, next_leader)];
            for (when, (replicas, leader)) in states.into_iter().enumerate() {
                for &broker in replicas {
                    let load = &mut loads.entry(broker).or_default()[when];
                    load.replicas += 1;
                    load.leaders += usize::from(leader == Some(broker));
                    load.bytes += bytes;
                }
            }
            elections += usize::from(next_leader != now.leader);
            if let Some(leader) = now.leader.filter(|_| to != now.replicas) {
                moves.push(Move { id, from: now.replicas.clone(), to, bytes, leader });
            }
        }
        moves.sort_by_cached_key(|it| std::cmp::Reverse(it.bytes_to_copy()));
        let brokers = loads.into_iter().map(|(id, [before, after])| {
            let rack = metadata.brokers.get(&id).and_then(|it| it.rack.clone());
            BrokerChange { id, rack, before, after }
        });
        Self {
            brokers: brokers.collect(),
            bytes_to_copy: moves.iter().map(Move::bytes_to_copy).sum(),
            seconds: Traffic::of(&moves).busiest() as f64 / throttle as f64,
            moves,
            elections,
            throttle,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.moves.is_empty() && self.elections == 0
    }

    /// How many bytes each broker holds more at the end.
    pub fn growth(&self) -> impl Iterator<Item = (BrokerId, u64)> {
        self.brokers.iter().map(|it| (it.id, it.after.bytes.saturating_sub(it.before.bytes)))
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut row = |[id, replicas, leaders, bytes, rack]: [&str; 5]| {
            let line = format!("{id:<7} {replicas:<15} {leaders:<15} {bytes:<23} {rack}");
            writeln!(out, "{}", line.trim_end())
        };
        let has_racks = self.brokers.iter().any(|it| it.rack.is_some());
        row(["BROKER", "REPLICAS", "LEADERS", "SIZE", if has_racks { "RACK" } else { "" }])?;
        for BrokerChange { id, rack, before, after } in &self.brokers {
            let change = |figure: fn(&Load) -> String| {
                [before, after].map(figure).iter().dedup().join(" -> ")
            };
            row([
                &id.to_string(),
                &change(|it| it.replicas.to_string()),
                &change(|it| it.leaders.to_string()),
                &change(|it| DecimalBytes(it.bytes).to_string()),
                &rack.as_deref().unwrap_or_default().escape_debug().to_string(),
            ])?;
        }
        writeln!(out)?;
        if self.is_empty() {
            return writeln!(out, "There is nothing to move.");
        }
        for it in self.moves.iter().take(LISTED) {
            write!(
                out,
                "{}: {} -> {}",
                it.id,
                it.from.iter().format(","),
                it.to.iter().format(",")
            )?;
            if it.added().next().is_some() {
                write!(out, ", copies {}", DecimalBytes(it.bytes_to_copy()))?;
            }
            writeln!(out)?;
        }
        if let more @ 1.. = self.moves.len().saturating_sub(LISTED) {
            writeln!(out, "... and {more} more, which --output json lists")?;
        }
        let (copies, elections) = (self.moves.iter().flat_map(Move::added).count(), self.elections);
        let dropped =
            self.moves.iter().map(|it| it.from.iter().filter(|id| !it.to.contains(id)).count());
        writeln!(
            out,
            "The plan copies {copies} replica{} ({}), removes {} and changes {elections} leader{}.",
            plural(copies),
            DecimalBytes(self.bytes_to_copy),
            dropped.sum::<usize>(),
            plural(elections),
        )?;
        if self.bytes_to_copy > 0 {
            let (rate, time) = (DecimalBytes(self.throttle), in_words(self.seconds));
            writeln!(
                out,
                "At a throttle of {rate}/s for each broker, that takes at least {time}."
            )?;
        }
        Ok(())
    }
}

/// Such as `3 minutes`.
pub fn in_words(seconds: f64) -> HumanDuration {
    HumanDuration(Duration::from_secs((seconds.ceil() as u32).into()))
}

#[cfg(test)]
mod tests {
    use zurau_wire::ids::TopicName;

    use super::*;

    /// The number of moves in each batch, at a throttle that allows 600 bytes in one.
    fn batches(moves: impl IntoIterator<Item = (String, u64, i32, i32)>) -> Vec<usize> {
        let moves = moves.into_iter().zip(0..).map(|((topic, bytes, from, to), partition)| Move {
            id: TopicName::new(&topic).unwrap().partition(partition),
            from: vec![BrokerId(from)],
            to: vec![BrokerId(to)],
            bytes,
            leader: BrokerId(from),
        });
        let mut moves = moves.collect_vec();
        std::iter::from_fn(|| (!moves.is_empty()).then(|| take_batch(&mut moves, 10).len()))
            .collect()
    }

    #[test]
    fn a_batch_limits_what_each_broker_sends_and_receives() {
        let of = |moves: &[(u64, i32, i32)]| {
            batches(moves.iter().map(|it| ("t".into(), it.0, it.1, it.2)))
        };
        assert_eq!(of(&[(400, 1, 2), (400, 1, 3), (400, 3, 2), (400, 3, 4), (200, 1, 2)]), [3, 2]);
        assert_eq!(of(&[(5000, 1, 2), (3000, 3, 4), (2000, 3, 4), (1, 1, 2)]), [3, 1]);
    }

    #[test]
    fn a_batch_limits_its_partitions_and_topics() {
        assert_eq!(batches((0..450).map(|_| ("t".into(), 0, 1, 2))), [200, 200, 50]);
        assert_eq!(batches((0..120).map(|it| (format!("t{it}"), 0, 1, 2))), [50, 50, 20]);
    }
}
