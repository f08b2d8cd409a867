//! The judges: `safety` after every step, `progress` after healing, and `history` at the end.

mod history;
mod progress;
mod safety;

pub use self::history::{History, history};
pub use self::progress::{comes_to_rest, unrest};
pub use self::safety::{Ledgers, after_step, holds_all_committed, is_in_doubt};
use super::scheduler::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anomaly {
    /// Two brokers led in one leader epoch, or the epoch went back.
    TwoLeaders,
    DeposedControllerWrote,
    /// A committed record is missing from the leader or from a member of the ISR.
    Lost,
    /// A produce with `acks=all` succeeded with fewer than `min.insync.replicas` copies.
    TooFewCopies,
    /// A leader answered a fetch that was made in an earlier leader epoch. Its follower has not
    /// truncated for the present one, so the two logs may differ.
    StaleFollowerServed,
    /// Two replicas differ below their high watermarks.
    Changed,
    /// A record of a deleted topic is in its successor.
    Resurrected,
    /// An idempotent producer's records are doubled or out of order.
    Disordered,
    /// A transaction is seen in part, or not as its producer was told.
    Torn,
    WrongGroupOffset,
    /// Members of one generation were given shares of different plans.
    TwoAssignments,
    /// A client got an error that no fault should cause.
    Refused,
    /// The healed cluster does not serve, or does not come to rest.
    Stuck,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub anomaly: Anomaly,
    pub detail: String,
    pub time: Millis,
}
