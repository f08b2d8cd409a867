//! A replica that may have lost records is *in doubt*.
//!
//! Being in the ISR is a claim to hold every committed record. Kafka goes on believing that of a
//! broker whose disk was replaced or whose machine lost power. If it then leads, its followers
//! truncate their good copies to match. Here the replica withdraws the claim itself:
//!
//! 1. The storage layer marks the log when the broker starts (`storage/log/doubt.rs`).
//! 2. The replica refuses to lead ([`may_lead`]), so no race between restarts, controllers and ISR
//!    changes can make it leader by accident.
//! 3. It sends a [`LogReport`] in its response to LeaderAndIsr. The controller takes it out of the
//!    ISR, or, if no sound member is left, compares all replicas
//!    (`controller/machine/log_reports.rs`).
//! 4. The doubt ends when the replica has caught up with a leader, or is chosen.
//!
//! The controller prefers the log whose last batch has the latest leader epoch. That is right only
//! if no later leader has committed an older batch in its place. For example, A leads epoch 1 and
//! appends at offset 4, while follower B still holds another batch of epoch 0 there. B then leads,
//! commits that batch, and loses its disk. A's log would now beat a good copy of B's. So a new
//! leader appends only after its in-sync followers have fetched from it, for which they must first
//! truncate.

use serde::{Deserialize, Serialize};
use zurau_wire::ids::{LeaderEpoch, Offset};

use super::leader::LeaderAndIsr;

/// How far a replica's log reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogReport {
    pub is_in_doubt: bool,
    /// The epoch of its last batch. `None` if it never had one, and in the old message formats.
    pub last_epoch: Option<LeaderEpoch>,
    pub high_watermark: Offset,
    pub log_end: Offset,
}

/// Whether a replica in doubt may lead. A sole replica has no better copy to wait for.
pub fn may_lead(given: &LeaderAndIsr) -> bool {
    given.is_chosen || given.replicas.len() == 1
}
