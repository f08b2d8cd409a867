//! zurau: a message broker that is Apache Kafka 2.4.1 in ZooKeeper mode.
//!
//! The product is the `zurau` binary. This library has no supported API.
#![doc(hidden)]

pub mod cli;
pub mod client;
pub mod clock;
pub mod config;
pub mod console;
pub mod controller;
pub mod coordinator;
pub mod decision;
pub mod demo;
pub mod group;
pub mod ids;
pub mod log;
pub mod protocol;
pub mod quota;
pub mod record;
pub mod replica;
pub mod security;
pub mod server;
pub mod transaction;
