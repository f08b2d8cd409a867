//! Replication: this broker's leaders and followers, the ISR and the high watermark.
//!
//! - [`rules`] decides. It is plain state machines without I/O, locks or a clock. Start reading at
//!   `rules/replica.rs`.
//! - [`driver`] holds the locks, waits, and carries the decisions out on a [`Platform`].
//! - A [`Platform`] is the time, the disk, ZooKeeper and the other brokers. A broker runs on
//!   [`System`]. The simulator runs the same rules and the same driver on a platform of its own.
//! - [`Repairer`] works beside them, and replaces damaged records by another replica's.

mod alter_partition;
mod decision;
pub mod driver;
mod leader_connection;
pub mod list_offsets;
mod metadata;
pub mod platform;
mod repair;
pub mod rules;
mod system;

use zurau_storage::FileSlice;

pub use self::decision::{Decision, Event};
pub use self::driver::manager::{LeaderAndIsrOutcome, LeaderAndIsrPartition, StopReplicaPartition};
pub use self::driver::partition::{PendingAppend, RoleChange};
pub use self::metadata::{ClusterView, MetadataCache, MetadataUpdate, PartitionMetadata};
#[cfg(doc)]
use self::platform::Platform;
pub use self::repair::Repairer;
pub use self::rules::control::RequestOrigin;
pub use self::rules::doubt::LogReport;
pub use self::rules::fetch::{Fetch, FetchPosition, Reader, SessionRequest};
pub use self::rules::leader::LeaderAndIsr;
pub use self::rules::replica::{Acks, ReplicaStatus};
pub use self::system::System;

pub type ReplicaManager = driver::manager::ReplicaManager<System>;
pub type Partition = driver::partition::Partition<System>;
pub type Fetched = driver::fetch::Fetched<FileSlice>;
pub type FetchedPartition = driver::fetch::FetchedPartition<FileSlice>;
