//! The coordinator of the groups in one partition of `__consumer_offsets`.

mod removal;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Instant;

use bytes::Bytes;
use itertools::Itertools;
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Marker;

use super::decision::Decision;
use super::membership::Group;
use super::offsets::Offsets;
use super::{
    Admission, Caller, Commit, Committer, Description, Generation, GroupId, GroupRecord,
    GroupSettings, Identity, Join, Joined, MemberId, OffsetsRecord, PartitionErrors,
};
use crate::coordinator::{
    Coordinator, Deadlines, Effect, Entry, Now, Outbox, Producer, Reply, write_error,
};

pub struct GroupCoordinator {
    settings: GroupSettings,
    /// Includes every group that has offsets.
    groups: BTreeMap<GroupId, Group>,
    offsets: Offsets,
    deadlines: Deadlines<GroupId>,
    next_retention_check: Instant,
    outbox: Outbox<Self, Sequel>,
    /// The failure of a write whose sequel was [`Sequel::Continued`].
    carried_error: Option<ErrorCode>,
}

/// What a [`Group`] needs from its coordinator to handle one event.
pub(super) struct Context<'a> {
    pub now: Now,
    pub settings: &'a GroupSettings,
    pub outbox: &'a mut Outbox<GroupCoordinator, Sequel>,
}

/// What awaits the result of a write.
pub(super) enum Sequel {
    Nothing,
    /// The next write belongs to the same request, and fails if this one does.
    Continued,
    Assignment(GroupId, Generation),
    Succession(Joined, Reply<Admission>),
    /// Holds the partitions that were refused before the write.
    Commit(PartitionErrors, Reply<PartitionErrors>),
    Marker(Reply<()>),
    Removal(Reply<()>),
    /// Tombstones that must take effect here even if they cannot be stored.
    Purge,
}

#[derive(Default)]
pub struct StoredGroups {
    groups: BTreeMap<GroupId, GroupRecord>,
    offsets: Offsets,
}

impl GroupCoordinator {
    pub fn join(&mut self, group: &GroupId, join: Join, now: Now, reply: Reply<Admission>) {
        let (allowed, asked) =
            (&self.settings.session_timeouts_ms, join.profile.session_timeout_ms);
        if !allowed.contains(&asked) {
            tracing::warn!(
                "group {group}: refused a member's session.timeout.ms of {asked}, because \
                 group.min.session.timeout.ms is {} and group.max.session.timeout.ms is {}",
                allowed.start(),
                allowed.end()
            );
            return reply.send(Err(ErrorCode::InvalidSessionTimeout));
        }
        if join.identity.member.is_empty() {
            self.create(group);
        }
        self.with_group(group, now, |group, cx| group.join(join, reply, cx));
    }

    pub fn sync(
        &mut self,
        group: &GroupId,
        caller: &Caller,
        assignments: BTreeMap<MemberId, Bytes>,
        now: Now,
        reply: Reply<Bytes>,
    ) {
        self.with_group(group, now, |group, cx| group.sync(caller, assignments, reply, cx));
    }

    pub fn heartbeat(
        &mut self,
        group: &GroupId,
        caller: &Caller,
        now: Now,
    ) -> Result<(), ErrorCode> {
        self.with_group(group, now, |group, cx| group.heartbeat(caller, cx))
    }

    pub fn leave(&mut self, group: &GroupId, member: &Identity, now: Now) -> Result<(), ErrorCode> {
        self.with_group(group, now, |group, cx| group.leave(member, cx))
    }

    pub fn commit(
        &mut self,
        group: &GroupId,
        committer: Committer,
        commits: BTreeMap<TopicPartition, Commit>,
        now: Now,
        reply: Reply<PartitionErrors>,
    ) {
        if let Committer::Consumer(caller) = &committer {
            let admitted = if caller.generation.0 >= 0 && !self.groups.contains_key(group) {
                Err(ErrorCode::IllegalGeneration)
            } else {
                self.with_group(group, now, |group, cx| group.admit_commit(caller, cx))
            };
            if let Err(error) = admitted {
                return reply.send(Err(error));
            }
        }
        let (mut records, mut refused) = (Vec::new(), PartitionErrors::new());
        for (partition, commit) in commits {
            if self.settings.allows_metadata(&commit.metadata) {
                let (group, value) = (group.clone(), Some(commit));
                records.push(OffsetsRecord::Offset { group, partition, value });
            } else {
                refused.insert(partition, ErrorCode::OffsetMetadataTooLarge);
            }
        }
        let entry = match committer {
            _ if records.is_empty() => return reply.send(Ok(refused)),
            Committer::Consumer(_) => Entry::Records(records),
            Committer::Transaction(producer) => Entry::Transactional(producer, records),
        };
        self.outbox.write(entry, Sequel::Commit(refused, reply));
    }

    /// Writes a transaction's marker, which commits or discards its pending offsets.
    pub fn end_transaction(&mut self, producer: Producer, marker: Marker, reply: Reply<()>) {
        self.outbox.write(Entry::Marker(producer, marker), Sequel::Marker(reply));
    }

    pub fn offset(&self, group: &GroupId, partition: &TopicPartition) -> Option<&Commit> {
        self.offsets.get(group, partition)
    }

    pub fn all_offsets(&self, group: &GroupId) -> Vec<(TopicPartition, &Commit)> {
        self.offsets.committed(group).collect()
    }

    pub fn describe(&self, group: &GroupId) -> Description {
        let unknown = || Description { state: "Dead", ..Description::default() };
        self.groups.get(group).map_or_else(unknown, Group::describe)
    }

