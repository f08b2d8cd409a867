//! The transaction coordinator: who holds each transactional id, and how its transaction ends.

mod decision;
mod machine;
mod record;
mod rules;
mod settings;
#[cfg(test)]
mod tests;

pub use machine::{Markers, TransactionCoordinator};
pub use record::{State, StateRecord, TransactionRecord};
pub use settings::TransactionSettings;

use crate::coordinator::name_type;

name_type! {
    /// A `transactional.id`: names a producer across its restarts.
    TransactionalId
}
