//! What is wrong with a partition, why, and what to do about it.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;
use zurau_client::cluster::PartitionMetadata;
use zurau_wire::ids::BrokerId;

use super::Inspection;
use crate::cli::admin::target::Topic;

/// From the worst down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Offline,
    UnderMinIsr,
    UnderReplicated,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Trouble {
    pub condition: Condition,
    pub cause: String,
    pub way_out: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Leader,
    InSync,
    /// A reassignment is filling it.
    BeingAdded,
    Behind,
    /// Behind, because it cannot connect to the leader or the controller cannot connect to it.
    Disconnected,
    LogDirFailed,
    Down,
}

impl Standing {
    pub fn is_online(self) -> bool {
        !matches!(self, Self::Down | Self::LogDirFailed)
    }

    fn cause(self, broker: BrokerId) -> String {
        match self {
            Self::Down => format!("broker {broker} is down"),
            Self::LogDirFailed => format!("a log directory of broker {broker} has failed"),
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
    /// Each replica's standing, in assignment order.
    pub fn standings(
        &self,
        topic: &Topic,
        partition: &PartitionMetadata,
    ) -> Vec<(BrokerId, Standing)> {
        let adding = self.moves.get(&topic.name.partition(partition.partition));
        let is_disconnected = |id: BrokerId| {
            partition.leader.is_some_and(|leader| self.membership.cannot_connect(id, leader))
                || self.survey.controller.is_some_and(|it| self.membership.cannot_connect(it, id))
        };
        let standing = |id: BrokerId| {
            if !self.survey.brokers.contains_key(&id) {
                Standing::Down
            } else if partition.offline_replicas.contains(&id) {
                Standing::LogDirFailed
            } else if partition.leader == Some(id) {
                Standing::Leader
            } else if partition.isr.contains(&id) {
                Standing::InSync
            } else if is_disconnected(id) {
                Standing::Disconnected
            } else if adding.is_some_and(|adding| adding.contains(&id)) {
                Standing::BeingAdded
            } else {
                Standing::Behind
            }
        };
        partition.replicas.iter().map(|&id| (id, standing(id))).collect()
    }

    pub fn trouble(&self, topic: &Topic, partition: &PartitionMetadata) -> Option<Trouble> {
        let standings = self.standings(topic, partition);
        if !standings.iter().any(|&(_, standing)| standing == Standing::Leader) {
            return Some(offline(topic, partition, &standings));
        }
        let (required, assigned) = (topic.resolved.min_insync_replicas, standings.len());
        if assigned < required {
            return Some(Trouble {
                condition: Condition::UnderMinIsr,
                cause: format!("min.insync.replicas is {required}, with only {assigned} assigned"),
                way_out: "lower it with `zurau configs`, or add replicas with `zurau \
                          reassign-partitions`"
                    .to_owned(),
            });
        }
        let missing = standings.iter().filter(|(_, standing)| {
            !matches!(standing, Standing::Leader | Standing::InSync | Standing::BeingAdded)
        });
        let missing = missing.collect_vec();
        let too_few = partition.isr.len() < required;
        (!missing.is_empty()).then(|| Trouble {
            condition: if too_few { Condition::UnderMinIsr } else { Condition::UnderReplicated },
            cause: missing.iter().map(|(id, standing)| standing.cause(*id)).join("; "),
            way_out: missing.iter().map(|(id, standing)| standing.way_out(*id)).join("; "),
        })
    }
}

fn offline(
    topic: &Topic,
    partition: &PartitionMetadata,
    standings: &[(BrokerId, Standing)],
) -> Trouble {
    let condition = Condition::Offline;
    // A partition that never had a leader can start on any of its replicas.
    let is_eligible = |id: &BrokerId| partition.isr.is_empty() || partition.isr.contains(id);
    let eligible = standings.iter().filter(|(id, _)| is_eligible(id)).collect_vec();
    if let Some((id, _)) = eligible.iter().find(|(_, standing)| standing.is_online()) {
        return Trouble {
            condition,
            cause: format!("broker {id} could lead, but has not been elected"),
            way_out: format!("look at the logs of the controller and of broker {id}"),
        };
    }
    let mut causes = eligible.iter().map(|(id, standing)| standing.cause(*id)).join("; ");
    let mut way_out = eligible.iter().map(|(id, standing)| standing.way_out(*id)).join(", or ");
    if eligible.is_empty() {
        let isr = partition.isr.iter().join(",");
        causes = format!("the ISR names only broker {isr}, which is no replica");
        way_out = format!("if broker {isr} holds the records, add it to the replicas");
    }
    if let Some((id, _)) = standings.iter().find(|(_, standing)| standing.is_online()) {
        way_out += &format!(
            "; or give up the records that broker {id} lacks, with `zurau leader-election \
             --election-type unclean --topic {} --partition {}`",
            topic.name, partition.partition
        );
    }
    Trouble { condition, cause: format!("no in-sync replica is left: {causes}"), way_out }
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

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Leader => "leader",
            Self::InSync => "in sync",
            Self::BeingAdded => "being added",
            Self::Behind => "out of sync",
            Self::Disconnected => "disconnected",
            Self::LogDirFailed => "disk failed",
            Self::Down => "down",
        })
    }
}
