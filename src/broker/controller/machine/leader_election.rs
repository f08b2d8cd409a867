//! Chooses each partition's leader and ISR, like Kafka's `PartitionLeaderElectionAlgorithms`.
//!
//! [`choose_leader_and_isr`] is the one rule for new partitions, failover, controlled shutdown, and
//! preferred and unclean elections. The methods at the end of the file start the elections that no
//! failure causes.

use std::collections::BTreeMap;

use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_zk::PartitionState;

use super::log_reports::LogReports;
use super::{Controller, Election, Refusal};
use crate::controller::decision::Cause;

/// Whether a replica is able to lead, or to stay in the ISR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Serving,
    /// Its broker has asked for a controlled shutdown.
    Stopping,
    /// The assignment does not name it, so it is no replica, whatever the ISR says.
    Unassigned,
    /// Its broker has registered again since the replica was last known to be in sync, and has not
    /// yet had the chance to report a loss.
    Restarted,
    /// It has reported that it may have lost committed records.
    InDoubt,
    LogFailed,
    Gone,
}

impl Health {
    /// Lower is better. A replica without a rank cannot serve at all.
    fn rank(self) -> Option<u8> {
        match self {
            Self::Serving => Some(0),
            Self::Stopping => Some(1),
            Self::Restarted => Some(2),
            Self::Unassigned | Self::InDoubt | Self::LogFailed | Self::Gone => None,
        }
    }

    pub fn is_online(self) -> bool {
        !matches!(self, Self::LogFailed | Self::Gone)
    }

    /// The cause to record when a replica in this condition loses leadership or leaves the ISR.
    fn removal_cause(self, broker: BrokerId) -> Option<Cause> {
        match self {
            Self::Serving => None,
            Self::Stopping => Some(Cause::Stopping(broker)),
            Self::Unassigned => Some(Cause::Unassigned(broker)),
            Self::Restarted => Some(Cause::Restarted(broker)),
            Self::InDoubt => Some(Cause::InDoubt(broker)),
            Self::LogFailed => Some(Cause::LogFailed(broker)),
            Self::Gone => Some(Cause::Gone(broker)),
        }
    }
}

