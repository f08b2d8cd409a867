//! Many deadlines behind one timer.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::time::Instant;

/// At most one deadline per key.
#[derive(Default)]
pub struct Deadlines<K> {
    by_key: HashMap<K, Instant>,
    in_order: BTreeSet<(Instant, K)>,
}

impl<K: Ord + Hash + Clone> Deadlines<K> {
    pub fn set(&mut self, key: &K, deadline: Instant) {
        if let Some(replaced) = self.by_key.insert(key.clone(), deadline) {
            self.in_order.remove(&(replaced, key.clone()));
        }
        self.in_order.insert((deadline, key.clone()));
    }

    pub fn cancel(&mut self, key: &K) {
        if let Some((key, deadline)) = self.by_key.remove_entry(key) {
            self.in_order.remove(&(deadline, key));
        }
    }

    pub fn earliest(&self) -> Option<Instant> {
        self.in_order.first().map(|&(deadline, _)| deadline)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        self.earliest().filter(|&deadline| deadline <= now)?;
        let (_, key) = self.in_order.pop_first()?;
        self.by_key.remove(&key);
        Some(key)
    }
}
