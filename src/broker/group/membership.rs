//! One group's membership and its rebalance protocol.
//!
//! The events are JoinGroup, SyncGroup, Heartbeat, LeaveGroup, a session or rebalance timeout, and
//! the result of storing an assignment. Two invariants hold: every member has a session deadline,
//! and no member gets an assignment before it is stored. The states are Kafka's:
//!
//! ```text
//!            join                  all joined, or time is up
//!   Empty ---------> PreparingRebalance ------------> CompletingRebalance
//!     ^                |    ^      ^                        |      |
//!     +-- nobody left -+    |      +-- the members change --+      | the leader's assignment
//!                           +--------- the members change --- Stable  is stored
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use itertools::Itertools;
use zurau_wire::protocol::ErrorCode;
use zurau_wire::protocol::fields::Reader;

use super::decision::{Decision, RebalanceCause, RemovalCause};
use super::machine::{AfterWrite, Context};
use super::members::{Member, Members};
use super::{
    CONSUMER, Caller, ChosenProtocol, Description, Generation, GroupId, GroupRecord, Identity,
    InstanceId, Join, JoinResult, Joined, Listing, MemberId, MemberRecord, OffsetsRecord,
};
use crate::coordinator::{Deadlines, Entry, Reply, millis};

pub struct Group {
    id: GroupId,
    state: State,
    /// Unknown after loading an old record.
    state_since: Option<i64>,
    generation: Generation,
    /// Empty if the group has never had a member, and only keeps offsets.
    protocol_type: String,
    protocol: Option<String>,
    /// During a rebalance it may name a member that is gone.
    leader: Option<MemberId>,
    members: Members,
    /// The ids sent with MEMBER_ID_REQUIRED whose clients have not yet joined with them.
    pending_members: BTreeSet<MemberId>,
    /// Has a deadline for every member and pending member, so no rebalance waits for ever.
    sessions: Deadlines<MemberId>,
    /// The members that have sent no SyncGroup in this generation. Heartbeats do not move these
    /// deadlines, or a leader could delay its assignment for ever.
    unsynced: Deadlines<MemberId>,
}

enum State {
    Empty,
    PreparingRebalance { window: JoinWindow, joined: BTreeMap<MemberId, Reply<JoinResult>> },
    CompletingRebalance { is_assigned: bool, syncing: BTreeMap<MemberId, Reply<Bytes>> },
    Stable,
}

/// What a group's members mean for the expiry of its offsets.
pub enum Usage<'a> {
    /// It has had no members since then, or never had any.
    Idle {
        since: Option<i64>,
    },
    Subscribed(BTreeSet<&'a str>),
    /// Any offset may be needed.
    Unknown,
}

impl Group {
    pub fn new(id: GroupId) -> Self {
        Self {
            id,
            state: State::Empty,
            state_since: None,
            generation: Generation(0),
            protocol_type: String::new(),
            protocol: None,
            leader: None,
            members: Members::default(),
            pending_members: BTreeSet::new(),
            sessions: Deadlines::default(),
            unsynced: Deadlines::default(),
        }
    }

    /// Restores a stored group. Each member gets a whole session timeout to find this coordinator.
    pub fn restore(&mut self, record: GroupRecord, cx: &mut Context) {
        self.state = if record.members.is_empty() { State::Empty } else { State::Stable };
        self.state_since = record.state_since;
        self.generation = record.generation;
        self.protocol_type = record.protocol_type;
        self.protocol = record.protocol;
        self.leader = record.leader;
        for member in record.members {
            let id = member.id.clone();
            self.members.insert(id.clone(), Member::restored(member, self.protocol()));
            self.renew(&id, cx);
        }
        if self.members.count() > cx.settings.max_size {
            self.rebalance(RebalanceCause::Oversized, cx);
        }
    }

