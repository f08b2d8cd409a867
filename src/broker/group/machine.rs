//! The coordinator of the groups in one partition of `__consumer_offsets`.
//!
//! `membership.rs` has the states of one group. The events are the group and offset requests,
//! transaction markers, topic deletions, the results of writes, and timers. The invariants:
//!
//! - A commit becomes visible only once its write has succeeded.
//! - A group is forgotten only when it has neither members nor offsets.
//! - No offset expires while a commit for it is in flight or in an open transaction.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Instant;

use bytes::Bytes;
use itertools::Itertools;
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Marker;

use super::decision::{Decision, DropCause};
use super::membership::{Group, Usage};
use super::offsets::Offsets;
use super::{
    CONSUMER, Caller, ChosenProtocol, Commit, Committer, Description, Generation, GroupCommits,
    GroupId, GroupRecord, GroupSettings, Identity, Join, JoinResult, Joined, Listing, MemberId,
    OffsetsRecord, PartitionErrors,
};
use crate::coordinator::{
    Coordinator, Deadlines, Effect, Entry, Now, Outbox, Producer, Reply, tombstone_batches,
    write_error,
};

pub struct GroupCoordinator {
    settings: GroupSettings,
    /// Includes every group that has offsets.
    groups: BTreeMap<GroupId, Group>,
    offsets: Offsets,
    deadlines: Deadlines<GroupId>,
    next_retention_check: Instant,
    outbox: Outbox<Self, AfterWrite>,
    /// The failure of a write whose action was [`AfterWrite::Continued`].
    carried_error: Option<ErrorCode>,
}

/// What a [`Group`] needs from its coordinator to handle one event.
pub(super) struct Context<'a> {
    pub now: Now,
    pub settings: &'a GroupSettings,
    pub outbox: &'a mut Outbox<GroupCoordinator, AfterWrite>,
    /// Why the client says it joins or leaves. The first decision that follows quotes it.
    pub client_reason: Option<String>,
}

/// What to do once a write has succeeded or failed.
pub(super) enum AfterWrite {
    Nothing,
    /// The next write belongs to the same request, and fails if this one does.
    Continued,
    Assignment(GroupId, Generation),
    StaticMemberReplaced(Joined, Reply<JoinResult>),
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
    pub fn join(&mut self, group: &GroupId, join: Join, now: Now, reply: Reply<JoinResult>) {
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
        protocol: Option<&ChosenProtocol>,
        assignments: BTreeMap<MemberId, Bytes>,
        now: Now,
        reply: Reply<Bytes>,
    ) {
        self.with_group(group, now, |group, cx| {
            group.sync(caller, protocol, assignments, reply, cx)
        });
    }

    pub fn heartbeat(
        &mut self,
        group: &GroupId,
        caller: &Caller,
        now: Now,
    ) -> Result<(), ErrorCode> {
        self.with_group(group, now, |group, cx| group.heartbeat(caller, cx))
    }

    pub fn leave(
        &mut self,
        group: &GroupId,
        member: &Identity,
        reason: Option<String>,
        now: Now,
    ) -> Result<(), ErrorCode> {
        self.with_group(group, now, |group, cx| {
            cx.client_reason = reason;
            group.leave(member, cx)
        })
    }

    pub fn commit(
        &mut self,
        group: &GroupId,
        committer: Committer,
        commits: BTreeMap<TopicPartition, Commit>,
        now: Now,
        reply: Reply<PartitionErrors>,
    ) {
        let admitted = match &committer {
            Committer::Consumer(caller)
                if caller.generation.0 >= 0 && !self.groups.contains_key(group) =>
            {
                Err(ErrorCode::IllegalGeneration)
            }
            Committer::Consumer(caller) => {
                self.with_group(group, now, |group, cx| group.admit_commit(caller, cx))
            }
            Committer::Transaction(_, caller) => {
                self.with_group(group, now, |group, _| group.admit_transactional_commit(caller))
            }
        };
        if let Err(error) = admitted {
            return reply.send(Err(error));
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
            Committer::Transaction(producer, _) => Entry::Transactional(producer, records),
        };
        self.outbox.write(entry, AfterWrite::Commit(refused, reply));
    }

    /// Writes a transaction's marker, which commits or discards its pending offsets.
    pub fn end_transaction(&mut self, producer: Producer, marker: Marker, reply: Reply<()>) {
        self.outbox.write(Entry::Marker(producer, marker), AfterWrite::Marker(reply));
    }

    pub fn offset(&self, group: &GroupId, partition: &TopicPartition) -> Option<&Commit> {
        self.offsets.get(group, partition)
    }

    pub fn all_offsets(&self, group: &GroupId) -> Vec<(TopicPartition, &Commit)> {
        self.offsets.committed(group).collect()
    }

    /// The partitions whose offsets an open transaction or a write in flight may yet change.
    pub fn unstable(&self, id: &GroupId) -> BTreeSet<TopicPartition> {
        let in_flight = self.outbox.records_in_flight().filter_map(|record| match record {
            OffsetsRecord::Offset { group, partition, value: Some(_) } if group == id => {
                Some(partition.clone())
            }
            _ => None,
        });
        self.offsets.pending(id).chain(in_flight).collect()
    }

