//! The rules for the controller's three requests: LeaderAndIsr, StopReplica and UpdateMetadata.
//!
//! [`ControllerFence`] refuses a request that comes from the past. [`LogEvidence`] decides whether
//! a log that may no longer belong on this broker is kept, deleted or set aside.

use std::time::Instant;

use zurau_wire::ids::{BrokerEpoch, BrokerId, ControllerEpoch, TopicIncarnation};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::StoredTopic;

/// Which controller sent a request, and for which registration of the broker it is meant.
#[derive(Clone, Copy, Debug)]
pub struct RequestOrigin {
    pub controller_epoch: ControllerEpoch,
    pub broker_epoch: Option<BrokerEpoch>,
    /// When the broker accepted the connection that brought the request.
    pub connected_at: Instant,
}

/// Lets no request through that is older than one already carried out.
#[derive(Default)]
pub struct ControllerFence {
    controller_epoch: ControllerEpoch,
    connected_at: Option<Instant>,
    /// The latest registration of this broker that is known to have ended.
    ended: Option<BrokerEpoch>,
    /// The earliest registration under which this process has carried out a request.
    first: Option<BrokerEpoch>,
    /// Who sent the last UpdateMetadata, and to which registration of this broker.
    last_update: Option<(ControllerEpoch, Option<BrokerEpoch>)>,
}

impl ControllerFence {
    pub fn admit(
        &mut self,
        origin: RequestOrigin,
        own_epoch: BrokerEpoch,
    ) -> Result<(), ErrorCode> {
        // A newer epoch than ours is fine: the controller may see our registration before we do.
        if origin.broker_epoch.is_some_and(|meant| meant < own_epoch || Some(meant) == self.ended) {
            return Err(ErrorCode::StaleBrokerEpoch);
        }
        if origin.controller_epoch < self.controller_epoch {
            return Err(ErrorCode::StaleControllerEpoch);
        }
        // A controller that gets no answer sends the request again on a new connection, and goes
        // on. The first copy may still arrive, and must not undo what has followed it.
        let channel = (origin.controller_epoch, Some(origin.connected_at));
        if channel < (self.controller_epoch, self.connected_at) {
            return Err(ErrorCode::BrokerNotAvailable);
        }
        (self.controller_epoch, self.connected_at) = channel;
        self.first.get_or_insert(own_epoch);
        Ok(())
    }

    /// A broker that has just started has forgotten which controllers it heard from. A deposed one
    /// could have it follow a deposed leader, and catching up with that one proves nothing.
    pub fn controller_elected(&mut self, epoch: ControllerEpoch) {
        if epoch > self.controller_epoch {
            (self.controller_epoch, self.connected_at) = (epoch, None);
        }
    }

    /// Whether a topic may have had a log on this broker before this process started.
    pub fn is_older_than_process(&self, topic: &StoredTopic) -> bool {
        self.first.is_none_or(|first| first.began_after(topic.created))
    }

    /// A request for a registration that has ended could bring back a log that the broker is about
    /// to delete. The next registration is told everything anyway.
    pub fn registration_ended(&mut self, epoch: BrokerEpoch) {
        self.ended = Some(epoch);
    }

    /// Takes note of an UpdateMetadata, and tells whether it is the first from this controller to
    /// this registration. Topics may have been deleted before that without the broker being told.
    pub fn may_have_missed_updates(&mut self, update: RequestOrigin) -> bool {
        let channel = (update.controller_epoch, update.broker_epoch);
        self.last_update.replace(channel) != Some(channel)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    Keep,
    /// It is no longer assigned, but the ISR still counts on it, so it may be the only copy.
    KeepWhileInIsr,
    Delete,
    SetAside,
}

/// What a broker knows about one of its logs.
///
/// A log is deleted only on evidence that it was meant to be: a StopReplica request that ZooKeeper
/// agrees with, or the controller's note under `/zurau/orphans`. That ZooKeeper does not mention a
/// log is no evidence, because ZooKeeper may be the one that lost data. Such a log is a stray. It
/// is set aside, so that no later topic of its name can take it for its own.
pub struct LogEvidence<'a> {
    /// The topic that the log was made for, unless Kafka made it and it has not been used since.
    pub incarnation: Option<TopicIncarnation>,
    /// The topic that has the log's name now.
    pub topic: Option<&'a StoredTopic>,
    pub is_marked_for_deletion: bool,
    pub is_noted_as_orphan: bool,
    pub is_in_isr: bool,
}

impl LogEvidence<'_> {
    /// `is_requested` says whether the controller has asked for the deletion. A request that comes
    /// late must not delete a replica that has become valid again.
    pub fn disposal(&self, broker: BrokerId, partition: i32, is_requested: bool) -> Disposal {
        let unknown = if self.is_noted_as_orphan { Disposal::Delete } else { Disposal::SetAside };
        let is_another = |it: &StoredTopic| {
            self.incarnation.is_some_and(|ours| ours.differs_from(it.incarnation))
        };
        let Some(topic) = self.topic.filter(|it| !is_another(it)) else { return unknown };
        if self.is_marked_for_deletion && is_requested {
            return Disposal::Delete;
        }
        // A malformed assignment says nothing.
        let Some(assignment) = &topic.assignment else { return Disposal::Keep };
        let replicas = assignment.value.get(&partition).cloned().unwrap_or_default();
        if is_requested {
            // Kafka's controller asks while the replica is still listed among those being removed.
            let is_wanted = replicas.target().contains(&broker);
            return if is_wanted { Disposal::Keep } else { Disposal::Delete };
        }
        // A note for an assigned replica is about an earlier topic, if the log may be of one.
        let may_be_earlier =
            self.is_noted_as_orphan && self.incarnation.is_none() && !self.is_in_isr;
        let is_assigned = replicas.replicas.contains(&broker) && !may_be_earlier;
        match (is_assigned, self.is_in_isr) {
            (true, _) => Disposal::Keep,
            (false, true) => Disposal::KeepWhileInIsr,
            (false, false) => unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_for_a_registration_that_has_ended_is_refused() {
        let origin = |meant| RequestOrigin {
            controller_epoch: ControllerEpoch(1),
            broker_epoch: Some(BrokerEpoch(meant)),
            connected_at: Instant::now(),
        };
        let (mut fence, own) = (ControllerFence::default(), BrokerEpoch(7));
        assert_eq!(fence.admit(origin(7), own), Ok(()));
        fence.registration_ended(own);
        assert_eq!(fence.admit(origin(7), own), Err(ErrorCode::StaleBrokerEpoch));
        assert_eq!(fence.admit(origin(8), own), Ok(()));
    }
}
