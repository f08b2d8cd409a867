//! The transaction coordinator.

mod record;

pub use record::{State, StateRecord, TransactionRecord};

use crate::coordinator::name_type;

name_type! {
    /// A `transactional.id`: names a producer across its restarts.
    TransactionalId
}
