//! What the two coordinators share.
//!
//! Each partition of `__consumer_offsets` or `__transaction_state` that this broker leads has one
//! [`Coordinator`]: a state machine that is built from the partition's log, and is its only writer.
//! The [`Roster`] follows leadership, `load` replays a log, and `driver` does a coordinator's I/O.

mod deadlines;
mod decision;
mod driver;
mod load;
mod machine;
mod names;
#[cfg(test)]
pub mod rig;
mod roster;

pub use deadlines::Deadlines;
pub use driver::{Job, Setup, append};
pub use machine::{
    Coordinator, Effect, Entry, InternalRecord, Now, Outbox, Producer, Reply, is_too_large, millis,
    tombstone_batches, write_error,
};
pub(crate) use names::name_type;
pub use names::partition_for;
pub use roster::{Roster, Seat, home};
pub use zurau_wire::protocol::fields::Unreadable;
