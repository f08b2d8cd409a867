//! The follower's end of an incremental fetch session: what the leader has been told.

use std::collections::HashMap;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};

use crate::ids::{LeaderEpoch, TopicPartition};
use crate::protocol::by_topic;
use crate::replica::{Position, SessionRequest};

pub(super) struct Session {
    next: SessionRequest,
    positions: HashMap<TopicPartition, Position>,
    /// The partitions that have moved or left since the last request.
    changed: Vec<TopicPartition>,
}

impl Default for Session {
    fn default() -> Self {
        let next = SessionRequest { id: SessionRequest::NO_ID, epoch: SessionRequest::OPEN };
        Self { next, positions: HashMap::new(), changed: Vec::new() }
    }
}

impl Session {
    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// Sets where a partition is fetched from, or with `None` takes it out.
    pub fn set(&mut self, id: &TopicPartition, position: Option<Position>) {
        let earlier = match position {
            Some(position) => self.positions.insert(id.clone(), position),
            None => self.positions.remove(id),
        };
        if earlier != position {
            self.changed.push(id.clone());
        }
    }

    /// A request with its session and partitions filled in.
    pub fn request(&mut self) -> FetchRequest {
        let mut named = std::mem::take(&mut self.changed);
        if self.next.is_incremental() {
            named.sort_unstable();
            named.dedup();
        } else {
            named = self.positions.keys().cloned().collect();
            // Without a session the leader serves in this order, and the last could starve.
            fastrand::shuffle(&mut named);
        }
        let moved = named.iter().filter_map(|id| Some((id, wanted(id, self.positions.get(id)?))));
        let gone = named.iter().filter(|id| !self.positions.contains_key(id));
        let topics = by_topic(moved)
            .map(|(topic, all)| FetchTopic::default().with_topic(topic).with_partitions(all));
        let forgotten = by_topic(gone.map(|id| (id, id.partition)))
            .map(|(topic, all)| ForgottenTopic::default().with_topic(topic).with_partitions(all));
        FetchRequest::default()
            .with_session_id(self.next.id)
            .with_session_epoch(self.next.epoch)
            .with_topics(topics.collect())
            .with_forgotten_topics_data(forgotten.collect())
    }

    pub fn answered(&mut self, id: i32) {
        let has_session = id != SessionRequest::NO_ID;
        let epoch = if has_session { self.next.next_epoch() } else { SessionRequest::OPEN };
        self.next = SessionRequest { id, epoch };
    }

    /// The leader may not have seen the last request: the next one replaces the session.
    pub fn reset(&mut self) {
        self.next.epoch = SessionRequest::OPEN;
    }
}

fn wanted(id: &TopicPartition, position: &Position) -> FetchPartition {
    FetchPartition::default()
        .with_partition(id.partition)
        .with_current_leader_epoch(position.epoch.unwrap_or(LeaderEpoch::NONE).0)
        .with_fetch_offset(position.offset.0)
        .with_log_start_offset(position.log_start.0)
        .with_partition_max_bytes(position.max_bytes as i32)
}
