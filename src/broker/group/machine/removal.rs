//! Dropping offsets and groups: on request, with their topic, and once their retention has passed.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::ErrorCode;

use super::{GroupCoordinator, Sequel};
use crate::coordinator::{Entry, Now, Reply, tombstone_batches};
use crate::group::decision::{Decision, DropCause};
use crate::group::membership::{Group, Usage};
use crate::group::{CONSUMER, Commit, GroupId, OffsetsRecord, PartitionErrors};

type Partitions = BTreeSet<TopicPartition>;

/// What is to go of one group.
struct Removal {
    group: GroupId,
    offsets: Partitions,
    /// Whether the group itself goes too.
    is_last: bool,
}

impl GroupCoordinator {
    pub fn delete_group(&mut self, id: &GroupId, reply: Reply<()>) {
        match self.groups.get(id) {
            None => reply.send(Err(ErrorCode::GroupIdNotFound)),
            Some(group) if !group.is_empty() => reply.send(Err(ErrorCode::NonEmptyGroup)),
            Some(_) => {
                let offsets = self.partitions(id, &self.in_flight());
                let removal = Removal { group: id.clone(), offsets, is_last: true };
                self.remove(removal, DropCause::Requested, Sequel::Removal(reply));
            }
        }
    }

    pub fn delete_offsets(
        &mut self,
        id: &GroupId,
        mut partitions: Partitions,
        reply: Reply<PartitionErrors>,
    ) {
        let Some(group) = self.groups.get(id) else {
            return reply.send(Err(ErrorCode::GroupIdNotFound));
        };
        let mut refused = PartitionErrors::new();
        if !group.is_empty() {
            if group.protocol_type() != CONSUMER {
                return reply.send(Err(ErrorCode::NonEmptyGroup));
            }
            let topics = group.subscribed_topics();
            let in_use = partitions.extract_if(.., |partition| {
                topics.as_ref().is_none_or(|topics| topics.contains(partition.topic.as_str()))
            });
            refused.extend(in_use.map(|partition| (partition, ErrorCode::GroupSubscribedToTopic)));
        }
        let held = self.partitions(id, &self.in_flight());
        match removal(id, group, held, |partition| partitions.contains(partition)) {
            Some(removal) if !partitions.is_empty() => {
                let reply = Reply::new(|result| reply.send(result.map(|()| refused)));
                self.remove(removal, DropCause::Requested, Sequel::Removal(reply));
            }
            _ => reply.send(Ok(refused)),
        }
    }

    /// A topic that is made again under the same name must not inherit the old one's offsets.
    pub fn drop_deleted(&mut self, deleted: &Partitions) {
        let in_flight = self.in_flight();
        let removals = self.groups.iter().filter_map(|(id, group)| {
            let held = self.partitions(id, &in_flight);
            removal(id, group, held, |partition| deleted.contains(partition))
        });
        for removal in removals.filter(|removal| !removal.offsets.is_empty()).collect_vec() {
            for batch in self.tombstones(removal, DropCause::TopicDeleted) {
                let entry = Entry::Records(batch);
                self.apply(&entry);
                // Applied once more in its turn, for the commits in flight ahead of it.
                self.outbox.write(entry, Sequel::Purge);
            }
        }
    }

    pub(super) fn expire(&mut self, now: Now) {
        let in_flight = self.in_flight();
        let retention_ms = self.settings.retention_ms;
        let removals = self.groups.iter().filter_map(|(id, group)| {
            let usage = group.usage();
            // A tombstone written now would land after these commits, and undo them.
            let mut unsettled: Partitions = self.offsets.pending(id).collect();
            unsettled.extend(in_flight.get(id).into_iter().flatten().cloned());
            removal(id, group, self.partitions(id, &in_flight), |partition| {
                let commit = self.offsets.get(id, partition);
                let end = commit.and_then(|commit| expiry(&usage, partition, commit, retention_ms));
                end.is_some_and(|end| end <= now.timestamp) && !unsettled.contains(partition)
            })
        });
        for removal in removals.collect_vec() {
            self.remove(removal, DropCause::Expired, Sequel::Nothing);
        }
    }

    /// The partitions of each group whose offsets are being written.
    fn in_flight(&self) -> BTreeMap<GroupId, Partitions> {
        let mut groups = BTreeMap::<GroupId, Partitions>::new();
        for record in self.outbox.records_in_flight() {
            if let OffsetsRecord::Offset { group, partition, value: Some(_) } = record {
                groups.entry(group.clone()).or_default().insert(partition.clone());
            }
        }
        groups
    }

    /// Every partition for which the group has an offset, or is about to.
    fn partitions(&self, id: &GroupId, in_flight: &BTreeMap<GroupId, Partitions>) -> Partitions {
        let committed = self.offsets.committed(id).map(|(partition, _)| partition);
        let arriving = in_flight.get(id).into_iter().flatten().cloned();
        committed.chain(self.offsets.pending(id)).chain(arriving).collect()
    }

    fn remove(&mut self, removal: Removal, cause: DropCause, sequel: Sequel) {
        let mut batches = self.tombstones(removal, cause);
        let last = batches.pop().expect("a removal removes something");
        for batch in batches {
            self.outbox.write(Entry::Records(batch), Sequel::Continued);
        }
        self.outbox.write(Entry::Records(last), sequel);
    }

    fn tombstones(&mut self, removal: Removal, cause: DropCause) -> Vec<Vec<OffsetsRecord>> {
        let Removal { group, offsets, is_last } = removal;
        let mut tombstones = (offsets.into_iter())
            .map(|partition| OffsetsRecord::Offset { group: group.clone(), partition, value: None })
            .collect_vec();
        if !tombstones.is_empty() {
            let (group, offsets) = (group.clone(), tombstones.len());
            self.outbox.decide(Decision::OffsetsDropped { group, offsets, cause });
        }
        if is_last {
            tombstones.push(OffsetsRecord::Group { group: group.clone(), value: None });
            self.outbox.decide(Decision::GroupDropped { group, cause });
        }
        tombstone_batches(tombstones)
    }
}

/// The removal of the `doomed` among the offsets `held`. An empty group goes with its last offset.
fn removal(
    id: &GroupId,
    group: &Group,
    held: Partitions,
    doomed: impl FnMut(&TopicPartition) -> bool,
) -> Option<Removal> {
    let (offsets, kept): (Partitions, Partitions) = held.into_iter().partition(doomed);
    let is_last = kept.is_empty() && group.is_empty() && !group.expects_newcomers();
    (is_last || !offsets.is_empty()).then(|| Removal { group: id.clone(), offsets, is_last })
}

/// When an offset expires. `None` while members may need it.
fn expiry(
    usage: &Usage,
    partition: &TopicPartition,
    commit: &Commit,
    retention_ms: i64,
) -> Option<i64> {
    let unused_since = match usage {
        Usage::Idle { since: Some(since) } => commit.committed_at.max(*since),
        Usage::Idle { since: None } => commit.committed_at,
        Usage::Subscribed(topics) if !topics.contains(partition.topic.as_str()) => {
            commit.committed_at
        }
        Usage::Subscribed(_) | Usage::Unknown => return None,
    };
    Some(commit.expires_at.unwrap_or(unused_since.saturating_add(retention_ms)))
}