    pub fn heartbeat(&mut self, caller: &Caller, cx: &mut Context) -> Result<(), ErrorCode> {
        self.check(caller)?;
        self.renew(&caller.identity.member, cx);
        match self.state {
            State::Stable | State::CompletingRebalance { .. } => Ok(()),
            State::Empty | State::PreparingRebalance { .. } => Err(ErrorCode::RebalanceInProgress),
        }
    }

    /// Members may commit while a rebalance is prepared: that is how they hand partitions over.
    pub fn admit_commit(&mut self, caller: &Caller, cx: &mut Context) -> Result<(), ErrorCode> {
        if caller.generation.0 < 0 && self.is_empty() {
            return Ok(());
        }
        self.check(caller)?;
        if let State::CompletingRebalance { .. } = self.state {
            return Err(ErrorCode::RebalanceInProgress);
        }
        self.renew(&caller.identity.member, cx);
        Ok(())
    }

    /// A producer that names no consumer, as none could before KIP-447, is not fenced. The request
    /// renews no session, because it shows only that the producer is alive.
    pub fn admit_transactional_commit(&self, caller: &Caller) -> Result<(), ErrorCode> {
        let Caller { identity: Identity { member, instance }, generation } = caller;
        let is_anonymous = member.is_empty() && instance.is_none();
        if generation.0 < 0 && (is_anonymous || self.is_empty()) {
            Ok(())
        } else {
            self.check(caller)
        }
    }

    /// An operator removes a static member by its instance id alone.
    pub fn leave(&mut self, identity: &Identity, cx: &mut Context) -> Result<(), ErrorCode> {
        if !identity.member.is_empty() {
            self.members.check_fence(identity)?;
        }
        let id = self.members.static_member_id(identity).unwrap_or(&identity.member).clone();
        if self.members.get(&id).is_none() && !self.pending_members.contains(&id) {
            return Err(ErrorCode::UnknownMemberId);
        }
        self.remove_and_rebalance(&id, RemovalCause::Left, cx);
        Ok(())
    }

    pub fn deadline(&self) -> Option<Instant> {
        let window = match &self.state {
            State::PreparingRebalance { window, .. } => Some(window.closes),
            _ => None,
        };
        window.into_iter().chain(self.sessions.earliest()).chain(self.unsynced.earliest()).min()
    }

