//! Who is alive and who leads at one moment, and the sentences that tell two moments apart.

use std::collections::BTreeMap;

use itertools::Itertools;
use zurau_zk::{Controller, PartitionState};

use crate::ids::{BrokerEpoch, BrokerId, TopicPartition};

#[derive(Clone, Debug, Default)]
pub struct Picture {
    pub brokers: BTreeMap<BrokerId, BrokerEpoch>,
    pub controller: Option<Controller>,
    pub partitions: BTreeMap<TopicPartition, PartitionState>,
}

impl Picture {
    /// What has happened since `before`, causes first.
    pub fn news(&self, before: &Self) -> Vec<String> {
        let mut news = Vec::new();
        for id in before.brokers_not_in(self) {
            news.push(format!("Broker {id} is gone: its ZooKeeper session has ended"));
        }
        for id in self.brokers_not_in(before) {
            news.push(format!("Broker {id} has registered"));
        }
        if self.controller != before.controller {
            news.push(match self.controller {
                Some(Controller { broker, epoch }) => {
                    format!("Broker {broker} is the controller, in epoch {epoch}")
                }
                None => "There is no controller: the brokers race to create /controller".to_owned(),
            });
        }
        for (partition, state) in &self.partitions {
            let change = describe(before.partitions.get(partition), state);
            news.extend(change.map(|change| format!("{partition} {change}")));
        }
        let deleted = before.partitions.keys().filter(|old| !self.partitions.contains_key(old));
        let deleted = deleted.map(|partition| &partition.topic).dedup();
        news.extend(deleted.map(|topic| format!("Topic {topic} has been deleted")));
        news
    }

    /// A broker that has come back with a new epoch is not the same broker.
    fn brokers_not_in(&self, other: &Self) -> impl Iterator<Item = BrokerId> {
        let missing =
            |(id, epoch): &(&BrokerId, &BrokerEpoch)| other.brokers.get(id) != Some(epoch);
        self.brokers.iter().filter(missing).map(|(&id, _)| id)
    }
}

fn describe(before: Option<&PartitionState>, now: &PartitionState) -> Option<String> {
    let isr = now.isr.iter().join(",");
    let same_leader = before.filter(|before| before.leader == now.leader);
    Some(match (same_leader, now.leader, before.and_then(|before| before.leader)) {
        (Some(before), ..) if before.isr == now.isr => return None,
        (Some(before), ..) => format!("has ISR {isr}, after {}", before.isr.iter().join(",")),
        (None, None, _) => format!("is offline: nobody in its ISR {isr} is alive"),
        (None, Some(leader), None) => format!("is led by broker {leader}, with ISR {isr}"),
        (None, Some(leader), Some(former)) => format!(
            "passes from broker {former} to broker {leader}, in leader epoch {} with ISR {isr}",
            now.leader_epoch
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{ControllerEpoch, LeaderEpoch, TopicName};

    fn picture(brokers: &[i32], epoch: i32, partitions: &[(i32, &[i32])]) -> Picture {
        let orders = TopicName::new("orders").unwrap();
        let state = |&(leader, isr): &(i32, &[i32])| PartitionState {
            controller_epoch: ControllerEpoch(epoch),
            leader: BrokerId::known(leader),
            leader_epoch: LeaderEpoch(epoch - 1),
            isr: isr.iter().copied().map(BrokerId).collect(),
        };
        let controller = Controller { broker: BrokerId(brokers[0]), epoch: ControllerEpoch(epoch) };
        Picture {
            brokers: brokers.iter().map(|&id| (BrokerId(id), BrokerEpoch(7))).collect(),
            controller: Some(controller),
            partitions: (0..)
                .map(|n| orders.partition(n))
                .zip(partitions.iter().map(state))
                .collect(),
        }
    }

    #[test]
    fn a_failover_is_told_from_cause_to_effect() {
        let before = picture(&[1, 2], 1, &[(1, &[1, 2]), (2, &[2, 1]), (1, &[1]), (2, &[2])]);
        let after = picture(&[2], 2, &[(2, &[2]), (2, &[2]), (-1, &[1]), (2, &[2])]);
        let told = [
            "Broker 1 is gone: its ZooKeeper session has ended",
            "Broker 2 is the controller, in epoch 2",
            "orders-0 passes from broker 1 to broker 2, in leader epoch 1 with ISR 2",
            "orders-1 has ISR 2, after 2,1",
            "orders-2 is offline: nobody in its ISR 1 is alive",
        ];
        assert_eq!(after.news(&before), told);
    }

    #[test]
    fn a_restart_between_two_pictures_is_not_missed() {
        let before = picture(&[1], 1, &[(1, &[1]), (1, &[1])]);
        let mut after = picture(&[1], 1, &[]);
        after.brokers.insert(BrokerId(1), BrokerEpoch(8));
        let told = [
            "Broker 1 is gone: its ZooKeeper session has ended",
            "Broker 1 has registered",
            "Topic orders has been deleted",
        ];
        assert_eq!(after.news(&before), told);
    }
}
