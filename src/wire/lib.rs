//! The lowest layer: what goes over the wire, and the few things that every other layer needs.
//!
//! Start at [`protocol`] for requests, and at [`record`] for batches. The table of APIs and their
//! versions is in `protocol/apis.rs`.
//!
//! This crate is a part of zurau and has no stable API of its own.

pub mod clock;
pub mod config;
pub mod decision;
pub mod fuzzing;
pub mod histogram;
pub mod ids;
pub mod protocol;
pub mod record;
pub mod security;
pub mod trace;

#[cfg(any(test, fuzzing))]
fuzz_targets! {
    protocol: messages, message_seeds;
    record: batches, batch_seeds;
    record: codecs, codec_seeds;
    security: jaas, jaas_seeds;
    security: sasl, sasl_seeds;
    security: principal_rules, principal_rule_seeds;
    config: settings, setting_seeds;
}
