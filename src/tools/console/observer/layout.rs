//! The brokers, controller and leaders as ZooKeeper has them, and the differences between two
//! snapshots.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;
use zurau_wire::decision::Decision;
use zurau_wire::ids::{
    Address, BrokerEpoch, BrokerId, ControllerEpoch, LeaderEpoch, TopicName, TopicPartition,
};

use crate::console::Phrase;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Layout {
    /// Whether everything has been read at least once.
    pub complete: bool,
    /// Why ZooKeeper is unreachable. The other fields then hold the last known state.
    pub trouble: Option<Phrase>,
    pub controller: Option<ActiveController>,
    pub brokers: BTreeMap<BrokerId, Registered>,
    pub topics: BTreeMap<TopicName, BTreeMap<i32, PartitionLayout>>,
    /// The topics that are marked for deletion.
    pub doomed: BTreeSet<TopicName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ActiveController {
    pub broker: BrokerId,
    pub epoch: ControllerEpoch,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Registered {
    pub epoch: BrokerEpoch,
    pub rack: Option<String>,
    /// The address of the broker's first listener with the console's security protocol.
    pub address: Option<Address>,
    pub http: Option<Address>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PartitionLayout {
    pub replicas: Vec<BrokerId>,
    pub leader: Option<BrokerId>,
    /// `None` until the controller has given the partition its first state.
    pub epoch: Option<LeaderEpoch>,
    pub isr: Vec<BrokerId>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Change {
    RegistrationGone {
        broker: BrokerId,
    },
    RegistrationMade {
        broker: BrokerId,
    },
    ControllerVacant,
    ControllerChosen(ActiveController),
    LeaderSet {
        partition: TopicPartition,
        leader: BrokerId,
        isr: Vec<BrokerId>,
    },
    LeaderMoved {
        partition: TopicPartition,
        former: BrokerId,
        leader: BrokerId,
        epoch: LeaderEpoch,
        isr: Vec<BrokerId>,
    },
    LeaderLost {
        partition: TopicPartition,
        isr: Vec<BrokerId>,
    },
    IsrChanged {
        partition: TopicPartition,
        isr: Vec<BrokerId>,
        before: Vec<BrokerId>,
    },
    TopicGone {
        topic: TopicName,
    },
}

impl Layout {
    pub fn partition(&self, id: &TopicPartition) -> Option<&PartitionLayout> {
        self.topics.get(&id.topic)?.get(&id.partition)
    }

    pub fn leader(&self, id: &TopicPartition) -> Option<BrokerId> {
        self.partition(id)?.leader
    }

    pub fn partitions(&self) -> impl Iterator<Item = (TopicPartition, &PartitionLayout)> {
        self.topics.iter().flat_map(|(topic, partitions)| {
            partitions.iter().map(|(&index, partition)| (topic.partition(index), partition))
        })
    }

    pub fn bootstrap(&self) -> Vec<Address> {
        self.brokers.values().filter_map(|broker| broker.address.clone()).collect()
    }

    /// What has happened since `before`, causes first.
    pub(super) fn changes(&self, before: &Self) -> Vec<Change> {
        let gone = before.brokers_not_in(self).map(|broker| Change::RegistrationGone { broker });
        let come = self.brokers_not_in(before).map(|broker| Change::RegistrationMade { broker });
        let mut changes = gone.chain(come).collect_vec();
        if self.controller != before.controller {
            // `/controller` was deleted before it was created again, even if no read saw that.
            changes.extend(before.controller.map(|_| Change::ControllerVacant));
            changes.extend(self.controller.map(Change::ControllerChosen));
        }
        let moves = self.partitions().map(|(id, now)| now.change(before.partition(&id), id));
        changes.extend(moves.flatten());
        let deleted = before.topics.keys().filter(|&topic| !self.topics.contains_key(topic));
        changes.extend(deleted.map(|topic| Change::TopicGone { topic: topic.clone() }));
        changes
    }

    /// The layouts that lay between `before` and this one, each with its time: after sessions had
    /// ended, after the election, and at last this one. One read may find a whole failover.
    pub(super) fn stages(
        self: &Arc<Self>,
        before: &Self,
        changes: &[(i64, Change)],
        read_ms: i64,
    ) -> Vec<(i64, Arc<Self>)> {
        let mut stages: Vec<(i64, Arc<Self>)> = Vec::new();
        let mut others_ms = None;
        for (time_ms, change) in changes {
            let latest = || Self::clone(stages.last().map_or(before, |it| &it.1));
            let stage = match *change {
                Change::RegistrationGone { broker } => {
                    let mut stage = latest();
                    stage.brokers.remove(&broker);
                    stage
                }
                Change::ControllerVacant => Self { controller: None, ..latest() },
                Change::ControllerChosen(it) => Self { controller: Some(it), ..latest() },
                _ => {
                    others_ms = others_ms.max(Some(*time_ms));
                    continue;
                }
            };
            stages.pop_if(|(last_ms, _)| last_ms == time_ms);
            stages.push((*time_ms, Arc::new(stage)));
        }
        let last_ms = others_ms.max(stages.iter().map(|it| it.0).max()).unwrap_or(read_ms);
        stages.pop_if(|(time_ms, _)| *time_ms == last_ms);
        stages.push((last_ms, self.clone()));
        stages
    }

    /// Compares broker epochs, so a broker that has registered again counts as gone and new.
    fn brokers_not_in(&self, other: &Self) -> impl Iterator<Item = BrokerId> {
        let epoch = |layout: &Self, id| layout.brokers.get(&id).map(|broker| broker.epoch);
        self.brokers.keys().copied().filter(move |&id| epoch(self, id) != epoch(other, id))
    }
}

impl PartitionLayout {
    fn change(&self, before: Option<&Self>, partition: TopicPartition) -> Option<Change> {
        let before = before.filter(|before| before.epoch.is_some());
        let same_leader = before.filter(|before| before.leader == self.leader);
        if same_leader.is_some_and(|before| before.isr == self.isr) {
            return None;
        }
        let (epoch, isr) = (self.epoch?, self.isr.clone());
        Some(match (same_leader, self.leader, before.and_then(|before| before.leader)) {
            (Some(before), ..) => Change::IsrChanged { partition, isr, before: before.isr.clone() },
            (None, None, _) => Change::LeaderLost { partition, isr },
            (None, Some(leader), None) => Change::LeaderSet { partition, leader, isr },
            (None, Some(leader), Some(former)) => {
                Change::LeaderMoved { partition, former, leader, epoch, isr }
            }
        })
    }
}

impl Change {
    /// Whether ZooKeeper has deleted an ephemeral znode, which no broker's message tells of.
    pub(super) fn is_end_of_session(&self) -> bool {
        matches!(self, Self::RegistrationGone { .. } | Self::ControllerVacant)
    }

    pub(super) fn partition(&self) -> Option<&TopicPartition> {
        match self {
            Self::LeaderSet { partition, .. }
            | Self::LeaderMoved { partition, .. }
            | Self::LeaderLost { partition, .. }
            | Self::IsrChanged { partition, .. } => Some(partition),
            _ => None,
        }
    }
}

impl Decision for Change {
    fn is_warning(&self) -> bool {
        matches!(self, Self::RegistrationGone { .. } | Self::LeaderLost { .. })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |brokers: &[BrokerId]| brokers.iter().join(",");
        match self {
            Self::RegistrationGone { broker } => {
                write!(f, "Broker {broker} is gone: its ZooKeeper session has ended")
            }
            Self::RegistrationMade { broker } => write!(f, "Broker {broker} has registered"),
            Self::ControllerVacant => {
                write!(f, "There is no controller: the brokers race to create /controller")
            }
            Self::ControllerChosen(ActiveController { broker, epoch }) => {
                write!(f, "Broker {broker} is the controller, in epoch {epoch}")
            }
            Self::LeaderSet { partition, leader, isr } => {
                write!(f, "{partition} is led by broker {leader}, with ISR {}", list(isr))
            }
            Self::LeaderMoved { partition, former, leader, epoch, isr } => write!(
                f,
                "{partition} passes from broker {former} to broker {leader}, in leader epoch \
                 {epoch} with ISR {}",
                list(isr)
            ),
            Self::LeaderLost { partition, isr } => {
                write!(f, "{partition} is offline: nobody in its ISR {} is alive", list(isr))
            }
            Self::IsrChanged { partition, isr, before } => {
                write!(f, "{partition} has ISR {}, after {}", list(isr), list(before))
            }
            Self::TopicGone { topic } => write!(f, "Topic {topic} has been deleted"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(brokers: &[i32], epoch: i32, partitions: &[(i32, &[i32])]) -> Layout {
        let state = |&(leader, isr): &(i32, &[i32])| PartitionLayout {
            replicas: Vec::new(),
            leader: BrokerId::known(leader),
            epoch: Some(LeaderEpoch(epoch - 1)),
            isr: isr.iter().copied().map(BrokerId).collect(),
        };
        let partitions = (0..).zip(partitions.iter().map(state)).collect();
        Layout {
            brokers: brokers.iter().map(|&id| (BrokerId(id), Registered::default())).collect(),
            controller: Some(ActiveController {
                broker: BrokerId(brokers[0]),
                epoch: ControllerEpoch(epoch),
            }),
            topics: [(TopicName::new("orders").unwrap(), partitions)].into(),
            ..Layout::default()
        }
    }

    fn told(before: &Layout, after: &Layout) -> Vec<String> {
        after.changes(before).iter().map(Change::to_string).collect()
    }

    #[test]
    fn a_failover_is_told_from_cause_to_effect() {
        let before = layout(&[1, 2], 1, &[(1, &[1, 2]), (2, &[2, 1]), (1, &[1]), (2, &[2])]);
        let after = layout(&[2], 2, &[(2, &[2]), (2, &[2]), (-1, &[1]), (2, &[2])]);
        let story = [
            "Broker 1 is gone: its ZooKeeper session has ended",
            "There is no controller: the brokers race to create /controller",
            "Broker 2 is the controller, in epoch 2",
            "orders-0 passes from broker 1 to broker 2, in leader epoch 1 with ISR 2",
            "orders-1 has ISR 2, after 2,1",
            "orders-2 is offline: nobody in its ISR 1 is alive",
        ];
        assert_eq!(told(&before, &after), story);
    }

    #[test]
    fn a_failover_that_was_read_at_once_is_shown_in_its_stages() {
        let before = layout(&[1, 2], 1, &[(1, &[1, 2])]);
        let after = Arc::new(layout(&[2], 2, &[(2, &[2])]));
        let changes = [10, 10, 11, 15].into_iter().zip(after.changes(&before)).collect_vec();

        let stages = after.stages(&before, &changes, 99).into_iter().map(|(time_ms, it)| {
            let leader = it.partitions().next().and_then(|(_, it)| it.leader).map(|it| it.0);
            (time_ms, it.brokers.len(), it.controller.map(|it| it.broker.0), leader)
        });

        let expected =
            [(10, 1, None, Some(1)), (11, 1, Some(2), Some(1)), (15, 1, Some(2), Some(2))];
        assert_eq!(stages.collect_vec(), expected);
    }

    #[test]
    fn a_restart_between_two_looks_is_not_missed() {
        let before = layout(&[1], 1, &[(1, &[1]), (1, &[1])]);
        let mut after = Layout { topics: BTreeMap::new(), ..before.clone() };
        after.brokers.values_mut().for_each(|broker| broker.epoch = BrokerEpoch(8));
        let story = [
            "Broker 1 is gone: its ZooKeeper session has ended",
            "Broker 1 has registered",
            "Topic orders has been deleted",
        ];
        assert_eq!(told(&before, &after), story);
    }
}
