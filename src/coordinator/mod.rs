//! What the two coordinators share.
//!
//! Each partition of `__consumer_offsets` or `__transaction_state` that this broker leads has one
//! [`Coordinator`]: a state machine that is built from the partition's log, and is its only writer.

mod deadlines;
mod machine;
mod names;
#[cfg(test)]
pub mod rig;

pub use deadlines::Deadlines;

pub use machine::{
    Coordinator, Effect, Entry, InternalRecord, Now, Outbox, Producer, Reply, is_too_large, millis,
    tombstone_batches, write_error,
};
pub(crate) use names::name_type;
pub use names::partition_for;

pub use crate::protocol::fields::Unreadable;
