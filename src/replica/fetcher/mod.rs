//! The followers' side of replication: a few tasks for each leader, each on its own connection.

mod align;
mod session;
mod task;
pub mod truncation;

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{Context, Partition};
use crate::config::keys;
use crate::ids::{Address, BrokerId, LeaderEpoch, TopicPartition};

/// Which task fetches a partition.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Source {
    leader: BrokerId,
    address: Address,
    /// Below `num.replica.fetchers`.
    lane: u64,
}

enum Order {
    Follow(Arc<Partition>, LeaderEpoch),
    Drop(TopicPartition),
}

struct Running {
    task: JoinHandle<()>,
    orders: mpsc::UnboundedSender<Vec<Order>>,
    /// Sent together, so that one request of the controller costs one round trip to the leader.
    undispatched: Vec<Order>,
    partitions: usize,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(super) struct Fetchers {
    context: Arc<Context>,
    runtime: Handle,
    running: HashMap<Source, Running>,
    sources: HashMap<TopicPartition, Source>,
    closed: bool,
}

impl Fetchers {
    pub fn new(context: Arc<Context>) -> Self {
        let (running, sources) = Default::default();
        Self { context, runtime: Handle::current(), running, sources, closed: false }
    }

    pub fn add(
        &mut self,
        partition: Arc<Partition>,
        epoch: LeaderEpoch,
        leader: BrokerId,
        address: &Address,
    ) {
        if self.closed {
            return;
        }
        let lanes = self.context.settings.current().get(keys::NUM_REPLICA_FETCHERS) as u64;
        let lane = BuildHasherDefault::<DefaultHasher>::new().hash_one(partition.id()) % lanes;
        let source = Source { leader, address: address.clone(), lane };
        let running = self.running.entry(source.clone()).or_insert_with(|| {
            let (orders, inbox) = mpsc::unbounded_channel();
            let fetcher = task::Fetcher::new(self.context.clone(), source.clone(), inbox);
            let task = self.runtime.spawn(fetcher.run());
            Running { task, orders, undispatched: Vec::new(), partitions: 0 }
        });
        self.sources.insert(partition.id().clone(), source);
        running.partitions += 1;
        running.undispatched.push(Order::Follow(partition, epoch));
    }

    pub fn remove(&mut self, id: &TopicPartition) {
        if let Some(running) = self.sources.remove(id).and_then(|it| self.running.get_mut(&it)) {
            running.partitions -= 1;
            running.undispatched.push(Order::Drop(id.clone()));
        }
    }

    /// Passes the changes on to the tasks, and ends those that have nothing left to fetch.
    pub fn dispatch(&mut self) {
        self.running.retain(|_, running| running.partitions > 0);
        for running in self.running.values_mut().filter(|it| !it.undispatched.is_empty()) {
            // A task ends by itself only when the whole runtime does.
            let _ = running.orders.send(std::mem::take(&mut running.undispatched));
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.running.clear();
    }
}
