//! How a partition wakes the fetches that wait for it, so that nobody polls.
//!
//! A consumer that waits for many bytes is not woken for each batch. The partition counts the bytes
//! for it, and wakes it once they may be enough.

use std::cell::LazyCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;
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
    state: Mutex<Changes>,
    signal: Notify,
}

#[derive(Default)]
struct Changes {
    partitions: Vec<TopicPartition>,
    /// How often `partitions` has been drained.
    drains: u64,
    /// No fewer than the bytes that have become readable since then.
    bytes: usize,
    /// How many of them are worth waking the reader for. Up to 1, any change is.
    wanted: usize,
}

impl ChangedPartitions {
    pub fn drain_into(&self, due: &mut impl Extend<TopicPartition>) {
        let changes = &mut *self.state.lock();
        due.extend(changes.partitions.drain(..));
        (changes.drains, changes.bytes) = (changes.drains + 1, 0);
    }

    /// From now on the reader is woken once this many bytes have come since the last drain.
    pub fn want(&self, bytes: usize) {
        let mut changes = self.state.lock();
        changes.wanted = bytes;
        if changes.bytes >= bytes.max(1) {
            self.signal.notify_one();
        }
    }

    /// Waits for what is wanted. It may also return for a change that has been drained already.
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
    /// The value of [`Changes::drains`] when the partition was last added to the changed ones.
    noted_at: AtomicU64,
}

impl Subscription {
    pub fn new(partition: TopicPartition, changes: Arc<ChangedPartitions>) -> Arc<Self> {
        Arc::new(Self { partition, changes, listed: Default::default(), noted_at: u64::MAX.into() })
    }

    /// Notes a change for the reader. Returns whether it is to be woken.
    fn tell(&self, bytes: impl FnOnce() -> usize) -> bool {
        let mut changes = self.changes.state.lock();
        if self.noted_at.swap(changes.drains, Ordering::Relaxed) != changes.drains {
            changes.partitions.push(self.partition.clone());
        }
        if changes.wanted <= 1 {
            return true;
        }
        changes.bytes = changes.bytes.saturating_add(bytes());
        changes.bytes >= changes.wanted
    }
}

/// Readers that are woken when this is dropped. Their first step is to lock the partition, so that
/// should be after its lock is released.
#[derive(Default)]
pub(super) struct Wakeups(SmallVec<[Arc<Subscription>; 4]>);

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.0.iter().for_each(|subscription| subscription.changes.signal.notify_one());
    }
}

/// Those who wait for one partition. Each is woken once, and subscribes again when it next reads.
#[derive(Default)]
pub(super) struct Subscribers {
    lists: [Vec<Weak<Subscription>>; 2],
    wakeups: Wakeups,
}

impl Subscribers {
    pub fn add(&mut self, change: Change, subscription: &Arc<Subscription>) {
        if subscription.listed[change as usize].swap(true, Ordering::Relaxed) {
            return;
        }
        let list = &mut self.lists[change as usize];
        // Fetches that time out on an idle partition leave entries that nothing else removes.
        if list.len() == list.capacity() {
            list.retain(|entry| entry.strong_count() > 0);
            list.reserve(list.len());
        }
        list.push(Arc::downgrade(subscription));
    }

    /// Wakes everybody who waits for this change, however many bytes they want.
    pub fn wake(&mut self, change: Change) {
        self.count(change, || usize::MAX);
    }

    /// Wakes those for whom the change may bring enough. `bytes` gives the most that it has made
    /// readable, and is asked only if somebody wants more than one.
    pub fn count(&mut self, change: Change, bytes: impl FnOnce() -> usize) {
        let bytes = LazyCell::new(bytes);
        self.lists[change as usize].retain(|entry| {
            let Some(subscription) = entry.upgrade() else { return false };
            let stays = !subscription.tell(|| *bytes);
            subscription.listed[change as usize].store(stays, Ordering::Relaxed);
            self.wakeups.0.extend((!stays).then_some(subscription));
            stays
        });
    }

    pub fn wake_all(&mut self) {
        self.wake(Change::Appended);
        self.wake(Change::Committed);
    }

    pub fn take_wakeups(&mut self) -> Wakeups {
        std::mem::take(&mut self.wakeups)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use zurau_wire::ids::TopicName;

    use super::*;

    #[test]
    fn a_reader_is_woken_only_once_its_partitions_together_have_brought_enough() {
        let changes = Arc::new(ChangedPartitions::default());
        let is_woken = || changes.changed().now_or_never().is_some();
        let mut partitions = [0, 1].map(|index| {
            let id = TopicName::new("orders").unwrap().partition(index);
            let (subscription, mut subscribers) =
                (Subscription::new(id, changes.clone()), Subscribers::default());
            subscribers.add(Change::Committed, &subscription);
            (subscribers, subscription)
        });
        let mut commit = |index: usize, bytes| {
            partitions[index].0.count(Change::Committed, || bytes);
            drop(partitions[index].0.take_wakeups());
        };

        changes.want(1000);
        for index in [0, 1, 0] {
            commit(index, 300);
            assert!(!is_woken());
        }
        commit(1, 100);
        assert!(is_woken());
        let mut due = Vec::new();
        changes.drain_into(&mut due);
        assert_eq!(due.len(), 2);

        // What came while the reader was reading counts, once it knows how little it lacks.
        commit(0, 300);
        assert!(!is_woken());
        changes.want(200);
        assert!(is_woken());

        changes.want(1000);
        commit(0, usize::MAX);
        assert!(is_woken());
    }
}
