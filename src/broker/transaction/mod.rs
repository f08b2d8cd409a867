//! The transaction coordinator: who holds each transactional id, and how its transaction ends.
//!
//! `rules` are those of one id, and `machine` applies them to one partition of
//! `__transaction_state`. `service` runs one for each partition that this broker leads.
//! `markers` go from a coordinator to the partitions' leaders, and a `verification` the other way.

pub(crate) mod channel;
mod decision;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod machine;
pub mod markers;
mod producer_ids;
mod record;
mod rules;
mod service;
#[cfg(test)]
mod tests;
mod verification;

pub use machine::{Markers, TransactionCoordinator, TransactionSettings};
pub use record::{State, StateRecord, TransactionRecord};
pub use rules::{InitRequest, SUPERSEDED};
pub use service::Transactions;
pub use verification::Verification;

use crate::coordinator::name_type;

name_type! {
    /// A `transactional.id`: names a producer across its restarts.
    TransactionalId
}