    pub fn tick(&mut self, cx: &mut Context) {
        while let Some(id) = self.sessions.pop_due(cx.now.instant) {
            if self.is_awaiting_response(&id) {
                self.renew(&id, cx);
            } else {
                self.remove_and_rebalance(&id, RemovalCause::SessionExpired, cx);
            }
        }
        // All are collected first, because a removal starts a rebalance, which forgets the rest.
        for id in std::iter::from_fn(|| self.unsynced.pop_due(cx.now.instant)).collect_vec() {
            self.remove_and_rebalance(&id, RemovalCause::DidNotSync, cx);
        }
        self.close_window_if_due(cx);
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.state, State::Empty)
    }

    pub fn has_pending_members(&self) -> bool {
        !self.pending_members.is_empty()
    }

    pub fn protocol_type(&self) -> &str {
        &self.protocol_type
    }

    fn state_name(&self) -> &'static str {
        match self.state {
            State::Empty => "Empty",
            State::PreparingRebalance { .. } => "PreparingRebalance",
            State::CompletingRebalance { .. } => "CompletingRebalance",
            State::Stable => "Stable",
        }
    }

    pub fn member_count(&self) -> usize {
        self.members.iter().count()
    }

    pub fn listing(&self) -> Listing {
        let (id, protocol_type) = (self.id.clone(), self.protocol_type.clone());
        Listing { id, state: self.state_name(), protocol_type }
    }

    pub fn describe(&self) -> Description {
        let mut description = Description {
            state: self.state_name(),
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol().to_owned(),
            members: self.member_records(),
        };
        if !matches!(self.state, State::Stable) {
            description.protocol.clear();
            for member in &mut description.members {
                member.subscription.clear();
                member.assignment.clear();
            }
        }
        description
    }

    pub fn usage(&self) -> Usage<'_> {
        match self.state {
            State::Empty => Usage::Idle { since: self.state_since },
            State::Stable => self.subscribed_topics().map_or(Usage::Unknown, Usage::Subscribed),
            // In the middle of a rebalance, subscriptions tell nothing of what will be needed.
            _ => Usage::Unknown,
        }
    }

    /// `None` unless the members are consumers, and every subscription can be read.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<&str>> {
        if self.protocol_type != CONSUMER {
            return None;
        }
        let mut topics = BTreeSet::new();
        for (_, member) in self.members.iter() {
            let mut subscription = Reader::new(member.metadata(self.protocol())?);
            subscription.version(0..=i16::MAX).ok()?;
            topics.extend(subscription.array(Reader::string).ok()?);
        }
        Some(topics)
    }

    fn check(&self, caller: &Caller) -> Result<(), ErrorCode> {
        self.members.check_fence(&caller.identity)?;
        self.members.get(&caller.identity.member).ok_or(ErrorCode::UnknownMemberId)?;
        if caller.generation == self.generation {
            Ok(())
        } else {
            Err(ErrorCode::IllegalGeneration)
        }
    }

    fn renew(&mut self, id: &MemberId, cx: &Context) {
        if let Some(member) = self.members.get(id) {
            self.sessions.set(id, cx.now.instant + member.session_timeout());
        }
    }

    /// Whether a member's JoinGroup or SyncGroup is waiting, during which it sends no heartbeats.
    fn is_awaiting_response(&self, id: &MemberId) -> bool {
        let is_waiting = match &self.state {
            State::PreparingRebalance { joined, .. } => joined.contains_key(id),
            State::CompletingRebalance { syncing, .. } => syncing.contains_key(id),
            State::Empty | State::Stable => false,
        };
        is_waiting && self.members.get(id).is_some_and(|member| !member.is_new)
    }

    /// Removes a member, and starts a rebalance to reassign its partitions.
    fn remove_and_rebalance(&mut self, id: &MemberId, cause: RemovalCause, cx: &mut Context) {
        if self.remove(id, cause, cx) {
            self.rebalance(RebalanceCause::Removed(id.clone()), cx);
        }
        self.close_window_if_all_joined(cx);
    }

    /// Returns whether the id belonged to a member, as opposed to a pending member.
    fn remove(&mut self, id: &MemberId, cause: RemovalCause, cx: &mut Context) -> bool {
        self.end_session(id, ErrorCode::UnknownMemberId);
        self.pending_members.remove(id);
        let was_member = self.members.remove(id).is_some();
        if was_member {
            cx.outbox.decide(Decision::MemberRemoved {
                group: self.id.clone(),
                member: id.clone(),
                cause,
                client_reason: cx.client_reason.take(),
            });
        }
        was_member
    }

    /// A request that we hold for the member fails with `error`.
    fn end_session(&mut self, id: &MemberId, error: ErrorCode) {
        self.sessions.cancel(id);
        self.unsynced.cancel(id);
        match &mut self.state {
            State::PreparingRebalance { joined, .. } => refuse(joined.remove(id), error),
            State::CompletingRebalance { syncing, .. } => refuse(syncing.remove(id), error),
            State::Empty | State::Stable => {}
        }
    }

    fn enter(&mut self, state: State, cx: &Context) {
        self.state_since = Some(cx.now.timestamp);
        self.state = state;
    }

    fn store(&self, after_write: AfterWrite, cx: &mut Context) {
        let value = Some(GroupRecord {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            state_since: self.state_since,
            members: self.member_records(),
        });
        let record = OffsetsRecord::Group { group: self.id.clone(), value };
        cx.outbox.write(Entry::Records(vec![record]), after_write);
    }

    fn protocol(&self) -> &str {
        self.protocol.as_deref().unwrap_or_default()
    }

    fn chosen_protocol(&self) -> ChosenProtocol {
        ChosenProtocol {
            protocol_type: self.protocol_type.clone(),
            name: self.protocol().to_owned(),
        }
    }

    fn is_leader(&self, id: &MemberId) -> bool {
        self.leader.as_ref() == Some(id)
    }

    fn member_records(&self) -> Vec<MemberRecord> {
        self.members.iter().map(|(id, member)| member.record(id, self.protocol())).collect()
    }
}

