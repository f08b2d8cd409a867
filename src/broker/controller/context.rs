//! What the controller thread shares with the broker's request handlers.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use zurau_wire::config::LiveSettings;
use zurau_wire::ids::{Address, BrokerEpoch, BrokerId, BrokerInfo, TopicPartition};
use zurau_wire::security::Peers;
use zurau_zk::{ReplicaAssignment, Zookeeper};

use super::machine::{Election, IsrOutcome, IsrProposal, Refusal};
use crate::replication::ReplicaManager;

pub struct Shared {
    pub zookeeper: Zookeeper,
    pub broker: BrokerInfo,
    pub http: Option<Address>,
    pub settings: Arc<LiveSettings>,
    pub peers: Peers,
    pub replicas: Arc<ReplicaManager>,
    pub runtime: tokio::runtime::Handle,
    pub broker_epoch: AtomicI64,
    pub registered: AtomicBool,
    /// Sends to the latest controller driver. It is closed once that controller has resigned.
    pub commands: Mutex<Option<mpsc::Sender<Command>>>,
    pub offline_partitions: AtomicUsize,
    pub unclean_elections: AtomicU64,
}

/// One result for each partition of a request, in its order.
pub type Outcomes = Vec<Result<(), Refusal>>;

/// A request from a handler to the active controller, with the channel for its reply.
pub enum Command {
    ShutDown(BrokerId, Option<BrokerEpoch>, oneshot::Sender<Result<Vec<TopicPartition>, Refusal>>),
    Elect(Election, Vec<TopicPartition>, oneshot::Sender<Outcomes>),
    Reassign(Vec<(TopicPartition, Option<Vec<BrokerId>>)>, oneshot::Sender<Outcomes>),
    ListReassignments(oneshot::Sender<Vec<(TopicPartition, ReplicaAssignment)>>),
    AlterPartitions(
        BrokerId,
        BrokerEpoch,
        Vec<IsrProposal>,
        oneshot::Sender<Result<Vec<IsrOutcome>, Refusal>>,
    ),
    AllocateProducerIds(
        BrokerId,
        BrokerEpoch,
        oneshot::Sender<Result<RangeInclusive<i64>, Refusal>>,
    ),
    /// The reply is a future that completes when the brokers have received every request queued so
    /// far.
    Drain(oneshot::Sender<BoxFuture<'static, ()>>),
}
