//! Each partition's leader and ISR, which the controller and the leader both write.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{
    BrokerId, ControllerEpoch, Error, LeaderEpoch, Result, TopicIncarnation, TopicPartition,
    Versioned, ZkVersion, Zookeeper, Zxid, paths,
};

const RECOVERING: i8 = 1;
const STATES_AT_ONCE: usize = 5000;
const SHARES_IN_FLIGHT: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionState {
    /// The epoch of the controller that last changed the partition.
    pub controller_epoch: ControllerEpoch,
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub isr: Vec<BrokerId>,
    /// The leader was elected from outside the ISR, and has not changed the ISR since (KIP-704).
    pub is_recovering: bool,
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
    /// Kafka leaves the field out for a leader that has recovered.
    #[serde(skip_serializing_if = "Option::is_none")]
    leader_recovery_state: Option<i8>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Zookeeper {
    /// The states of those of the partitions that have one.
    pub async fn partition_states(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<HashMap<TopicPartition, Versioned<PartitionState>>> {
        self.get_each(partitions, paths::partition_state, |path, data, stat| {
            Ok(Versioned::at(stat, self.decode_state(path, data)?))
        })
        .await
    }

    /// As [`Self::partition_states`], and when each was last written.
    pub async fn dated_partition_states(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<Vec<(TopicPartition, (Versioned<PartitionState>, Zxid))>> {
        self.get_each(partitions, paths::partition_state, |path, data, stat| {
            Ok((Versioned::at(stat, self.decode_state(path, data)?), Zxid(stat.mzxid)))
        })
        .await
    }

    /// As [`Self::partition_states`], with the time of each one's last write by ZooKeeper's clock.
    pub async fn timed_partition_states(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<Vec<(TopicPartition, (PartitionState, i64))>> {
        self.get_each(partitions, paths::partition_state, |path, data, stat| {
            Ok((self.decode_state(path, data)?, stat.mtime))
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

        // The server stores one share while the next is encoded.
        let shares = Vec::from_iter(writes.chunks(STATES_AT_ONCE).map(|it| self.write_states(it)));
        stream::iter(shares).buffered(SHARES_IN_FLIGHT).try_concat().await
    }

    async fn write_states(&self, writes: &[StateWrite]) -> Result<Vec<StateOutcome>> {
        let transactions: Vec<_> = writes.iter().map(|write| vec![self.operation(write)]).collect();
        let results = self.transact_each(&transactions).await?;
        let refused = writes.iter().zip(&results).filter(|(_, result)| result.is_err());
        let refused: Vec<_> = refused.map(|(write, _)| write.partition.clone()).collect();
        let mut current = self.partition_states(&refused).await?;

        let outcomes = writes.iter().zip(results).map(|(write, result)| match result {
            Ok(()) => StateOutcome::Written(write.version()),
            Err(_) => write.after_refusal(current.remove(&write.partition)),
        });
        Ok(outcomes.collect())
    }

    /// As [`Self::write_partition_states`], for a leader. A write is made only if the topic has not
    /// been deleted and created again, and the znode still names this leader and leader epoch.
    pub async fn write_isr_changes(
        &self,
        changes: &[(StateWrite, TopicIncarnation)],
    ) -> Result<Vec<StateOutcome>> {
        let partitions: Vec<_> = changes.iter().map(|(it, _)| it.partition.clone()).collect();
        let names =
            Vec::from_iter(BTreeSet::from_iter(partitions.iter().map(|it| it.topic.clone())));
        loop {
            // A server that lags could show a state from before this leader was chosen.
            self.catch_up().await?;
            let states = self.partition_states(&partitions).await?;
            let topics = self.stored_topics(&names).await?;
            let (mut writes, mut fenced_by) = (Vec::new(), BTreeMap::new());
            let refusals = changes.iter().map(|(write, incarnation)| {
                let topic = &write.partition.topic;
                if topics.get(topic).is_none_or(|it| it.incarnation.differs_from(*incarnation)) {
                    return Some(StateOutcome::Gone);
                }
                let found = states.get(&write.partition);
                if !found.is_some_and(|found| write.only_changes_isr_of(found)) {
                    return Some(write.after_refusal(found.cloned()));
                }
                fenced_by.insert(topic.clone(), *incarnation);
                writes.push(write.clone());
                None
            });
            let refusals: Vec<_> = refusals.collect();
            let fenced = self.for_topics(Vec::from_iter(fenced_by));
            let mut written = match fenced.write_partition_states(&writes).await {
                Err(Error::TopicDeleted(_)) => continue,
                written => written?.into_iter(),
            };
            return Ok(refusals
                .into_iter()
                .filter_map(|it| it.or_else(|| written.next()))
                .collect());
        }
    }

    fn operation(&self, StateWrite { partition, state, expected }: &StateWrite) -> Operation {
        let mut data = to_json(&StateJson {
            controller_epoch: state.controller_epoch,
            leader: state.leader.unwrap_or(BrokerId::NONE),
            version: 1,
            leader_epoch: state.leader_epoch,
            isr: state.isr.clone(),
            leader_recovery_state: state.is_recovering.then_some(RECOVERING),
            unknown: Map::new(),
        });
        let path = paths::partition_state(partition);
        match expected {
            Some(_) => data = self.shared.unknown_state_fields.keep(&path, data),
            None => self.shared.unknown_state_fields.note(&path, None),
        }
        Operation::replace(path, data, *expected)
    }

    fn decode_state(&self, path: &str, data: &[u8]) -> Result<PartitionState> {
        let mut znode: StateJson = parse_json(path, data)?;
        // The field must not be among those that are kept, or a recovery could never end.
        let is_recovering = znode.leader_recovery_state.take() == Some(RECOVERING);
        let is_plain = znode.unknown.is_empty() && znode.version <= 1;
        let kept = (!is_plain).then(|| to_json(&znode));
        self.shared.unknown_state_fields.note(path, kept.as_deref());
        let StateJson { controller_epoch, leader, leader_epoch, isr, .. } = znode;
        let leader = BrokerId::known(leader.0);
        Ok(PartitionState { controller_epoch, leader, leader_epoch, isr, is_recovering })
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

    /// Whether the znode is at the expected version, and names this write's leader and epoch.
    pub fn only_changes_isr_of(&self, found: &Versioned<PartitionState>) -> bool {
        let (ours, theirs) = (&self.state, &found.value);
        Some(found.version) == self.expected
            && (ours.leader, ours.leader_epoch) == (theirs.leader, theirs.leader_epoch)
    }
}