/// What an election should do besides replacing a leader that cannot serve.
#[derive(Clone, Copy, Debug, Default)]
pub struct ElectionOptions {
    /// Give leadership to the first assigned replica, if it is in the ISR.
    pub preferred_leader: bool,
    /// Whether a replica outside the ISR may lead. `None` until the topic's setting has been read,
    /// unless an operator asked for an unclean election.
    pub unclean: Option<bool>,
    /// An operator asked for the unclean election, so it waits for no replica's report.
    pub is_forced: bool,
    /// Raise the leader epoch even if leader and ISR stay the same. Brokers ignore a LeaderAndIsr
    /// request without a higher epoch, and so would miss a new assignment.
    pub new_epoch: Option<Cause>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub leader: Option<BrokerId>,
    pub isr: Vec<BrokerId>,
    pub cause: Cause,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ElectionResult {
    Keep,
    Change(Change),
    /// Only a replica outside the ISR could lead, so `unclean.leader.election.enable` decides.
    NeedsUncleanSetting,
}

/// Chooses a partition's leader and ISR. Every kind of election goes through this function.
///
/// The ISR shrinks to its healthiest members. The leader stays if it is one of them; otherwise the
/// first of them in assignment order leads. For example, with replicas `[1,2,3]` and ISR `[1,3,2]`,
/// the failure of broker 1 gives leader 2 and ISR `[3,2]`.
pub fn choose_leader_and_isr(
    replicas: &[BrokerId],
    state: Option<&PartitionState>,
    reports: &LogReports,
    options: ElectionOptions,
    health: impl Fn(BrokerId) -> Health,
) -> ElectionResult {
    let Some(state) = state else { return choose_first_leader(replicas, health) };
    let isr = healthiest(&state.isr, &health);
    // The first replica in assignment order, not in ISR order, that holds every committed record.
    let Some(successor) = replicas.iter().copied().find(|id| isr.contains(id)) else {
        return choose_without_isr(replicas, state, reports, options, health);
    };
    let removal_cause = |broker| health(broker).removal_cause(broker);
    let (leader, cause) = match state.leader {
        None => (successor, Some(Cause::Returned(successor))),
        Some(old) if !isr.contains(&old) => {
            (successor, removal_cause(old).or(Some(Cause::Returned(successor))))
        }
        Some(old) if options.preferred_leader && old != successor && successor == replicas[0] => {
            (successor, Some(Cause::Preferred(successor)))
        }
        Some(old) => {
            let evicted = state.isr.iter().copied().find(|id| !isr.contains(id));
            (old, evicted.and_then(removal_cause).or(options.new_epoch))
        }
    };
    cause.map_or(ElectionResult::Keep, |cause| {
        ElectionResult::Change(Change { leader: Some(leader), isr, cause })
    })
}

/// The brokers that share the best [`Health::rank`]. A stopping or restarted broker thus leaves the
/// ISR if a healthier member exists, and stays if none does.
fn healthiest(brokers: &[BrokerId], health: impl Fn(BrokerId) -> Health) -> Vec<BrokerId> {
    let best = brokers.iter().filter_map(|&id| health(id).rank()).min();
    brokers.iter().copied().filter(|&id| best.is_some() && health(id).rank() == best).collect()
}

/// Chooses a new partition's leader. Its log is empty, so all of the healthiest replicas are in
/// sync.
fn choose_first_leader(
    replicas: &[BrokerId],
    health: impl Fn(BrokerId) -> Health,
) -> ElectionResult {
    let isr = healthiest(replicas, health);
    match isr.first() {
        Some(&leader) => {
            ElectionResult::Change(Change { leader: Some(leader), isr, cause: Cause::Created })
        }
        None => ElectionResult::Keep,
    }
}

/// Handles a partition that has no ISR member fit to lead. It stays offline until one of these
/// happens:
///
/// - A member returns with its log intact.
/// - Every member has returned in doubt, and every replica has reported its log. The most complete
///   one then holds whatever has survived.
/// - An unclean election is allowed. It takes the most complete live replica, and may lose records.
fn choose_without_isr(
    replicas: &[BrokerId],
    state: &PartitionState,
    reports: &LogReports,
    options: ElectionOptions,
    health: impl Fn(BrokerId) -> Health,
) -> ElectionResult {
    let elect = |leader, cause| {
        ElectionResult::Change(Change { leader: Some(leader), isr: vec![leader], cause })
    };
    let mut live = Vec::from_iter(replicas.iter().copied().filter(|&id| health(id).is_online()));
    if state.isr.iter().all(|&id| health(id) == Health::InDoubt)
        && live.len() == replicas.len()
        && replicas.iter().all(|&id| reports.knows_log_of(id))
        && let Some(leader) = reports.most_complete(replicas)
    {
        return elect(leader, Cause::MostComplete);
    }
    if live.iter().any(|&id| health(id) != Health::Stopping) {
        live.retain(|&id| health(id) != Health::Stopping);
    }
    // Replicas report their logs only once the partition has gone offline.
    let can_compare =
        live.len() == 1 || options.is_forced || live.iter().all(|&id| reports.has_answered(id));
    match (reports.most_complete(&live).filter(|_| can_compare), options.unclean) {
        (Some(_), None) => ElectionResult::NeedsUncleanSetting,
        (Some(leader), Some(true)) => elect(leader, Cause::Unclean),
        _ => {
            let lost =
                state.leader.map(|old| health(old).removal_cause(old).unwrap_or(Cause::Unclean));
            // The last members stay in the ISR: it is the only record of who may lead again.
            let offline = |cause| Change { leader: None, isr: state.isr.clone(), cause };
            lost.or(options.new_epoch)
                .map_or(ElectionResult::Keep, |cause| ElectionResult::Change(offline(cause)))
        }
    }
}

impl Controller {
    /// Starts an election that an operator asked for. [`Self::election_outcome`] gives the result.
    pub fn elect(&mut self, election: Election, id: &TopicPartition) -> Result<(), Refusal> {
        self.partition(id)?;
        if self.election_outcome(election, id).is_ok() {
            return Err(Refusal::ElectionNotNeeded);
        }
        self.mark_dirty(id.clone(), |pending| match election {
            Election::Preferred => {
                pending.options.preferred_leader = true;
                pending.reread_state = true;
            }
            Election::Unclean => {
                pending.options.unclean = Some(true);
                pending.options.is_forced = true;
            }
        });
        Ok(())
    }

    /// Succeeds if the partition has the leader that this type of election aims for.
    pub fn election_outcome(&self, election: Election, id: &TopicPartition) -> Result<(), Refusal> {
        let partition = self.partition(id)?;
        let preferred = partition.assignment.replicas[0];
        match (election, partition.leader()) {
            (Election::Preferred, leader) if leader == Some(preferred) => Ok(()),
            (Election::Preferred, _) => Err(Refusal::PreferredLeaderUnfit(preferred)),
            (Election::Unclean, Some(_)) => Ok(()),
            (Election::Unclean, None) => Err(Refusal::NoReplicaOnline),
        }
    }

    /// The check of `auto.leader.rebalance.enable`: starts preferred elections for each broker that
    /// leads too few of the partitions of which it is the preferred leader.
    pub(super) fn rebalance(&mut self) {
        #[derive(Default)]
        struct Share {
            preferred: i64,
            led_by_others: Vec<TopicPartition>,
        }
        let mut shares: BTreeMap<BrokerId, Share> = BTreeMap::new();
        for (id, partition) in &self.partitions {
            let preferred = partition.assignment.replicas[0];
            if self.brokers.is_live_and_not_stopping(preferred) && !partition.assignment.is_moving()
            {
                let share = shares.entry(preferred).or_default();
                share.preferred += 1;
                share
                    .led_by_others
                    .extend((partition.leader() != Some(preferred)).then(|| id.clone()));
            }
        }
        let tolerated = i64::from(self.policy.leader_imbalance_per_broker_percentage);
        for Share { preferred, led_by_others } in shares.into_values() {
            if led_by_others.len() as i64 * 100 > preferred * tolerated {
                for id in led_by_others {
                    self.mark_dirty(id, |pending| pending.options.preferred_leader = true);
                }
            }
        }
    }
}
