//! The error code of each partition in a request that changes a group's offsets.

use std::collections::{BTreeMap, HashMap};

use kafka_protocol::messages;
use zurau_wire::ids::{TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, code};
use zurau_wire::security::acl::{Operation, Resource};

use crate::group::PartitionErrors;
use crate::server::handlers::transactions::existing;
use crate::server::{Broker, Call};

/// A partition that is neither forbidden nor admitted does not exist.
pub(super) struct Outcomes {
    forbidden: HashMap<messages::TopicName, ErrorCode>,
    admitted: BTreeMap<TopicPartition, Result<(), ErrorCode>>,
}

impl Outcomes {
    /// Each topic takes Read, once the request as a whole is `allowed`.
    pub fn new<'a>(
        broker: &Broker,
        call: &Call,
        allowed: Result<(), ErrorCode>,
        topics: impl Iterator<Item = &'a messages::TopicName>,
    ) -> Self {
        let forbidden = topics.filter_map(|topic| {
            let may_read = |()| broker.authorize(call, Operation::Read, Resource::Topic(topic));
            Some((topic.clone(), allowed.and_then(may_read).err()?))
        });
        Self { forbidden: forbidden.collect(), admitted: BTreeMap::new() }
    }

    /// The partition, if it is to go to the coordinator.
    pub fn admit(
        &mut self,
        broker: &Broker,
        topic: &messages::TopicName,
        index: i32,
    ) -> Option<TopicPartition> {
        let id = existing(broker, topic, index).filter(|_| !self.forbidden.contains_key(topic))?;
        self.admitted.insert(id.clone(), Ok(()));
        Some(id)
    }

    /// Takes the coordinator's answer for the admitted partitions.
    pub fn settle(&mut self, errors: &Result<PartitionErrors, ErrorCode>) {
        for (id, outcome) in &mut self.admitted {
            let error = errors.as_ref().map_or_else(Some, |errors| errors.get(id));
            *outcome = error.copied().map_or(Ok(()), Err);
        }
    }

    pub fn code(&self, topic: &messages::TopicName, index: i32) -> i16 {
        if let Some(refusal) = self.forbidden.get(topic) {
            return refusal.code();
        }
        let id = TopicName::new(topic).ok().map(|name| name.partition(index));
        let outcome = id.and_then(|id| self.admitted.get(&id));
        code(outcome.unwrap_or(&Err(ErrorCode::UnknownTopicOrPartition)))
    }
}
