//! What goes into the controller's state machine and what comes out.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use zurau_wire::ids::{
    BrokerEpoch, BrokerId, BrokerInfo, LeaderEpoch, TopicId, TopicIncarnation, TopicName,
    TopicPartition, ZkVersion,
};
use zurau_wire::protocol::{ErrorCode, InterBrokerVersion};
use zurau_zk::{
    MAX_REPLICAS, Orphan, PartitionState, ReassignmentPlan, Registration, ReplicaAssignment,
    StateOutcome, StateWrite, TopicAssignment, Versioned, Zxid,
};

use crate::controller::decision::Decision;
use crate::replication::{LeaderAndIsrOutcome, LogReport};

pub type Assignments = BTreeMap<TopicName, Versioned<TopicAssignment>>;
pub type TopicIdentities = BTreeMap<TopicName, TopicIdentity>;

/// What tells a topic from others of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicIdentity {
    pub incarnation: TopicIncarnation,
    pub id: Option<TopicId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub level: InterBrokerVersion,
    pub delete_topic_enable: bool,
    pub leader_imbalance_per_broker_percentage: i32,
}

/// What ZooKeeper holds when a controller takes over.
#[derive(Debug)]
pub struct Snapshot {
    pub brokers: Vec<Registration>,
    pub assignments: Assignments,
    pub identities: TopicIdentities,
    /// Each state, and when it was last written.
    pub states: Vec<(TopicPartition, (Versioned<PartitionState>, Zxid))>,
    pub deletions: Vec<TopicName>,
    /// The logs that brokers, registered or not, have yet to delete.
    pub orphans: Vec<Orphan>,
}

#[derive(Debug)]
pub enum Event {
    /// Every broker that is registered now.
    BrokersListed(Vec<Registration>),
    /// Every topic that exists now, sorted. One that somebody else has removed shows only here.
    TopicsListed(Vec<TopicName>),
    /// The assignments that are new or may have changed, and the identities of those topics.
    TopicsRead {
        changed: Assignments,
        identities: TopicIdentities,
    },
    DeletionsListed(Vec<TopicName>),
    PlanRead(Option<Versioned<ReassignmentPlan>>),
    /// Their leaders have rewritten these partitions' states.
    IsrsChanged(Vec<TopicPartition>),
    LogDirsFailed(Vec<BrokerId>),
    /// `unclean.leader.election.enable` may have been turned on somewhere.
    SettingsChanged,
    RebalanceDue,
    /// A broker answered LeaderAndIsr with a storage error for these partitions.
    ReplicasFailed {
        broker: BrokerId,
        epoch: BrokerEpoch,
        partitions: Vec<TopicPartition>,
    },
    /// A broker refused LeaderAndIsr for these partitions, because its logs have another topic id.
    TopicIdsRefused {
        broker: BrokerId,
        epoch: BrokerEpoch,
        partitions: Vec<(TopicPartition, Option<TopicId>)>,
    },
    /// A broker answered LeaderAndIsr for replicas that are in doubt or have no leader. Each report
    /// is for the leader epoch of the request. A Java broker gives none.
    LogsReported {
        broker: BrokerId,
        epoch: BrokerEpoch,
        reports: Vec<(TopicPartition, LeaderEpoch, Option<LogReport>)>,
    },
    /// A broker answered StopReplica, and no longer has these partitions.
    ReplicasDeleted {
        broker: BrokerId,
        batch_id: BatchId,
        partitions: Vec<TopicPartition>,
    },
    /// A broker's request queue is full. It gets a new channel and the full state instead.
    QueueFull(BrokerId),
}

impl Event {
    /// What a broker's response to LeaderAndIsr means. `entries` are sorted by partition.
    pub fn answering(
        broker: BrokerId,
        epoch: BrokerEpoch,
        entries: &[LeaderAndIsrEntry],
        outcomes: impl Iterator<Item = (TopicPartition, LeaderAndIsrOutcome)>,
    ) -> Vec<Self> {
        let (mut partitions, mut refused, mut reports) = (Vec::new(), Vec::new(), Vec::new());
        for (id, LeaderAndIsrOutcome { outcome, report }) in outcomes {
            let Ok(asked) = entries.binary_search_by(|it| it.partition.cmp(&id)) else { continue };
            let state = &entries[asked].state.value;
            if report.is_none() && outcome == Err(ErrorCode::KafkaStorageError) {
                partitions.push(id);
            } else if outcome == Err(ErrorCode::InconsistentTopicId) {
                refused.push((id, entries[asked].topic_id));
            } else if report.is_some() || state.leader.is_none() {
                reports.push((id, state.leader_epoch, report));
            }
        }
        let mut events = vec![Self::ReplicasFailed { broker, epoch, partitions }];
        if !refused.is_empty() {
            events.push(Self::TopicIdsRefused { broker, epoch, partitions: refused });
        }
        events.push(Self::LogsReported { broker, epoch, reports });
        events
    }
}

/// One partition of an AlterPartition request: the ISR that its leader wants stored.
#[derive(Clone, Debug)]
pub struct IsrProposal {
    pub topic: ProposedTopic,
    pub partition: i32,
    /// Only zurau leaders give it.
    pub incarnation: Option<TopicIncarnation>,
    pub leader_epoch: LeaderEpoch,
    /// The version of the state znode that the leader knows.
    pub version: ZkVersion,
    /// Each member, with the broker epoch in which it last fetched if the leader knows that.
    pub isr: Vec<(BrokerId, Option<BrokerEpoch>)>,
    pub is_recovering: bool,
}