fn refuse<T>(held: Option<Reply<T>>, error: ErrorCode) {
    if let Some(reply) = held {
        reply.send(Err(error));
    }
}

enum Joiner {
    /// Has no id yet.
    New,
    /// Joins with the id that it got with MEMBER_ID_REQUIRED.
    Pending,
    Member,
    /// A new process of a static member, whose member id has been `old_id` so far.
    RestartedStatic {
        instance: InstanceId,
        old_id: MemberId,
    },
}

impl Group {
    pub fn join(&mut self, mut join: Join, reply: Reply<JoinResult>, cx: &mut Context) {
        cx.client_reason = join.reason.take();
        match self.validate_join(&join, cx) {
            Err(error) => reply.send(Err(error)),
            Ok(Joiner::New) if join.needs_member_id => {
                let id = new_member_id(&join);
                self.sessions.set(&id, cx.now.instant + millis(join.profile.session_timeout_ms));
                self.pending_members.insert(id.clone());
                reply.send(Ok(JoinResult::MemberIdRequired(id)));
            }
            Ok(Joiner::New) => self.add(new_member_id(&join), join, reply, cx),
            Ok(Joiner::Pending) => self.add(join.identity.member.clone(), join, reply, cx),
            Ok(Joiner::Member) => self.rejoin(join, reply, cx),
            Ok(Joiner::RestartedStatic { instance, old_id }) => {
                self.replace_static_member(instance, &old_id, join, reply, cx);
            }
        }
    }

    fn validate_join(&mut self, join: &Join, cx: &mut Context) -> Result<Joiner, ErrorCode> {
        let joiner = self.classify(join);
        let id = &join.identity.member;
        let (size, max_size) = (self.members.count(), cx.settings.max_size);
        let has_no_room = match joiner {
            Ok(Joiner::New | Joiner::Pending) => size >= max_size,
            // A group that was loaded under a lower `group.max.size` loses members as they rejoin.
            Ok(Joiner::Member) => size > max_size && !self.is_awaiting_response(id),
            _ => false,
        };
        if has_no_room {
            self.remove_and_rebalance(id, RemovalCause::GroupFull, cx);
            Err(ErrorCode::GroupMaxSizeReached)
        } else if self.shares_a_protocol_with(join) {
            joiner
        } else {
            Err(ErrorCode::InconsistentGroupProtocol)
        }
    }

    fn classify(&self, Join { identity, .. }: &Join) -> Result<Joiner, ErrorCode> {
        let is_member = self.members.get(&identity.member).is_some();
        match (&identity.instance, self.members.static_member_id(identity)) {
            (Some(instance), Some(static_member_id)) if identity.member.is_empty() => {
                Ok(Joiner::RestartedStatic {
                    instance: instance.clone(),
                    old_id: static_member_id.clone(),
                })
            }
            _ if identity.member.is_empty() => Ok(Joiner::New),
            (_, Some(_)) => self.members.check_fence(identity).map(|()| Joiner::Member),
            (None, _) if is_member => Ok(Joiner::Member),
            (None, _) if self.pending_members.contains(&identity.member) => Ok(Joiner::Pending),
            _ => Err(ErrorCode::UnknownMemberId),
        }
    }

    fn shares_a_protocol_with(&self, join: &Join) -> bool {
        let same_type = match self.state {
            State::Empty => !join.protocol_type.is_empty(),
            _ => join.protocol_type == self.protocol_type,
        };
        same_type && join.profile.protocols.iter().any(|own| self.members.all_support(&own.name))
    }

