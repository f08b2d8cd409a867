//! From level 2.7 on a leader asks the controller to store its ISR changes, with AlterPartition.
//!
//! A request whose answer is lost may have been carried out, or may yet be. So the leader's high
//! watermark goes on waiting for the old and the new ISR together until one of these is known:
//!
//! - The state znode has left the version that the change is for. No copy of the request can then
//!   be stored any more.
//! - The controller has refused the only copy that was sent.
//!
//! If it refuses a later copy, an earlier one could still arrive when the reason has passed, and
//! admit a follower that the leader has stopped waiting for. The leader then withdraws the change:
//! it writes the old ISR to the znode again, which raises the version.

use zurau_wire::protocol::ErrorCode;
use zurau_zk::{PartitionState, StateOutcome, StateWrite, Versioned};

use crate::controller::machine::INELIGIBLE_REPLICA;

/// The controller's answer for one partition. A request without an answer counts as an error.
pub type ControllerAnswer = Result<Versioned<PartitionState>, ErrorCode>;

#[derive(Debug, PartialEq, Eq)]
pub enum NextStep {
    End(StateOutcome),
    /// The change has not been stored, and never will be.
    Refused,
    Withdraw,
    /// [`outcome_in`] says whether the change has ended. Otherwise it is sent again.
    ReadState,
}

/// `is_first` says that no copy of the request was sent before this one.
pub fn after_answer(write: &StateWrite, answer: ControllerAnswer, is_first: bool) -> NextStep {
    match answer {
        Ok(state) if Some(state.version) > write.expected => {
            NextStep::End(write.after_refusal(Some(state)))
        }
        // The second is what versions 0 and 1 answer in place of the first.
        Err(INELIGIBLE_REPLICA | ErrorCode::OperationNotAttempted) => {
            if is_first {
                NextStep::Refused
            } else {
                NextStep::Withdraw
            }
        }
        // A controller that has been deposed answers from what it last knew, so even its word that
        // the leader epoch is over is checked.
        _ => NextStep::ReadState,
    }
}

/// How a change has ended, given what the state znode holds. `None` while it can still be stored.
pub fn outcome_in(
    write: &StateWrite,
    found: Option<Versioned<PartitionState>>,
) -> Option<StateOutcome> {
    let is_unchanged = found.as_ref().is_some_and(|found| write.only_changes_isr_of(found));
    (!is_unchanged).then(|| write.after_refusal(found))
}

#[cfg(test)]
mod tests {
    use zurau_wire::ids::{BrokerId, ControllerEpoch, LeaderEpoch, ZkVersion};

    use super::*;
    use crate::replication::rules::leader::IsrChange;

    /// Admits broker 2, at version 7.
    fn write() -> StateWrite {
        let change = IsrChange {
            leader: BrokerId(1),
            epoch: LeaderEpoch(4),
            controller_epoch: ControllerEpoch(1),
            isr: vec![BrokerId(1), BrokerId(2)],
            version: ZkVersion(7),
            joining: None,
        };
        change.as_write(&"orders-0".parse().unwrap())
    }

    fn state(leader_epoch: i32, version: i32) -> Versioned<PartitionState> {
        let value = PartitionState { leader_epoch: LeaderEpoch(leader_epoch), ..write().state };
        Versioned { value, version: ZkVersion(version) }
    }

    #[test]
    fn a_refusal_ends_a_change_only_if_no_earlier_copy_can_still_arrive() {
        for refusal in [INELIGIBLE_REPLICA, ErrorCode::OperationNotAttempted] {
            assert_eq!(after_answer(&write(), Err(refusal), true), NextStep::Refused);
            assert_eq!(after_answer(&write(), Err(refusal), false), NextStep::Withdraw);
        }
    }

    #[test]
    fn any_other_answer_ends_a_change_only_once_the_version_has_moved() {
        let written = || StateOutcome::Written(ZkVersion(8));
        assert_eq!(after_answer(&write(), Ok(state(4, 8)), false), NextStep::End(written()));
        assert_eq!(after_answer(&write(), Ok(state(4, 7)), true), NextStep::ReadState);
        for error in [ErrorCode::NetworkException, ErrorCode::FencedLeaderEpoch] {
            assert_eq!(after_answer(&write(), Err(error), true), NextStep::ReadState);
        }

        assert_eq!(outcome_in(&write(), Some(state(4, 7))), None);
        assert_eq!(outcome_in(&write(), Some(state(4, 8))), Some(written()));
        let elected = state(5, 8);
        assert_eq!(
            outcome_in(&write(), Some(elected.clone())),
            Some(StateOutcome::Conflict(elected))
        );
        assert_eq!(outcome_in(&write(), None), Some(StateOutcome::Gone));
    }
}
