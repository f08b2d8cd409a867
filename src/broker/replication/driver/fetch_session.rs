//! Incremental fetch sessions: the broker remembers a reader's partitions, so that requests and
//! answers name only those that changed, and only those are looked at.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexSet;
use parking_lot::Mutex;
use zurau_wire::ids::{BrokerId, Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::subscription::{ChangedPartitions, Subscription};
use crate::replication::rules::fetch::{FetchPosition, SessionRequest};

/// A session that has not been used for this long gives way to any new one.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);

pub(super) struct Entry {
    pub position: FetchPosition,
    pub subscription: Arc<Subscription>,
    /// The log start, last stable offset and high watermark that the reader was last told.
    pub told: Option<[Offset; 3]>,
}

/// A reader's partitions. A fetch without a session has one that lasts for that fetch.
#[derive(Default)]
pub(super) struct Session {
    pub entries: HashMap<TopicPartition, Entry>,
    /// The partitions that must be looked at, in the order in which they are served.
    pub due: IndexSet<TopicPartition>,
    pub changes: Arc<ChangedPartitions>,
    pub uses_topic_ids: bool,
    /// No entry has a smaller `max_bytes`.
    pub least_max_bytes: Option<usize>,
}

impl Session {
    pub fn update(
        &mut self,
        moved: Vec<(TopicPartition, FetchPosition)>,
        forgotten: &[TopicPartition],
    ) {
        for (id, position) in moved {
            let least = self.least_max_bytes.get_or_insert(position.max_bytes);
            *least = position.max_bytes.min(*least);
            // Under another id it is a partition of a later topic, of which nothing has been told.
            let known = self.entries.get_mut(&id);
            if let Some(entry) = known.filter(|it| it.position.topic_id == position.topic_id) {
                entry.position = position;
            } else {
                let subscription = Subscription::new(id.clone(), self.changes.clone());
                self.entries.insert(id.clone(), Entry { position, subscription, told: None });
            }
            self.due.insert(id);
        }
        for id in forgotten {
            self.entries.remove(id);
        }
    }
}

struct Slot {
    /// Absent while a fetch is using it.
    session: Option<Session>,
    expected_epoch: i32,
    follower: Option<BrokerId>,
    used_at: Instant,
}

pub(super) struct SessionCache {
    capacity: usize,
    slots: Mutex<HashMap<i32, Slot>>,
}

impl SessionCache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, slots: Mutex::default() }
    }

    /// Lends out the session that a request continues or opens, with its id if it has one.
    pub(super) fn check_out(
        &self,
        request: SessionRequest,
        follower: Option<BrokerId>,
        now: Instant,
    ) -> Result<(i32, Session), ErrorCode> {
        if request.epoch == SessionRequest::CLOSE && request.id == SessionRequest::NO_ID {
            return Ok((SessionRequest::NO_ID, Session::default()));
        }
        let mut slots = self.slots.lock();
        if request.is_incremental() {
            let slot = slots.get_mut(&request.id).filter(|slot| slot.follower == follower);
            let slot = slot.ok_or(ErrorCode::FetchSessionIdNotFound)?;
            let session = slot.session.take_if(|_| slot.expected_epoch == request.epoch);
            let session = session.ok_or(ErrorCode::InvalidFetchSessionEpoch)?;
            (slot.expected_epoch, slot.used_at) = (request.next_epoch(), now);
            return Ok((request.id, session));
        }
        slots.remove(&request.id);
        let mut id = SessionRequest::NO_ID;
        if request.epoch == SessionRequest::OPEN && self.make_room(&mut slots, follower, now) {
            while id == SessionRequest::NO_ID || slots.contains_key(&id) {
                id = fastrand::i32(1..);
            }
            slots.insert(id, Slot { session: None, expected_epoch: 1, follower, used_at: now });
        }
        Ok((id, Session::default()))
    }

    /// Takes a session back, and returns its id if it goes on. One without partitions ends.
    pub(super) fn check_in(&self, id: i32, session: Session) -> i32 {
        if id != SessionRequest::NO_ID {
            let mut slots = self.slots.lock();
            if session.entries.is_empty() {
                slots.remove(&id);
                return SessionRequest::NO_ID;
            }
            slots.entry(id).and_modify(|slot| slot.session = Some(session));
        }
        id
    }

    pub(super) fn close(&self, id: i32) {
        self.slots.lock().remove(&id);
    }

    /// Followers come first: replication must not fall back to full fetches for consumers' sake.
    fn make_room(
        &self,
        slots: &mut HashMap<i32, Slot>,
        follower: Option<BrokerId>,
        now: Instant,
    ) -> bool {
        if slots.len() < self.capacity {
            return true;
        }
        let gives_way = |slot: &Slot| {
            now - slot.used_at > ABANDONED_AFTER || (follower.is_some() && slot.follower.is_none())
        };
        let candidates = slots.iter().filter(|(_, slot)| gives_way(slot));
        let oldest = candidates.min_by_key(|(_, slot)| slot.used_at).map(|(id, _)| *id);
        oldest.and_then(|id| slots.remove(&id)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_makes_room_for_a_follower_or_in_place_of_an_abandoned_session() {
        let (sessions, now) = (SessionCache::new(1), Instant::now());
        let open = |follower, now| {
            let request = SessionRequest { id: SessionRequest::NO_ID, epoch: SessionRequest::OPEN };
            sessions.check_out(request, follower, now).unwrap().0 != SessionRequest::NO_ID
        };
        assert!(open(None, now));
        assert!(!open(None, now));
        assert!(open(Some(BrokerId(2)), now));
        assert!(!open(Some(BrokerId(3)), now));
        assert!(open(None, now + 2 * ABANDONED_AFTER));
    }
}
