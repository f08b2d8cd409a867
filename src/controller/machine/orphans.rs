//! Logs of former replicas that their brokers have yet to delete.
//!
//! No such log may pass for a replica of a later topic of its name. So a topic's deletion waits for
//! a broker that can obey. For one that is away, or whose disk has failed, the log is noted in
//! ZooKeeper instead: this controller, and the topic too, may be gone by the time it returns.

use std::collections::BTreeMap;
use std::mem::take;

use super::Request;
use crate::ids::{BrokerId, TopicName, TopicPartition};

#[derive(Default)]
pub struct Orphans {
    /// Each with whether ZooKeeper is to hold a note of it.
    by_broker: BTreeMap<BrokerId, BTreeMap<TopicPartition, bool>>,
    /// The notes to write (true) and to remove (false).
    unstored: BTreeMap<(BrokerId, TopicPartition), bool>,
}

impl Orphans {
    pub fn on(&self, broker: BrokerId) -> impl Iterator<Item = &TopicPartition> {
        self.by_broker.get(&broker).into_iter().flat_map(BTreeMap::keys)
    }

    /// Whether a broker has yet to confirm a deletion of which ZooKeeper holds no note.
    pub fn hold_up(&self, topic: &TopicName) -> bool {
        let partitions = || topic.partition(0)..=topic.partition(i32::MAX);
        let mut logs = self.by_broker.values().flat_map(|orphans| orphans.range(partitions()));
        logs.any(|(_, is_noted)| !is_noted)
    }

    pub fn add(&mut self, broker: BrokerId, id: &TopicPartition, is_offline: bool) {
        *self.by_broker.entry(broker).or_default().entry(id.clone()).or_default() |= is_offline;
        if is_offline {
            self.unstored.insert((broker, id.clone()), true);
        }
    }

    /// The log is deleted, or is a replica again.
    pub fn remove(&mut self, broker: BrokerId, id: &TopicPartition) {
        if self.by_broker.get_mut(&broker).and_then(|orphans| orphans.remove(id)) == Some(true) {
            self.unstored.insert((broker, id.clone()), false);
        }
    }

    pub fn broker_left(&mut self, broker: BrokerId) {
        for (id, is_noted) in self.by_broker.get_mut(&broker).into_iter().flatten() {
            if !std::mem::replace(is_noted, true) {
                self.unstored.insert((broker, id.clone()), true);
            }
        }
    }

    pub fn take_request(&mut self) -> Option<Request> {
        let (mut noted, mut forgotten) = (Vec::new(), Vec::new());
        for (replica, is_noted) in take(&mut self.unstored) {
            if is_noted { noted.push(replica) } else { forgotten.push(replica) }
        }
        let has_changed = !(noted.is_empty() && forgotten.is_empty());
        has_changed.then_some(Request::StoreOrphans { noted, forgotten })
    }
}
