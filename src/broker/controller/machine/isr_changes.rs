//! Stores the ISR changes that leaders ask for with AlterPartition, from level 2.7 on.
//!
//! A request takes three steps. The partitions' states are read again, because a leader at a lower
//! level writes them itself. Any election that this calls for comes first. Then each proposal is
//! judged, and written under the version that the leader based it on, in the same leader epoch.

use std::mem::take;

use itertools::Itertools;
use zurau_wire::ids::{BrokerEpoch, BrokerId, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::{PartitionState, StateOutcome, StateWrite, Versioned, are_replicas};

use super::leader_election::Health;
use super::{
    Controller, INELIGIBLE_REPLICA, IsrOutcome, IsrProposal, ProposedTopic, Refusal, Request,
};

/// The AlterPartition request that is being served.
#[derive(Default)]
pub struct IsrChanges {
    leader: BrokerId,
    unjudged: Vec<IsrProposal>,
    /// One for each proposal, in order. `None` while it is being written.
    outcomes: Vec<Option<IsrOutcome>>,
}

impl IsrChanges {
    pub fn is_writing(&self) -> bool {
        self.outcomes.iter().any(Option::is_none)
    }
}

enum Verdict {
    Write(StateWrite),
    /// The state is as proposed, as when the answer to an earlier attempt was lost.
    AlreadyStored(Versioned<PartitionState>),
}

impl Controller {
    /// Starts to serve an AlterPartition. [`Self::take_isr_outcomes`] gives the answers.
    pub fn alter_partitions(
        &mut self,
        leader: BrokerId,
        epoch: BrokerEpoch,
        proposals: Vec<IsrProposal>,
    ) -> Result<(), Refusal> {
        self.check_broker_epoch(leader, epoch)?;
        self.isrs_changed(proposals.iter().filter_map(|it| self.partition_of(it).ok()).collect());
        self.isr_changes = IsrChanges { leader, unjudged: proposals, outcomes: Vec::new() };
        Ok(())
    }

    /// One outcome for each proposal, once [`Self::next_request`] has returned `None`.
    pub fn take_isr_outcomes(&mut self) -> Vec<IsrOutcome> {
        let outcomes = take(&mut self.isr_changes.outcomes).into_iter();
        outcomes.map(|outcome| outcome.expect("ZooKeeper comes first")).collect()
    }

    pub(super) fn judge_isr_proposals(&mut self) -> Option<Request> {
        let mut writes = Vec::new();
        for proposal in take(&mut self.isr_changes.unjudged) {
            let outcome = match self.judge(self.isr_changes.leader, &proposal) {
                Ok(Verdict::Write(write)) => {
                    writes.push(write);
                    None
                }
                Ok(Verdict::AlreadyStored(state)) => Some(Ok(state)),
                Err(code) => Some(Err(code)),
            };
            self.isr_changes.outcomes.push(outcome);
        }
        (!writes.is_empty()).then_some(Request::WriteStates(writes))
    }

    pub(super) fn isr_proposals_written(&mut self, written: Vec<(StateWrite, StateOutcome)>) {
        let mut outcomes = take(&mut self.isr_changes.outcomes);
        let open = outcomes.iter_mut().filter(|outcome| outcome.is_none());
        for (slot, (StateWrite { partition, state, .. }, outcome)) in open.zip_eq(written) {
            *slot = Some(match outcome {
                StateOutcome::Written(version) => {
                    let stored = Versioned { value: state, version };
                    self.apply_state(partition, stored.clone());
                    Ok(stored)
                }
                StateOutcome::Conflict(found) => {
                    self.apply_state(partition, found);
                    Err(ErrorCode::InvalidUpdateVersion)
                }
                StateOutcome::Gone => Err(ErrorCode::UnknownTopicOrPartition),
            });
        }
        self.isr_changes.outcomes = outcomes;
    }

    /// The partition that a proposal is for, unless it is for an earlier topic of that name.
    fn partition_of(&self, proposal: &IsrProposal) -> Result<TopicPartition, ErrorCode> {
        let topic = match &proposal.topic {
            ProposedTopic::Name(name) => name,
            ProposedTopic::Id(id) => self.identities.name(*id).ok_or(ErrorCode::UnknownTopicId)?,
        };
        let is_meant = self.identities.get(topic).is_some_and(|current| {
            proposal.incarnation.is_none_or(|meant| !meant.differs_from(current.incarnation))
        });
        let id = is_meant.then(|| topic.partition(proposal.partition));
        id.ok_or(ErrorCode::UnknownTopicOrPartition)
    }

    fn judge(&self, leader: BrokerId, proposal: &IsrProposal) -> Result<Verdict, ErrorCode> {
        let id = self.partition_of(proposal)?;
        let partition = self.partitions.get(&id).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let stored = partition.state.as_ref().ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let Versioned { value: current, version } = stored;
        let &IsrProposal { leader_epoch, is_recovering, .. } = proposal;
        let isr = proposal.isr.iter().map(|&(member, _)| member).collect_vec();

        if leader_epoch > current.leader_epoch || proposal.version > *version {
            // Only a later controller can have told the leader of a later state.
            return Err(ErrorCode::NotController);
        } else if leader_epoch < current.leader_epoch {
            return Err(ErrorCode::FencedLeaderEpoch);
        } else if current.leader != Some(leader) || !are_replicas(&isr) || !isr.contains(&leader) {
            return Err(ErrorCode::InvalidRequest);
        }
        let mut added = proposal.isr.iter().filter(|(it, _)| !current.isr.contains(it)).peekable();
        let has_same_isr = added.peek().is_none() && isr.len() == current.isr.len();
        if has_same_isr && is_recovering == current.is_recovering {
            return Ok(Verdict::AlreadyStored(stored.clone()));
        } else if proposal.version < *version {
            return Err(ErrorCode::InvalidUpdateVersion);
        } else if is_recovering && (isr.len() > 1 || !current.is_recovering) {
            // Only an election begins a recovery, and nobody may follow until it has ended.
            return Err(ErrorCode::InvalidRequest);
        }
        // A follower that has registered again since the fetch that justified its admission may
        // have lost what that fetch showed (KIP-903).
        let is_eligible = |&(member, epoch): &(BrokerId, Option<BrokerEpoch>)| {
            self.brokers.health(member, &id, partition) == Health::Serving
                && epoch.is_none_or(|epoch| self.check_broker_epoch(member, epoch).is_ok())
        };
        if !added.all(is_eligible) {
            return Err(INELIGIBLE_REPLICA);
        }
        let (controller_epoch, leader) = (self.epoch, Some(leader));
        let state = PartitionState { controller_epoch, leader, leader_epoch, isr, is_recovering };
        Ok(Verdict::Write(StateWrite { partition: id, state, expected: Some(*version) }))
    }
}