    /// Every group, with its protocol type.
    pub fn list(&self) -> Vec<(GroupId, String)> {
        let groups = self.groups.iter();
        groups.map(|(id, group)| (id.clone(), group.protocol_type().to_owned())).collect()
    }

    fn create(&mut self, id: &GroupId) {
        self.groups.entry(id.clone()).or_insert_with(|| Group::new(id.clone()));
    }

    /// A group that does not exist answers as an empty one would.
    fn with_group<T>(
        &mut self,
        id: &GroupId,
        now: Now,
        act: impl FnOnce(&mut Group, &mut Context) -> T,
    ) -> T {
        let cx = &mut Context { now, settings: &self.settings, outbox: &mut self.outbox };
        let Some(group) = self.groups.get_mut(id) else {
            return act(&mut Group::new(id.clone()), cx);
        };
        let result = act(group, cx);
        match group.deadline() {
            Some(deadline) => self.deadlines.set(id, deadline),
            None => self.deadlines.cancel(id),
        }
        result
    }

    fn apply(&mut self, entry: &Entry<OffsetsRecord>) {
        self.offsets.apply(entry);
        for record in entry.records() {
            match record {
                OffsetsRecord::Offset { group, value: Some(_), .. } => self.create(group),
                OffsetsRecord::Group { group, value: None } => self.forget_if_unused(group),
                _ => {}
            }
        }
    }

    /// Someone may have joined or committed while the group's tombstone was in flight.
    fn forget_if_unused(&mut self, id: &GroupId) {
        if self.groups.get(id).is_some_and(Group::is_empty) && !self.offsets.holds(id) {
            self.groups.remove(id);
            self.deadlines.cancel(id);
        }
    }

    fn follow_up(
        &mut self,
        entry: &Entry<OffsetsRecord>,
        sequel: Sequel,
        result: Result<(), ErrorCode>,
        now: Now,
    ) {
        use ErrorCode::*;
        let reported =
            |timed_out, too_large| result.map_err(|error| write_error(error, timed_out, too_large));
        match sequel {
            Sequel::Nothing | Sequel::Purge => {}
            Sequel::Continued => self.carried_error = result.err(),
            Sequel::Assignment(group, generation) => {
                let result = reported(RebalanceInProgress, UnknownServerError);
                self.with_group(&group, now, |group, cx| {
                    group.assignment_stored(generation, result, cx);
                });
            }
            Sequel::Succession(joined, reply) => {
                let result = reported(CoordinatorNotAvailable, UnknownServerError);
                reply.send(result.map(|()| Admission::Joined(joined)));
            }
            Sequel::Commit(mut errors, reply) => {
                if let Err(error) = reported(RequestTimedOut, InvalidCommitOffsetSize) {
                    let partitions = entry.records().iter().filter_map(OffsetsRecord::partition);
                    errors.extend(partitions.map(|partition| (partition.clone(), error)));
                }
                reply.send(Ok(errors));
            }
            Sequel::Marker(reply) => reply.send(result),
            Sequel::Removal(reply) => {
                reply.send(reported(CoordinatorNotAvailable, UnknownServerError));
            }
        }
    }
}

impl Coordinator for GroupCoordinator {
    type Settings = GroupSettings;
    type Record = OffsetsRecord;
    type Stored = StoredGroups;
    type Decision = Decision;
    type Errand = Infallible;

    fn replay(stored: &mut StoredGroups, entry: &Entry<OffsetsRecord>) {
        stored.offsets.apply(entry);
        for record in entry.records() {
            if let OffsetsRecord::Group { group, value } = record {
                match value {
                    Some(value) => stored.groups.insert(group.clone(), value.clone()),
                    None => stored.groups.remove(group),
                };
            }
        }
    }

    fn resume(stored: StoredGroups, settings: GroupSettings, now: Now) -> Self {
        let ids = stored.offsets.groups().merge(stored.groups.keys());
        let mut coordinator = Self {
            groups: ids.map(|id| (id.clone(), Group::new(id.clone()))).collect(),
            offsets: stored.offsets,
            deadlines: Deadlines::default(),
            next_retention_check: now.instant + settings.retention_check_interval,
            outbox: Outbox::default(),
            carried_error: None,
            settings,
        };
        for (id, record) in stored.groups {
            coordinator.with_group(&id, now, |group, cx| group.restore(record, cx));
        }
        coordinator
    }

    fn written(&mut self, result: Result<(), ErrorCode>, now: Now) {
        let (entry, sequel) = self.outbox.finish_oldest_write();
        if result.is_ok() || matches!(sequel, Sequel::Purge) {
            self.apply(&entry);
        }
        // A failed commit is the client's to report, and there can be thousands a second.
        if let (Err(error), Some(record)) = (result, entry.records().first())
            && !matches!(sequel, Sequel::Commit(..))
        {
            let (group, error) = (record.group().clone(), error.to_string());
            self.outbox.decide(Decision::GroupWriteFailed { group, error });
        }
        let result = self.carried_error.take().map_or(result, Err);
        self.follow_up(&entry, sequel, result, now);
    }

    fn deadline(&self) -> Instant {
        let check = self.next_retention_check;
        self.deadlines.earliest().map_or(check, |earliest| earliest.min(check))
    }

    fn tick(&mut self, now: Now) {
        while let Some(group) = self.deadlines.pop_due(now.instant) {
            self.with_group(&group, now, Group::tick);
        }
        if self.next_retention_check <= now.instant {
            self.next_retention_check = now.instant + self.settings.retention_check_interval;
            self.expire(now);
        }
    }

    fn take_effects(&mut self) -> Vec<Effect<Self>> {
        self.outbox.take_effects()
    }
}
