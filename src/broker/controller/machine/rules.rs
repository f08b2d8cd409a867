//! Who leads a partition and who stays in its ISR. Every election goes through [`decide`].

use zurau_wire::ids::BrokerId;
use zurau_zk::PartitionState;

use crate::controller::decision::Cause;

/// How fit one replica is to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Serving,
    /// Its broker has asked for a controlled shutdown.
    Stopping,
    /// The assignment does not name it, so it is no replica, whatever the ISR says.
    Unassigned,
    /// Its broker has been away since it was last known to be in sync, and may have lost whatever
    /// it had not flushed.
    Restarted,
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
            Self::Unassigned | Self::LogFailed | Self::Gone => None,
        }
    }

    pub fn is_online(self) -> bool {
        !matches!(self, Self::LogFailed | Self::Gone)
    }

    fn complaint(self, broker: BrokerId) -> Option<Cause> {
        match self {
            Self::Serving => None,
            Self::Stopping => Some(Cause::Stopping(broker)),
            Self::Unassigned => Some(Cause::Unassigned(broker)),
            Self::Restarted => Some(Cause::Restarted(broker)),
            Self::LogFailed => Some(Cause::LogFailed(broker)),
            Self::Gone => Some(Cause::Gone(broker)),
        }
    }
}

/// What is wanted of a partition beyond having a fit leader.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    pub preferred_leader: bool,
    /// Whether a replica outside the ISR may lead. `None` until somebody has said.
    pub unclean: Option<bool>,
    /// Raise the leader epoch even if nothing else changes, so that the replicas listen.
    pub new_epoch: Option<Cause>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub leader: Option<BrokerId>,
    pub isr: Vec<BrokerId>,
    pub cause: Cause,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    Change(Change),
    /// Only a replica outside the ISR could lead, so `unclean.leader.election.enable` decides.
    NeedsUncleanSetting,
}

pub fn decide(
    replicas: &[BrokerId],
    state: Option<&PartitionState>,
    wishes: Wishes,
    health: impl Fn(BrokerId) -> Health,
) -> Verdict {
    let Some(state) = state else { return first_leader(replicas, health) };
    let isr = fittest(&state.isr, &health);
    // The first replica in assignment order, not in ISR order, that holds every committed record.
    let Some(successor) = replicas.iter().copied().find(|id| isr.contains(id)) else {
        return without_isr(replicas, state, wishes, health);
    };
    let complaint = |broker| health(broker).complaint(broker);
    let (leader, cause) = match state.leader {
        None => (successor, Some(Cause::Returned(successor))),
        Some(old) if !isr.contains(&old) => {
            (successor, complaint(old).or(Some(Cause::Returned(successor))))
        }
        Some(old) if wishes.preferred_leader && old != successor && successor == replicas[0] => {
            (successor, Some(Cause::Preferred(successor)))
        }
        Some(old) => {
            let evicted = state.isr.iter().copied().find(|id| !isr.contains(id));
            (old, evicted.and_then(complaint).or(wishes.new_epoch))
        }
    };
    cause
        .map_or(Verdict::Keep, |cause| Verdict::Change(Change { leader: Some(leader), isr, cause }))
}

/// Those of the brokers that no other is fitter than. So a stopping or restarted broker leaves the
/// ISR if a better replica is there, and carries on if it is all that there is.
fn fittest(brokers: &[BrokerId], health: impl Fn(BrokerId) -> Health) -> Vec<BrokerId> {
    let best = brokers.iter().filter_map(|&id| health(id).rank()).min();
    brokers.iter().copied().filter(|&id| best.is_some() && health(id).rank() == best).collect()
}

/// A new partition is empty, so every replica that serves is in sync.
fn first_leader(replicas: &[BrokerId], health: impl Fn(BrokerId) -> Health) -> Verdict {
    let isr = fittest(replicas, health);
    match isr.first() {
        Some(&leader) => {
            Verdict::Change(Change { leader: Some(leader), isr, cause: Cause::Created })
        }
        None => Verdict::Keep,
    }
}

/// No in-sync replica is online: either wait for one, or lead without some committed records.
fn without_isr(
    replicas: &[BrokerId],
    state: &PartitionState,
    wishes: Wishes,
    health: impl Fn(BrokerId) -> Health,
) -> Verdict {
    let outsider = fittest(replicas, &health).first().copied();
    match (outsider, wishes.unclean) {
        (Some(_), None) => Verdict::NeedsUncleanSetting,
        (Some(leader), Some(true)) => Verdict::Change(Change {
            leader: Some(leader),
            isr: vec![leader],
            cause: Cause::Unclean,
        }),
        _ => {
            let lost = state.leader.map(|old| health(old).complaint(old).unwrap_or(Cause::Unclean));
            // The last members stay in the ISR: it is the only record of who may lead again.
            let offline = |cause| Change { leader: None, isr: state.isr.clone(), cause };
            lost.or(wishes.new_epoch).map_or(Verdict::Keep, |cause| Verdict::Change(offline(cause)))
        }
    }
}
