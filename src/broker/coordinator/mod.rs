//! What the group and the transaction coordinator share.
//!
//! Each partition of `__consumer_offsets` or `__transaction_state` that this broker leads has one
//! [`Coordinator`]: a state machine that is built from the partition's log, and is its only writer.
//! The [`CoordinatorManager`] starts and stops them as leadership moves, `load` replays a log, and
//! `driver` does a coordinator's I/O.

mod deadlines;
mod decision;
mod driver;
#[cfg(test)]
pub mod harness;
mod load;
mod machine;
mod manager;
mod names;

pub use deadlines::Deadlines;
pub use driver::{Job, Setup, append};
pub use machine::{
    Coordinator, Effect, Entry, InternalRecord, Now, Outbox, Producer, Reply, is_too_large, millis,
    tombstone_batches, write_error,
};
pub use manager::{CoordinatorHandle, CoordinatorManager, coordinator_partition};
pub(crate) use names::name_type;
pub use names::partition_for;
pub use zurau_wire::protocol::fields::Unreadable;