#[derive(Clone, Debug)]
pub enum ProposedTopic {
    Name(TopicName),
    Id(TopicId),
}

/// A proposal adds a replica that may not join the ISR now. `kafka-protocol` lacks this code.
pub const INELIGIBLE_REPLICA: ErrorCode = ErrorCode::Unknown(107);

/// The state that ZooKeeper held once it had the proposed ISR.
pub type IsrOutcome = Result<Versioned<PartitionState>, ErrorCode>;

/// Something that the controller needs of ZooKeeper before it can go on.
#[derive(Debug)]
pub enum Request {
    /// Answered by [`Answer::States`].
    ReadStates(Vec<TopicPartition>),
    /// Answered by [`Answer::Outcomes`].
    WriteStates(Vec<StateWrite>),
    /// Conditional writes, answered by [`Answer::Assignments`] whether or not they took effect.
    WriteAssignments(Assignments),
    /// Answered by [`Answer::UncleanSettings`].
    ReadUncleanSettings(Vec<TopicName>),
    RemoveTopics(Vec<TopicName>),
    UnmarkForDeletion(Vec<TopicName>),
    /// Writes the znodes of logs that brokers have to delete, and removes those no longer needed.
    StoreOrphans {
        noted: Vec<Orphan>,
        forgotten: Vec<(BrokerId, TopicPartition)>,
    },
    /// Replaces the reassignment plan with what remains of it, if its znode still has this version.
    TrimPlan(Versioned<ReassignmentPlan>),
}

#[derive(Debug)]
pub enum Answer {
    States(HashMap<TopicPartition, Versioned<PartitionState>>),
    Outcomes(Vec<(StateWrite, StateOutcome)>),
    /// What each topic's znode holds now; `None` if it cannot be written or read.
    Assignments(Vec<(TopicName, Option<Versioned<TopicAssignment>>)>),
    UncleanSettings(Vec<(TopicName, bool)>),
    Done,
}

/// What the driver must do once ZooKeeper holds every change.
#[derive(Debug)]
pub enum Effect {
    /// Opens a channel to the broker, in place of any earlier one and what was queued on it.
    Connect(Registration),
    Disconnect(BrokerId),
    Send(BrokerId, Message),
    Record(Decision),
}

#[derive(Debug)]
pub enum Message {
    LeaderAndIsr { entries: Vec<LeaderAndIsrEntry>, leaders: Vec<BrokerInfo> },
    UpdateMetadata(Arc<Metadata>),
    StopReplica { partitions: Vec<StoppedReplica>, delete: bool, batch_id: BatchId },
}

/// A partition of StopReplica. From level 2.6 on, a broker that knows a later leader epoch than the
/// one given takes the request for a late one, and refuses it.
pub type StoppedReplica = (TopicPartition, Option<LeaderEpoch>);

/// Numbers the batches of requests that one controller sends, so that a StopReplica response can be
/// matched to its request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchId(pub(super) u64);

/// One partition of a LeaderAndIsr request. It tells a replica to lead, or whom to follow.
#[derive(Debug)]
pub struct LeaderAndIsrEntry {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub assignment: ReplicaAssignment,
    pub state: Versioned<PartitionState>,
    /// The broker cannot have this log yet, so it may create it even if a log directory is offline.
    pub is_new: bool,
    /// The broker is to lead even if its log is in doubt.
    pub is_chosen: bool,
}

#[derive(Debug)]
pub struct Metadata {
    pub brokers: Vec<BrokerInfo>,
    pub partitions: Vec<PartitionMetadata>,
}

#[derive(Clone, Debug)]
pub struct PartitionMetadata {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub replicas: Vec<BrokerId>,
    pub offline_replicas: Vec<BrokerId>,
    pub state: Versioned<PartitionState>,
    pub deleted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Election {
    /// Gives a partition back to its first replica.
    Preferred,
    /// Lets the most complete live replica lead a partition that has no leader.
    Unclean,
}

/// Why the controller turns down what a broker or a tool asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("This is not the correct controller for this cluster.")]
    NotController,
    #[error("Broker {0} is not registered.")]
    UnknownBroker(BrokerId),
    #[error("The broker has registered again since it sent the request.")]
    StaleBrokerEpoch,
    #[error("The partition does not exist.")]
    UnknownPartition,
    #[error("The topic is being deleted")]
    BeingDeleted,
    #[error("Leader election not needed for topic partition")]
    ElectionNotNeeded,
    #[error("The preferred leader, broker {0}, is not running or not in sync.")]
    PreferredLeaderUnfit(BrokerId),
    #[error("None of the partition's replicas is running.")]
    NoReplicaOnline,
    #[error("The replicas must be 1 to {MAX_REPLICAS} distinct broker ids.")]
    InvalidReplicas,
    #[error("Broker {0} cannot become a replica, because it is not running.")]
    ReplicaNotRunning(BrokerId),
    #[error("That would drop every in-sync replica; wait until one that stays has caught up.")]
    DropsWholeIsr,
    #[error("No partition reassignment is in progress.")]
    NotMoving,
    #[error("The topic's assignment could not be stored in ZooKeeper.")]
    NotStored,
}