    fn add(&mut self, id: MemberId, join: Join, reply: Reply<JoinResult>, cx: &mut Context) {
        if let State::PreparingRebalance { window, .. } = &mut self.state
            && self.generation.0 == 0
        {
            window.note_new_member();
        }
        self.pending_members.remove(&id);
        self.protocol_type = join.protocol_type;
        self.leader.get_or_insert_with(|| id.clone());
        self.members.insert(id.clone(), Member::new(join.identity.instance, join.profile));
        self.renew(&id, cx);
        self.await_rebalance(id.clone(), RebalanceCause::Joined(id), reply, cx);
    }

    fn rejoin(&mut self, join: Join, reply: Reply<JoinResult>, cx: &mut Context) {
        let id = join.identity.member;
        let protocols = self.members.get(&id).map(Member::protocols);
        // A member whose protocols are unchanged has only lost the response. But the leader of a
        // stable group rejoins to ask for a rebalance, as when a topic has new partitions.
        let is_retry = protocols == Some(&join.profile.protocols)
            && match self.state {
                State::CompletingRebalance { .. } => true,
                State::Stable => !self.is_leader(&id),
                State::Empty | State::PreparingRebalance { .. } => false,
            };
        if is_retry {
            reply.send(Ok(JoinResult::Joined(self.joined(&id))));
        } else {
            self.members.update(&id, &id, join.profile);
            self.await_rebalance(id.clone(), RebalanceCause::Rejoined(id), reply, cx);
        }
    }

    /// A static member that restarts takes over its old assignment, and the others notice nothing.
    fn replace_static_member(
        &mut self,
        instance: InstanceId,
        old_id: &MemberId,
        join: Join,
        reply: Reply<JoinResult>,
        cx: &mut Context,
    ) {
        let id = new_member_id(&join);
        // A stable group ignores a new assignment. So that an old client computes none, it is told
        // that its former self leads.
        let mut joined = self.joined(&id);
        self.end_session(old_id, ErrorCode::FencedInstanceId);
        self.members.update(old_id, &id, join.profile);
        self.renew(&id, cx);
        if self.is_leader(old_id) {
            self.leader = Some(id.clone());
            // Only a client that knows that it leads watches the others' topics for new partitions.
            if join.can_skip_assignment {
                joined = Joined { skips_assignment: true, ..self.joined(&id) };
            }
        }
        let (group, member) = (self.id.clone(), id.clone());
        cx.outbox.decide(Decision::InstanceReplaced { group, instance, member });

        if matches!(self.state, State::Stable) && self.members.elect_protocol() == self.protocol {
            // The new id is stored first, or the next coordinator would fence it as unknown.
            self.store(AfterWrite::StaticMemberReplaced(joined, reply), cx);
        } else {
            // An assignment under way is addressed to the old id, so it has to be made again.
            self.await_rebalance(id.clone(), RebalanceCause::Rejoined(id), reply, cx);
        }
    }

    /// Keeps the request until the rebalance that it starts, or finds under way, has ended.
    fn await_rebalance(
        &mut self,
        id: MemberId,
        cause: RebalanceCause,
        reply: Reply<JoinResult>,
        cx: &mut Context,
    ) {
        self.rebalance(cause, cx);
        if let State::PreparingRebalance { joined, .. } = &mut self.state {
            refuse(joined.insert(id, reply), ErrorCode::RebalanceInProgress);
        }
        self.close_window_if_all_joined(cx);
    }

    fn joined(&self, id: &MemberId) -> Joined {
        Joined {
            member: id.clone(),
            generation: self.generation,
            protocol: self.chosen_protocol(),
            leader: self.leader.clone().unwrap_or_default(),
            skips_assignment: false,
            members: if self.is_leader(id) { self.member_records() } else { Vec::new() },
        }
    }
}

fn new_member_id(join: &Join) -> MemberId {
    let name = join.identity.instance.as_deref().unwrap_or(&join.profile.client_id);
    // The name may already be as long as a string field can be.
    MemberId::new(&format!("{name:.1000}-{}", join.nonce))
}

