//! Kafka's state in ZooKeeper: the session, each znode's path and JSON, and fenced writes.
//!
//! This crate is a part of zurau and has no stable API of its own.

mod ids;

pub use ids::*;
