//! How a partition wakes the fetches that wait for it, so that nobody polls.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;
use zurau_wire::ids::TopicPartition;

/// What a reader waits for.
#[derive(Clone, Copy)]
pub enum Change {
    /// The log end has moved, which matters to followers.
    Appended,
    /// The high watermark has moved, which matters to consumers.
    Committed,
}

/// Collects the partitions that have changed since one fetch session last read them.
#[derive(Default)]
pub struct ChangedPartitions {
    changed: Mutex<Vec<TopicPartition>>,
    signal: Notify,
}

impl ChangedPartitions {
    pub fn drain_into(&self, due: &mut impl Extend<TopicPartition>) {
        due.extend(self.changed.lock().drain(..));
    }

    /// Waits for a change. It may also return for one that has been drained already.
    pub async fn changed(&self) {
        self.signal.notified().await;
    }
}

/// One session's subscription to one partition. Dropping it unsubscribes.
pub struct Subscription {
    partition: TopicPartition,
    changes: Arc<ChangedPartitions>,
    /// Whether the partition lists it, for each [`Change`]. Written under the partition's lock.
    listed: [AtomicBool; 2],
}

impl Subscription {
    pub fn new(partition: TopicPartition, changes: Arc<ChangedPartitions>) -> Arc<Self> {
        Arc::new(Self { partition, changes, listed: Default::default() })
    }
}

/// Those who wait for one partition. Each is told once, and subscribes again when it next reads.
#[derive(Default)]
pub(super) struct Subscribers([Vec<Weak<Subscription>>; 2]);

impl Subscribers {
    pub fn add(&mut self, change: Change, subscription: &Arc<Subscription>) {
        if subscription.listed[change as usize].swap(true, Ordering::Relaxed) {
            return;
        }
        let list = &mut self.0[change as usize];
        // Fetches that time out on an idle partition leave entries that nothing else removes.
        if list.len() == list.capacity() {
            list.retain(|entry| entry.strong_count() > 0);
            list.reserve(list.len());
        }
        list.push(Arc::downgrade(subscription));
    }

    pub fn wake(&mut self, change: Change) {
        for subscription in self.0[change as usize].drain(..).filter_map(|entry| entry.upgrade()) {
            subscription.listed[change as usize].store(false, Ordering::Relaxed);
            subscription.changes.changed.lock().push(subscription.partition.clone());
            subscription.changes.signal.notify_one();
        }
    }

    pub fn wake_all(&mut self) {
        self.wake(Change::Appended);
        self.wake(Change::Committed);
    }
}
