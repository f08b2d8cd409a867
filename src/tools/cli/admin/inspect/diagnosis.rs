//! What is wrong with a partition, why, and what to do about it.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;
use zurau_client::cluster::PartitionMetadata;
use zurau_wire::ids::BrokerId;

use super::Inspection;
use crate::cli::admin::target::Topic;

/// Ordered from the most severe to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Offline,
    UnderMinIsr,
    UnderReplicated,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Diagnosis {
    pub condition: Condition,
    pub cause: String,
    pub way_out: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaState {
    Leader,
    InSync,
    /// In the ISR of a partition without a leader, because it may have lost records.
    InDoubt,
    /// A reassignment is filling it.
    BeingAdded,
    Behind,
    /// Behind, because it cannot connect to the leader or the controller cannot connect to it.
    Disconnected,
    LogDirFailed,
    Down,
}

impl ReplicaState {
    pub fn is_online(self) -> bool {
        !matches!(self, Self::Down | Self::LogDirFailed)
    }

    fn cause(self, broker: BrokerId) -> String {
        match self {
            Self::Down => format!("broker {broker} is down"),
            Self::LogDirFailed => format!("a log directory of broker {broker} has failed"),
            Self::InDoubt => format!("broker {broker} may have lost records"),
            Self::Disconnected => {
                format!("broker {broker} and the leader or the controller cannot connect")
            }
            _ => format!("broker {broker} has not caught up with the leader"),
        }
    }

    fn way_out(self, broker: BrokerId) -> String {
        match self {
            Self::Down => format!("start broker {broker}"),
            Self::LogDirFailed => format!("mend the disk of broker {broker} and restart it"),
            Self::Disconnected => {
                format!("mend the connections of broker {broker} that `zurau status` names")
            }
            _ => format!("wait, or look for a slow disk, network or throttle on broker {broker}"),
        }
    }
}

impl Inspection {
    /// Each replica's state, in assignment order.
    pub fn replica_states(
        &self,
        topic: &Topic,
        partition: &PartitionMetadata,
    ) -> Vec<(BrokerId, ReplicaState)> {
        let moving = self.moves.get(&topic.name.partition(partition.partition));
        let is_disconnected = |id: BrokerId| {
            partition.leader.is_some_and(|leader| self.membership.cannot_connect(id, leader))
                || self.snapshot.controller.is_some_and(|it| self.membership.cannot_connect(it, id))
        };
        // A controller elects any live member of the ISR, unless that has reported a loss.
        let is_passed_over = partition.leader.is_none() && self.snapshot.controller.is_some();
        let state = |id: BrokerId| {
            if !self.snapshot.brokers.contains_key(&id) {
                ReplicaState::Down
            } else if partition.offline_replicas.contains(&id) {
                ReplicaState::LogDirFailed
            } else if partition.leader == Some(id) {
                ReplicaState::Leader
            } else if partition.isr.contains(&id) && is_passed_over {
                ReplicaState::InDoubt
            } else if partition.isr.contains(&id) {
                ReplicaState::InSync
            } else if is_disconnected(id) {
                ReplicaState::Disconnected
            } else if moving.is_some_and(|moving| moving.adding.contains(&id)) {
                ReplicaState::BeingAdded
            } else {
                ReplicaState::Behind
            }
        };
        partition.replicas.iter().map(|&id| (id, state(id))).collect()
    }

    pub fn diagnose(&self, topic: &Topic, partition: &PartitionMetadata) -> Option<Diagnosis> {
        let replica_states = self.replica_states(topic, partition);
        if !replica_states.iter().any(|&(_, state)| state == ReplicaState::Leader) {
            return Some(offline(topic, partition, &replica_states));
        }
        let (required, assigned) = (topic.resolved.min_insync_replicas, replica_states.len());
        if assigned < required {
            return Some(Diagnosis {
                condition: Condition::UnderMinIsr,
                cause: format!("min.insync.replicas is {required}, with only {assigned} assigned"),
                way_out: format!(
                    "lower it with `zurau configs`, or add replicas with `zurau rebalance --topic \
                     TOPIC --replication-factor {required} --execute`"
                ),
            });
        }
        // A replica that is being added takes nothing from the partition, even if it is down.
        let moving = self.moves.get(&topic.name.partition(partition.partition));
        let missing = replica_states.iter().filter(|(id, state)| {
            !matches!(state, ReplicaState::Leader | ReplicaState::InSync)
                && moving.is_none_or(|moving| !moving.adding.contains(id))
        });
        let missing = missing.collect_vec();
        let too_few = partition.isr.len() < required;
        (!missing.is_empty()).then(|| Diagnosis {
            condition: if too_few { Condition::UnderMinIsr } else { Condition::UnderReplicated },
            cause: missing.iter().map(|(id, state)| state.cause(*id)).join("; "),
            way_out: missing.iter().map(|(id, state)| state.way_out(*id)).join("; "),
        })
    }
}

fn offline(
    topic: &Topic,
    partition: &PartitionMetadata,
    replica_states: &[(BrokerId, ReplicaState)],
) -> Diagnosis {
    let condition = Condition::Offline;
    // A partition that never had a leader can start on any of its replicas.
    let is_eligible = |id: &BrokerId| partition.isr.is_empty() || partition.isr.contains(id);
    let eligible = replica_states.iter().filter(|(id, _)| is_eligible(id)).collect_vec();
    let (lost, others): (Vec<&(BrokerId, ReplicaState)>, Vec<_>) =
        eligible.iter().partition(|(_, state)| *state == ReplicaState::InDoubt);
    if let Some((id, _)) = others.iter().find(|(_, state)| state.is_online()) {
        return Diagnosis {
            condition,
            cause: format!("broker {id} could lead, but has not been elected"),
            way_out: format!("look at the logs of the controller and of broker {id}"),
        };
    }
    let mut causes = eligible.iter().map(|(id, state)| state.cause(*id)).join("; ");
    let mut way_out = others.iter().map(|(id, state)| state.way_out(*id)).join(", or ");
    if others.is_empty() && !lost.is_empty() {
        let absent = replica_states.iter().filter(|(_, state)| !state.is_online()).collect_vec();
        causes += ", so the most complete log of all replicas will lead";
        way_out = absent.iter().map(|(id, state)| state.way_out(*id)).join(", and ");
        if absent.is_empty() {
            causes += ", but a Java broker cannot report or compare logs";
            way_out += "run zurau on the controller and on every replica";
        } else {
            causes +=
                &format!("; waiting for broker {}", absent.iter().map(|(id, _)| id).join(" and "));
        }
    }
    if eligible.is_empty() {
        let isr = partition.isr.iter().join(",");
        causes = format!("the ISR names only broker {isr}, which is no replica");
        way_out = format!("if broker {isr} holds the records, add it to the replicas");
    }
    let live = replica_states.iter().filter(|(_, state)| state.is_online()).map(|(id, _)| id);
    let best = match live.at_most_one() {
        Ok(only) => only.map(|id| format!("broker {id}")),
        Err(mut several) => Some(format!("the most complete of brokers {}", several.join(","))),
    };
    if let Some(best) = best {
        way_out += &format!(
            "; or give up the records that {best} lacks, with `zurau leader-election \
             --election-type unclean --topic {} --partition {}`",
            topic.name, partition.partition
        );
    }
    Diagnosis { condition, cause: format!("no in-sync replica is left: {causes}"), way_out }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Offline => "Offline, so nothing can be read or written",
            Self::UnderMinIsr => "Below min.insync.replicas, so acks=all is refused",
            Self::UnderReplicated => "Under-replicated",
        })
    }
}

impl fmt::Display for ReplicaState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Leader => "leader",
            Self::InSync => "in sync",
            Self::InDoubt => "in doubt",
            Self::BeingAdded => "being added",
            Self::Behind => "out of sync",
            Self::Disconnected => "disconnected",
            Self::LogDirFailed => "disk failed",
            Self::Down => "down",
        })
    }
}
