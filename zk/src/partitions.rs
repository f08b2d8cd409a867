//! Each partition's leader and ISR, which the controller and the leader both write.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{
    BrokerId, ControllerEpoch, LeaderEpoch, Result, TopicPartition, Versioned, ZkVersion,
    Zookeeper, Zxid, paths,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionState {
    /// Of the controller that last changed the partition.
    pub controller_epoch: ControllerEpoch,
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub isr: Vec<BrokerId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateWrite {
    pub partition: TopicPartition,
    pub state: PartitionState,
    /// The version that the znode must have, or `None` to create it.
    pub expected: Option<ZkVersion>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StateOutcome {
    Written(ZkVersion),
    /// Somebody else wrote first, and this is what the znode holds now.
    Conflict(Versioned<PartitionState>),
    /// The znode is missing or malformed.
    Gone,
}

#[derive(Serialize, Deserialize)]
struct StateJson {
    controller_epoch: ControllerEpoch,
    leader: BrokerId,
    #[serde(default)]
    version: i32,
    leader_epoch: LeaderEpoch,
    isr: Vec<BrokerId>,
}

impl Zookeeper {
    /// The states of those of the partitions that have one.
    pub async fn partition_states(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<HashMap<TopicPartition, Versioned<PartitionState>>> {
        self.get_each(partitions, paths::partition_state, |path, data, stat| {
            Ok(Versioned::at(stat, decode(path, data)?))
        })
        .await
    }

    /// As [`Self::partition_states`], and when each was last written.
    pub async fn dated_partition_states(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<Vec<(TopicPartition, (Versioned<PartitionState>, Zxid))>> {
        self.get_each(partitions, paths::partition_state, |path, data, stat| {
            Ok((Versioned::at(stat, decode(path, data)?), Zxid(stat.mzxid)))
        })
        .await
    }

    /// Writes each state if its znode still has the expected version, and gives the outcomes in
    /// order. After an error they are unknown; making the same call again finds them out.
    pub async fn write_partition_states(&self, writes: &[StateWrite]) -> Result<Vec<StateOutcome>> {
        let new = || writes.iter().filter(|it| it.expected.is_none()).map(|it| &it.partition);
        let topics: BTreeSet<_> = new().map(|id| paths::partitions(&id.topic)).collect();
        let parents: Vec<_> = topics.into_iter().chain(new().map(paths::partition)).collect();
        self.create_missing(parents).await?;

        let transactions: Vec<_> = writes.iter().map(|write| vec![write.operation()]).collect();
        let verdicts = self.transact_each(&transactions).await?;
        let refused = writes.iter().zip(&verdicts).filter(|(_, verdict)| verdict.is_err());
        let refused: Vec<_> = refused.map(|(write, _)| write.partition.clone()).collect();
        let mut current = self.partition_states(&refused).await?;

        let outcomes = writes.iter().zip(verdicts).map(|(write, verdict)| match verdict {
            Ok(()) => StateOutcome::Written(write.version()),
            Err(_) => write.after_refusal(current.remove(&write.partition)),
        });
        Ok(outcomes.collect())
    }
}

impl StateWrite {
    /// The version that this write gives the znode.
    pub fn version(&self) -> ZkVersion {
        self.expected.map_or(ZkVersion(0), ZkVersion::next)
    }

    /// The outcome of a write that was refused, given what the znode was then found to hold.
    pub fn after_refusal(&self, found: Option<Versioned<PartitionState>>) -> StateOutcome {
        match found {
            // The conflict is with this same write, whose first answer was lost.
            Some(found) if found.version == self.version() && found.value == self.state => {
                StateOutcome::Written(found.version)
            }
            Some(found) => StateOutcome::Conflict(found),
            None => StateOutcome::Gone,
        }
    }

    fn operation(&self) -> Operation {
        let data = to_json(&StateJson {
            controller_epoch: self.state.controller_epoch,
            leader: self.state.leader.unwrap_or(BrokerId::NONE),
            version: 1,
            leader_epoch: self.state.leader_epoch,
            isr: self.state.isr.clone(),
        });
        Operation::replace(paths::partition_state(&self.partition), data, self.expected)
    }
}

fn decode(path: &str, data: &[u8]) -> Result<PartitionState> {
    let StateJson { controller_epoch, leader, leader_epoch, isr, .. } = parse_json(path, data)?;
    Ok(PartitionState { controller_epoch, leader: BrokerId::known(leader.0), leader_epoch, isr })
}
