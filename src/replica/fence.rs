//! The rules by which a broker turns away what comes from the past.

use std::time::Instant;

use super::Leadership;
use crate::ids::{BrokerEpoch, ControllerEpoch, LeaderEpoch, ZkVersion};
use crate::protocol::ErrorCode;

/// Turns away a request that was made under another leader epoch than ours.
pub fn check_leader_epoch(ours: LeaderEpoch, theirs: Option<LeaderEpoch>) -> Result<(), ErrorCode> {
    match theirs {
        Some(theirs) if theirs < ours => Err(ErrorCode::FencedLeaderEpoch),
        Some(theirs) if theirs > ours => Err(ErrorCode::UnknownLeaderEpoch),
        _ => Ok(()),
    }
}

/// A role needs a newer leader epoch. Only a replica without a role may be given the same again,
/// and not with an ISR from before `idle_since`, the last version that it may have written itself.
pub fn check_appointment(
    ours: LeaderEpoch,
    idle_since: Option<ZkVersion>,
    given: &Leadership,
) -> Result<(), ErrorCode> {
    let is_current = idle_since.is_some_and(|version| given.version >= version);
    let is_news = given.epoch > ours || (given.epoch == ours && is_current);
    if is_news { Ok(()) } else { Err(ErrorCode::StaleControllerEpoch) }
}

/// Where an order of a controller comes from, and for which life of the broker it is meant.
#[derive(Clone, Copy, Debug)]
pub struct Provenance {
    pub controller_epoch: ControllerEpoch,
    pub broker_epoch: Option<BrokerEpoch>,
    /// When the broker accepted the connection that brought it.
    pub connected_at: Instant,
}

/// Lets no order through that is older than one already carried out.
#[derive(Default)]
pub struct OrderFence {
    controller_epoch: ControllerEpoch,
    connected_at: Option<Instant>,
    /// The latest registration of this broker that is known to have ended.
    retired: Option<BrokerEpoch>,
    /// Who sent the last UpdateMetadata, and to which life of this broker.
    informed: Option<(ControllerEpoch, Option<BrokerEpoch>)>,
}

impl OrderFence {
    pub fn admit(&mut self, order: Provenance, own_epoch: BrokerEpoch) -> Result<(), ErrorCode> {
        // A newer epoch than ours is fine: the controller may see our registration before we do.
        if order.broker_epoch.is_some_and(|meant| meant < own_epoch || Some(meant) == self.retired)
        {
            return Err(ErrorCode::StaleBrokerEpoch);
        }
        if order.controller_epoch < self.controller_epoch {
            return Err(ErrorCode::StaleControllerEpoch);
        }
        // A controller that gets no answer sends the order again on a new connection, and goes on.
        // The first copy may still arrive, and must not undo what has followed it.
        let channel = (order.controller_epoch, Some(order.connected_at));
        if channel < (self.controller_epoch, self.connected_at) {
            return Err(ErrorCode::BrokerNotAvailable);
        }
        (self.controller_epoch, self.connected_at) = channel;
        Ok(())
    }

    /// An order for a registration that has ended could bring back a log that the broker is about
    /// to delete by its notes. The next registration is told everything anyway.
    pub fn retire(&mut self, ended: BrokerEpoch) {
        self.retired = Some(ended);
    }

    /// Takes note of an UpdateMetadata, and tells whether it is the first on its channel.
    pub fn may_have_missed_updates(&mut self, update: Provenance) -> bool {
        let channel = (update.controller_epoch, update.broker_epoch);
        self.informed.replace(channel) != Some(channel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::BrokerId;

    #[test]
    fn an_order_for_a_registration_that_has_ended_is_refused() {
        let order = |meant| Provenance {
            controller_epoch: ControllerEpoch(1),
            broker_epoch: Some(BrokerEpoch(meant)),
            connected_at: Instant::now(),
        };
        let (mut fence, own) = (OrderFence::default(), BrokerEpoch(7));
        assert_eq!(fence.admit(order(7), own), Ok(()));
        fence.retire(own);
        assert_eq!(fence.admit(order(7), own), Err(ErrorCode::StaleBrokerEpoch));
        assert_eq!(fence.admit(order(8), own), Ok(()));
    }

    #[test]
    fn the_same_epoch_is_taken_again_only_when_idle_and_with_a_current_isr() {
        let is_taken = |epoch, version, idle_since: Option<i32>| {
            let given = Leadership {
                leader: Some(BrokerId(1)),
                epoch: LeaderEpoch(epoch),
                controller_epoch: ControllerEpoch(1),
                replicas: vec![BrokerId(1)],
                isr: vec![BrokerId(1)],
                version: ZkVersion(version),
            };
            check_appointment(LeaderEpoch(5), idle_since.map(ZkVersion), &given).is_ok()
        };
        assert!(is_taken(6, 0, None) && is_taken(5, 8, Some(8)));
        assert!(!is_taken(5, 7, Some(8)) && !is_taken(5, 8, None) && !is_taken(4, 9, Some(8)));
    }
}
