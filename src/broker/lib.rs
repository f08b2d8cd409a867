//! The broker: its [`controller`], [`replication`], the [`group`] and [`transaction`] coordinators,
//! and the [`server`] that listens for requests and hands them on.
//!
//! This crate is a part of zurau and has no stable API of its own.

pub mod controller;
pub mod coordinator;
pub mod group;
mod quota;
pub mod replication;
pub mod server;
pub mod signals;
mod trace;
pub mod transaction;

#[cfg(any(test, fuzzing))]
zurau_wire::fuzz_targets! {
    group: offset_records, offset_record_seeds;
    transaction: transaction_records, transaction_record_seeds;
}
