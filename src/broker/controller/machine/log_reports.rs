//! What the replicas of a partition have said about their logs, in their responses to LeaderAndIsr.
//!
//! A replica reports when it is in doubt (see `replication/rules/doubt.rs`), and when its partition
//! has no leader. Nothing of this is stored: a new controller sends LeaderAndIsr, and hears it
//! again.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use zurau_wire::ids::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, TopicPartition};
use zurau_zk::PartitionState;

use super::Controller;
use crate::replication::LogReport;

#[derive(Default)]
pub struct LogReports {
    in_doubt: Vec<BrokerId>,
    /// The answers since the partition went offline. No log changes without a leader, so they stay
    /// true. A Java broker answers without a report.
    answers: BTreeMap<BrokerId, Option<LogReport>>,
    /// The leader, and the larger ISR from before its leader epoch.
    elected: Option<(BrokerId, Vec<BrokerId>)>,
}

impl LogReports {
    pub fn is_in_doubt(&self, replica: BrokerId) -> bool {
        self.in_doubt.contains(&replica)
    }

    pub fn has_answered(&self, replica: BrokerId) -> bool {
        self.answers.contains_key(&replica)
    }

    pub fn knows_log_of(&self, replica: BrokerId) -> bool {
        self.log_of(replica).is_some()
    }

    fn log_of(&self, replica: BrokerId) -> Option<&LogReport> {
        self.answers.get(&replica)?.as_ref()
    }

    /// The candidate with the latest leader epoch, and among those the longest log, as in KIP-966.
    /// A log that ends below another's high watermark comes after those that do not. One of which
    /// nothing is known beats only an empty one. Ties go to the first candidate.
    pub fn most_complete(&self, candidates: &[BrokerId]) -> Option<BrokerId> {
        let logs = candidates.iter().filter_map(|&id| self.log_of(id));
        let committed = logs.map(|log| log.high_watermark).max().unwrap_or_default();
        candidates.iter().copied().min_by_key(|&id| {
            Reverse(match self.log_of(id) {
                Some(log) if log.log_end == Offset(0) => None,
                Some(log) => Some(Some((log.log_end >= committed, log.last_epoch, log.log_end))),
                None => Some(None),
            })
        })
    }

    /// The state to elect from. A leader that has refused to lead has committed nothing, so the
    /// members that its election took out of the ISR are still in sync, and are put back.
    pub fn undo_refused<'a>(
        &self,
        state: &'a PartitionState,
        replicas: &[BrokerId],
    ) -> Cow<'a, PartitionState> {
        match &self.elected {
            Some((leader, isr)) if self.is_in_doubt(*leader) => {
                let isr = isr
                    .iter()
                    .copied()
                    .filter(|id| replicas.contains(id) || state.isr.contains(id));
                Cow::Owned(PartitionState { isr: isr.collect(), ..state.clone() })
            }
            _ => Cow::Borrowed(state),
        }
    }

    pub fn state_written(&mut self, before: Option<&PartitionState>, after: &PartitionState) {
        let Some(leader) = after.leader else { return self.elected = None };
        // Under a leader, logs change and doubts end.
        let in_doubt = std::mem::take(self).in_doubt;
        let before = before.iter().flat_map(|it| &it.isr).filter(|id| !in_doubt.contains(id));
        if before.clone().count() > after.isr.len() && before.clone().contains(&leader) {
            self.elected = Some((leader, before.copied().collect()));
        }
    }

    /// The broker has registered again, perhaps with another disk.
    pub fn forget(&mut self, replica: BrokerId) {
        self.in_doubt.retain(|&id| id != replica);
        self.answers.remove(&replica);
        self.elected.take_if(|(leader, _)| *leader == replica);
    }
}

impl Controller {
    pub(super) fn logs_reported(
        &mut self,
        broker: BrokerId,
        epoch: BrokerEpoch,
        reports: Vec<(TopicPartition, LeaderEpoch, Option<LogReport>)>,
    ) {
        if self.brokers.get(broker).is_none_or(|it| it.epoch != epoch) {
            return;
        }
        let mut is_current = true;
        for (id, leader_epoch, report) in reports {
            let Some(partition) = self.partitions.get_mut(&id) else { continue };
            let state = partition.state.as_ref().map(|it| &it.value);
            let Some(state) = state.filter(|it| it.leader_epoch == leader_epoch) else {
                // If it is still a replica, it will also answer the request of the later epoch.
                let is_assigned = partition.assignment.replicas.contains(&broker);
                is_current &= !(is_assigned && report.is_some_and(|it| it.is_in_doubt));
                continue;
            };
            if state.leader.is_none() {
                partition.reports.answers.insert(broker, report);
            } else if !state.isr.contains(&broker) {
                // A follower outside the ISR catches up first, and that ends its doubt.
                continue;
            }
            let in_doubt = &mut partition.reports.in_doubt;
            in_doubt.retain(|&id| id != broker);
            in_doubt.extend(report.filter(|it| it.is_in_doubt).map(|_| broker));
            self.dirty_partitions.insert(id);
        }
        if is_current && self.brokers.note_answer(broker) {
            self.dirty_partitions.extend(self.reassignments().into_iter().map(|(id, _)| id));
        }
    }
}
