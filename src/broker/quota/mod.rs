//! Throttling, of clients by their quotas and of replicas that are being moved.

mod bucket;
mod clients;
mod replication;

pub use clients::{Client, Quotas, Resource};
pub use replication::ReplicationThrottle;