    pub fn describe(&self, group: &GroupId) -> Description {
        let unknown = || Description { state: "Dead", ..Description::default() };
        self.groups.get(group).map_or_else(unknown, Group::describe)
    }

    pub fn list(&self) -> Vec<Listing> {
        self.groups.values().map(Group::listing).collect()
    }

    /// Leaves out the topics that a group's members no longer subscribe to.
    pub fn commits(&self) -> Vec<GroupCommits> {
        let groups = self.groups.iter().filter(|(id, _)| self.offsets.holds(id));
        let commits = groups.map(|(id, group)| {
            let usage = group.usage();
            let is_read = |topic: &str| match &usage {
                Usage::Subscribed(topics) => topics.contains(topic),
                Usage::Idle { .. } | Usage::Unknown => true,
            };
            let offsets = (self.offsets.committed(id))
                .filter(|(partition, commit)| commit.offset.0 >= 0 && is_read(&partition.topic))
                .map(|(partition, commit)| (partition, commit.offset));
            GroupCommits {
                id: id.clone(),
                members: group.member_count(),
                offsets: offsets.collect(),
            }
        });
        commits.collect()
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
        let (settings, outbox) = (&self.settings, &mut self.outbox);
        let cx = &mut Context { now, settings, outbox, client_reason: None };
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

    /// Removes a group whose tombstone is stored, unless a client has joined or committed
    /// meanwhile.
    fn forget_if_unused(&mut self, id: &GroupId) {
        if self.groups.get(id).is_some_and(Group::is_empty) && !self.offsets.holds(id) {
            self.groups.remove(id);
            self.deadlines.cancel(id);
        }
    }

    fn follow_up(
        &mut self,
        entry: &Entry<OffsetsRecord>,
        after_write: AfterWrite,
        result: Result<(), ErrorCode>,
        now: Now,
    ) {
        use ErrorCode::*;
        let reported =
            |timed_out, too_large| result.map_err(|error| write_error(error, timed_out, too_large));
        match after_write {
            AfterWrite::Nothing | AfterWrite::Purge => {}
            AfterWrite::Continued => self.carried_error = result.err(),
            AfterWrite::Assignment(group, generation) => {
                let result = reported(RebalanceInProgress, UnknownServerError);
                self.with_group(&group, now, |group, cx| {
                    group.assignment_stored(generation, result, cx);
                });
            }
            AfterWrite::StaticMemberReplaced(joined, reply) => {
                let result = reported(CoordinatorNotAvailable, UnknownServerError);
                reply.send(result.map(|()| JoinResult::Joined(joined)));
            }
            AfterWrite::Commit(mut errors, reply) => {
                if let Err(error) = reported(RequestTimedOut, InvalidCommitOffsetSize) {
                    let partitions = entry.records().iter().filter_map(OffsetsRecord::partition);
                    errors.extend(partitions.map(|partition| (partition.clone(), error)));
                }
                reply.send(Ok(errors));
            }
            AfterWrite::Marker(reply) => reply.send(result),
            AfterWrite::Removal(reply) => {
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
    type Task = Infallible;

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
        let (entry, after_write) = self.outbox.finish_oldest_write();
        if result.is_ok() || matches!(after_write, AfterWrite::Purge) {
            self.apply(&entry);
        }
        // A failed commit is not logged: its client is told, and there can be thousands a second.
        if let (Err(error), Some(record)) = (result, entry.records().first())
            && !matches!(after_write, AfterWrite::Commit(..))
        {
            let (group, error) = (record.group().clone(), error.to_string());
            self.outbox.decide(Decision::GroupWriteFailed { group, error });
        }
        let result = self.carried_error.take().map_or(result, Err);
        self.follow_up(&entry, after_write, result, now);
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

type Partitions = BTreeSet<TopicPartition>;

/// The tombstones to write for one group.
struct Removal {
    group: GroupId,
    offsets: Partitions,
    /// Whether the group itself is deleted too.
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
                self.remove(removal, DropCause::Requested, AfterWrite::Removal(reply));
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
                self.remove(removal, DropCause::Requested, AfterWrite::Removal(reply));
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
                // The entry is applied again after its write, to remove commits that were in
                // flight.
                self.outbox.write(entry, AfterWrite::Purge);
            }
        }
    }

    fn expire(&mut self, now: Now) {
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
            self.remove(removal, DropCause::Expired, AfterWrite::Nothing);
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

    fn remove(&mut self, removal: Removal, cause: DropCause, after_write: AfterWrite) {
        let mut batches = self.tombstones(removal, cause);
        let last = batches.pop().expect("a removal removes something");
        for batch in batches {
            self.outbox.write(Entry::Records(batch), AfterWrite::Continued);
        }
        self.outbox.write(Entry::Records(last), after_write);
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

/// Selects the offsets to delete from those `held`. An empty group is deleted with its last offset.
fn removal(
    id: &GroupId,
    group: &Group,
    held: Partitions,
    to_delete: impl FnMut(&TopicPartition) -> bool,
) -> Option<Removal> {
    let (offsets, kept): (Partitions, Partitions) = held.into_iter().partition(to_delete);
    let is_last = kept.is_empty() && group.is_empty() && !group.has_pending_members();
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