/// The least time before looking again at a group in which nobody has joined.
const MIN_EXTENSION: Duration = Duration::from_secs(1);

/// The time in which members may join the next generation.
pub struct JoinWindow {
    pub closes: Instant,
    /// Set if the group was empty. It is unknown how many members are coming, so the window then
    /// stays open for the whole `group.initial.rebalance.delay.ms`.
    initial: Option<InitialDelay>,
}

struct InitialDelay {
    /// Whether someone has come since the window was last extended.
    has_new_member: bool,
    limit: Instant,
}

impl JoinWindow {
    pub fn note_new_member(&mut self) {
        if let Some(initial) = &mut self.initial {
            initial.has_new_member = true;
        }
    }

    /// Consumers that are started together should not cause a rebalance each.
    fn extend_for_new_members(&mut self, delay: Duration) {
        if let Some(initial) = &mut self.initial
            && std::mem::take(&mut initial.has_new_member)
        {
            self.closes = (self.closes + delay).min(initial.limit).max(self.closes);
        }
    }
}

impl Group {
    /// Opens a window for joining, unless one is open.
    fn rebalance(&mut self, cause: RebalanceCause, cx: &mut Context) {
        if let State::PreparingRebalance { .. } = self.state {
            return;
        }
        let limit = cx.now.instant + self.members.rebalance_timeout();
        let window = if self.is_empty() {
            let closes = cx.now.instant + cx.settings.initial_rebalance_delay;
            JoinWindow { closes, initial: Some(InitialDelay { has_new_member: false, limit }) }
        } else {
            JoinWindow { closes: limit, initial: None }
        };
        self.answer_syncs(Err(ErrorCode::RebalanceInProgress), cx);
        self.enter(State::PreparingRebalance { window, joined: BTreeMap::new() }, cx);
        self.unsynced = Deadlines::default();
        let (group, generation) = (self.id.clone(), self.generation);
        let client_reason = cx.client_reason.take();
        cx.outbox.decide(Decision::RebalanceStarted { group, generation, cause, client_reason });
    }

    fn close_window_if_all_joined(&mut self, cx: &mut Context) {
        if let State::PreparingRebalance { window, joined } = &self.state
            && window.initial.is_none()
            && joined.len() == self.members.count()
            && self.pending_members.is_empty()
        {
            self.close_window(cx);
        }
    }

    fn close_window_if_due(&mut self, cx: &mut Context) {
        if let State::PreparingRebalance { window, .. } = &mut self.state
            && window.closes <= cx.now.instant
        {
            window.extend_for_new_members(cx.settings.initial_rebalance_delay);
            if window.closes <= cx.now.instant {
                self.close_window(cx);
            }
        }
    }

    fn close_window(&mut self, cx: &mut Context) {
        let State::PreparingRebalance { joined, .. } = &mut self.state else { return };
        let joined = std::mem::take(joined);
        // A static member keeps its place for as long as its session lasts.
        let absent = (self.members.iter())
            .filter(|(id, member)| !joined.contains_key(id) && !member.is_static())
            .map(|(id, _)| id.clone())
            .collect_vec();
        for id in absent {
            self.remove(&id, RemovalCause::DidNotRejoin, cx);
        }

        let old_leader = self.leader.clone().filter(|leader| joined.contains_key(leader));
        match old_leader.or_else(|| joined.keys().next().cloned()) {
            Some(leader) => self.form_generation(leader, joined, cx),
            None if self.members.count() == 0 => self.become_empty(cx),
            // Only absent static members are left, and none of them can lead.
            None => {
                let closes = cx.now.instant + self.members.rebalance_timeout().max(MIN_EXTENSION);
                let window = JoinWindow { closes, initial: None };
                self.state = State::PreparingRebalance { window, joined };
            }
        }
    }

