//! zurau: a message broker that is Apache Kafka 2.4.1 in ZooKeeper mode.
//!
//! The product is the `zurau` binary. This library has no supported API: what is public here is so
//! for the binary and the benchmark, and changes without notice.
#![doc(hidden)]

mod cli;
mod config;
mod console;
mod controller;
mod coordinator;
mod decision;
mod group;
mod log;
mod quota;
mod replica;
mod resources;
mod security;
mod server;
mod signals;
#[cfg(test)]
mod simulation;
mod transaction;

pub mod client;
pub mod clock;
pub mod demo;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod ids;
pub mod protocol;
pub mod record;

// Leaving it out spares the instrumented build most of the code.
#[cfg(not(fuzzing))]
pub use cli::main;
