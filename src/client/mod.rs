//! Kafka clients, for brokers and tools alike.

pub mod admin;
pub mod cluster;
mod connection;
pub mod consumer;
mod coordinator;
mod login;
pub mod producer;
pub mod settings;

pub use connection::{ClientError, Connection, ConnectionOptions, Failure, Sent};
