//! Orphans: logs of replicas that a reassignment has removed, and that their brokers have yet to
//! delete.
//!
//! An orphan must not be mistaken for a replica of a later topic of the same name. So each gets a
//! znode under `/zurau/orphans` before the assignment drops it, which survives a controller
//! failover. A topic's deletion waits for its online orphans. A broker that is down reads its
//! orphan znodes when it returns, and deletes the logs before it registers.

use std::collections::BTreeMap;
use std::mem::take;

use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_zk::Orphan;

use super::Request;

#[derive(Default)]
pub struct Orphans {
    /// Each broker's orphans. The value is true if the log is offline, and so cannot be deleted
    /// now.
    by_broker: BTreeMap<BrokerId, BTreeMap<TopicPartition, bool>>,
    /// The changes that have yet to be written to ZooKeeper.
    unstored: BTreeMap<(BrokerId, TopicPartition), OrphanZnode>,
}

/// What the orphan znode of a replica should hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OrphanZnode {
    /// The assignment is about to drop it.
    Dropped,
    /// It is out of the ISR, under a leader epoch that began after it was dropped.
    Stopped,
    /// The znode should not exist.
    None,
}

impl Orphans {
    pub fn on(&self, broker: BrokerId) -> impl Iterator<Item = &TopicPartition> {
        self.by_broker.get(&broker).into_iter().flat_map(BTreeMap::keys)
    }

    /// Whether a broker that can delete a log of the topic has yet to confirm that.
    pub fn block_deletion_of(&self, topic: &TopicName) -> bool {
        let partitions = || topic.partition(0)..=topic.partition(i32::MAX);
        let mut logs = self.by_broker.values().flat_map(|orphans| orphans.range(partitions()));
        logs.any(|(_, is_offline)| !is_offline)
    }

    pub fn add(&mut self, broker: BrokerId, id: &TopicPartition, is_offline: bool) {
        *self.by_broker.entry(broker).or_default().entry(id.clone()).or_default() |= is_offline;
        self.unstored.insert((broker, id.clone()), OrphanZnode::Stopped);
    }

    pub fn record_dropped(&mut self, broker: BrokerId, id: &TopicPartition) {
        self.unstored.insert((broker, id.clone()), OrphanZnode::Dropped);
    }

    /// Removes the znode of a replica that stays after all, or its broker would delete a log in
    /// use.
    pub fn retract(&mut self, broker: BrokerId, id: &TopicPartition) {
        self.unstored.insert((broker, id.clone()), OrphanZnode::None);
    }

    /// Forgets an orphan whose log has been deleted, or that is an assigned replica again.
    pub fn remove(&mut self, broker: BrokerId, id: &TopicPartition) {
        if self.by_broker.get_mut(&broker).and_then(|orphans| orphans.remove(id)).is_some() {
            self.unstored.insert((broker, id.clone()), OrphanZnode::None);
        }
    }

    pub fn broker_left(&mut self, broker: BrokerId) {
        let orphans = self.by_broker.get_mut(&broker).into_iter().flatten();
        orphans.for_each(|(_, is_offline)| *is_offline = true);
    }

    pub fn take_request(&mut self) -> Option<Request> {
        let (mut noted, mut forgotten) = (Vec::new(), Vec::new());
        for ((broker, partition), note) in take(&mut self.unstored) {
            match note {
                OrphanZnode::None => forgotten.push((broker, partition)),
                _ => noted.push(Orphan {
                    broker,
                    partition,
                    is_stopped: note == OrphanZnode::Stopped,
                }),
            }
        }
        let has_changed = !(noted.is_empty() && forgotten.is_empty());
        has_changed.then_some(Request::StoreOrphans { noted, forgotten })
    }
}