    fn form_generation(
        &mut self,
        leader: MemberId,
        joined: BTreeMap<MemberId, Reply<JoinResult>>,
        cx: &mut Context,
    ) {
        self.generation = self.generation.next();
        self.protocol = self.members.elect_protocol();
        self.leader = Some(leader.clone());
        self.enter(State::CompletingRebalance { is_assigned: false, syncing: BTreeMap::new() }, cx);
        let rebalance_timeout = self.members.rebalance_timeout();
        for (id, member) in self.members.iter_mut() {
            member.is_new = false;
            self.sessions.set(id, cx.now.instant + member.session_timeout());
            // A static member that is restarting keeps its place for as long as its session lasts.
            self.unsynced.set(id, cx.now.instant + rebalance_timeout.max(member.session_timeout()));
        }
        for (id, reply) in joined {
            reply.send(Ok(JoinResult::Joined(self.joined(&id))));
        }
        let (group, generation, members) = (self.id.clone(), self.generation, self.members.count());
        cx.outbox.decide(Decision::GenerationFormed { group, generation, members, leader });
    }

    fn become_empty(&mut self, cx: &mut Context) {
        self.generation = self.generation.next();
        self.protocol = None;
        self.leader = None;
        self.enter(State::Empty, cx);
        self.store(AfterWrite::Nothing, cx);
        let (group, generation) = (self.id.clone(), self.generation);
        cx.outbox.decide(Decision::GroupEmptied { group, generation });
    }

    /// SyncGroup. Only the leader's `assignments` count, and none is seen until it is stored.
    pub fn sync(
        &mut self,
        caller: &Caller,
        protocol: Option<&ChosenProtocol>,
        mut assignments: BTreeMap<MemberId, Bytes>,
        reply: Reply<Bytes>,
        cx: &mut Context,
    ) {
        if let Err(error) = self.check(caller) {
            return reply.send(Err(error));
        }
        if protocol.is_some_and(|protocol| *protocol != self.chosen_protocol()) {
            return reply.send(Err(ErrorCode::InconsistentGroupProtocol));
        }
        let id = &caller.identity.member;
        self.unsynced.cancel(id);
        let is_leader = self.is_leader(id);
        match &mut self.state {
            State::Empty | State::PreparingRebalance { .. } => {
                reply.send(Err(ErrorCode::RebalanceInProgress));
            }
            State::CompletingRebalance { is_assigned, syncing } => {
                refuse(syncing.insert(id.clone(), reply), ErrorCode::RebalanceInProgress);
                if is_leader && !std::mem::replace(is_assigned, true) {
                    for (id, member) in self.members.iter_mut() {
                        member.assignment = assignments.remove(id).unwrap_or_default();
                    }
                    self.store(AfterWrite::Assignment(self.id.clone(), self.generation), cx);
                }
            }
            State::Stable => self.send_assignment(id, Ok(()), reply, cx),
        }
    }

    pub fn assignment_stored(
        &mut self,
        generation: Generation,
        result: Result<(), ErrorCode>,
        cx: &mut Context,
    ) {
        let is_awaited = matches!(self.state, State::CompletingRebalance { is_assigned: true, .. });
        if !is_awaited || generation != self.generation {
            return;
        }
        self.answer_syncs(result, cx);
        match result {
            Ok(()) => self.enter(State::Stable, cx),
            Err(_) => self.rebalance(RebalanceCause::AssignmentNotStored, cx),
        }
    }

    fn answer_syncs(&mut self, result: Result<(), ErrorCode>, cx: &Context) {
        if let State::CompletingRebalance { syncing, .. } = &mut self.state {
            for (id, reply) in std::mem::take(syncing) {
                self.send_assignment(&id, result, reply, cx);
            }
        }
    }

    fn send_assignment(
        &mut self,
        id: &MemberId,
        result: Result<(), ErrorCode>,
        reply: Reply<Bytes>,
        cx: &Context,
    ) {
        let member = self.members.get(id).ok_or(ErrorCode::UnknownMemberId);
        reply.send(result.and(member).map(|member| member.assignment.clone()));
        self.renew(id, cx);
    }
}
