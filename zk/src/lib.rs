//! Kafka's state in ZooKeeper: the session, each znode's path and JSON, and fenced writes.
//!
//! Everything is a method of [`Zookeeper`], which does the job of Kafka's `KafkaZkClient`.
//! `session.rs` keeps the connection, `read.rs`, `write.rs` and `watch.rs` are the primitives, and
//! most other files cover one family of znodes. A read of one znode fails if it is malformed; a
//! read of many logs the malformed ones and skips them.
//!
//! This crate is a part of zurau and has no stable API of its own.

mod acls;
mod admin;
mod advance;
mod brokers;
mod cluster;
mod configs;
mod connect;
mod consumers;
mod copy;
mod election;
mod error;
mod features;
mod fence;
mod history;
mod ids;
mod incarnations;
mod json;
mod levels;
mod mirror;
mod notifications;
mod orphans;
mod partitions;
mod paths;
mod peer_security;
mod protection;
mod read;
mod restore;
mod session;
mod shell;
mod topic_ids;
mod topics;
mod topics_watch;
pub mod trace;
mod tunnel;
mod watch;
mod write;

pub use acls::{
    AclEntries, AclEntry, AclOperation, AclWatcher, InvalidAcl, PatternType, Permission, Principal,
    ResourcePattern, ResourceType,
};
pub use admin::ReassignmentPlan;
pub use advance::Cancelled;
pub use brokers::Registration;
pub use configs::{ConfigChanges, ConfigEntity, ConfigWatcher, EntityConfig, QuotaName};
pub use connect::Options;
pub use copy::{CopyChanges, CopyPosition, ZnodeCopy};
pub use election::{Claim, Controller};
pub use error::{Error, Result};
pub use features::Features;
pub use fence::TopicIncarnation;
pub use history::{Checkpoint, Mismatch, MismatchReport};
pub use ids::*;
pub use levels::NotedLevel;
pub use orphans::Orphan;
pub use partitions::{PartitionState, StateOutcome, StateWrite};
pub use protection::{AccessEntry, Login, Password, Protection};
pub use read::Versioned;
pub use restore::RecoveryError;
pub use session::{Zookeeper, retry_until_closed};
pub use shell::NewZnode;
pub use topic_ids::{InvalidTopicId, TopicId};
pub use topics::{MAX_REPLICAS, ReplicaAssignment, StoredTopic, TopicAssignment, are_replicas};
pub use topics_watch::{TopicsSummary, TopicsWatch};
pub use tunnel::{Stream, Tls};
pub use watch::{Subject, Watch};
pub use zookeeper_client::Stat;
